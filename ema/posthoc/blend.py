"""A weighted sum of checkpoints, a block at a time, which also measures how far they lie apart."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ema.checkpoints import lazy
from ema.checkpoints.lazy import Box, Saved, Stored
from ema.checks import some
from ema.posthoc.movement import square

# A cast of the whole state dict makes floats of these.
_COUNTER = re.compile(r"(.*[./])?(num_batches_tracked|n_averaged|num_updates|(global_)?steps?)")


@dataclass
class Distances:
    """Squared, and over the model's weights."""

    between: list[float]
    """From each checkpoint to the next."""
    to_last: float = 0.0
    rounding: float = 0.0


def check_alike(checkpoints: Sequence[Saved]) -> None:
    *others, last = checkpoints
    if not last.weights:
        raise ValueError(f"{last.path} holds no weights; leave it out")
    for other in others:
        for key in other.settings.keys() & last.settings.keys():
            if (own := other.settings[key]) != (wanted := last.settings[key]):
                problem = f"{key} is {own} in {other.path}, but {wanted} in {last.path}"
                raise ValueError(f"{problem}; average checkpoints of one model")
        for one, two in ((other, last), (last, other)):
            if lacking := sorted(one.weights.keys() - two.weights.keys()):
                problem = f"{two.path} lacks {some(lacking, 3)}, which {one.path} has"
                raise ValueError(f"{problem}; average checkpoints of one model")
        for name, tensor in other.weights.items():
            if (own := _kind(tensor)) != (wanted := _kind(last.tensors[name])):
                problem = (
                    f"{name} is {own} in {tensor.path}, but {wanted} in {last.tensors[name].path}"
                )
                raise ValueError(f"{problem}; average checkpoints of one model")


def notes(checkpoints: Sequence[Saved]) -> list[str]:
    found = []
    if alone := _unmatched(checkpoints):
        found.append(f"Not in every checkpoint, and so taken from the last: {some(alone)}.")
    if any(re.search(r"lora_(A|down)\b", name) for name in checkpoints[-1].weights):
        found.append("LoRA's factors are each averaged, which is not the average of their product.")
    return found


def blend(
    checkpoints: Sequence[Saved],
    coefficients: Sequence[float],
    room: Mapping[str, Stored] | None,
    progress: Callable[[int, int], object] | None,
) -> Distances:
    """Write the sum for each tensor of `room`. With no room, only measure.

    The sum is the last checkpoint less a share of each change that led to it. So whatever never
    changed, such as a frozen layer, comes out bit for bit.
    """
    undone, last = list(accumulate(coefficients))[:-1], checkpoints[-1]
    measured, alone = Distances([0.0] * len(undone)), set(_unmatched(checkpoints))
    once = {target: name for name, target in (room or last.weights).items()}  # tied ones are one
    done, total = 0, sum(target.like.numel() for target in once)
    for target, name in once.items():
        sources = [saved.tensors[name] for saved in ([last] if name in alone else checkpoints)]
        distances = Distances([0.0] * len(undone)) if name in last.extras else measured
        is_averaged = _is_averaged(name, sources[-1].like)
        for box in lazy.boxes(sources[-1].like):
            if is_averaged:
                values = _sum(name, sources, undone, box, distances)
            else:
                values = _last(name, sources, box)
            if room:
                target.write(box, values)
            if progress:
                progress(done := done + values.numel(), total)
    return measured


def _unmatched(checkpoints: Sequence[Saved]) -> list[str]:
    """The tensors beside the weights that some checkpoint lacks. They stay the last one's."""
    last = checkpoints[-1]

    def matches(name: str, other: Saved) -> bool:
        return name in other.tensors and _kind(other.tensors[name]) == _kind(last.tensors[name])

    return sorted(name for name in last.extras if not all(matches(name, c) for c in checkpoints))


def _sum(
    name: str, sources: list[Stored], undone: list[float], box: Box, distances: Distances
) -> Tensor:
    dtype = sources[-1].like.dtype
    wide = torch.float32 if dtype.itemsize == 2 else torch.promote_types(dtype, torch.float64)
    current = sources[0].read(box).to(wide)
    if not sources[1:] and current.isnan().any():
        raise ValueError(_not_finite(name, sources[0]))
    offset = torch.zeros_like(current)
    for index, source in enumerate(sources[1:]):
        previous, current = current, source.read(box).to(wide)
        change = current - previous
        if not math.isfinite(moved := square(change)):
            change = change.masked_fill(current == previous, 0)  # a mask's infinities
            for stored, values in ((sources[index], previous), (source, current)):
                if not (values.isfinite() | (current == previous)).all():
                    raise ValueError(_not_finite(name, stored))
            moved = square(change.to(torch.promote_types(wide, torch.float64)))
        distances.between[index] += moved
        offset.add_(change, alpha=-undone[index])
    total = current + offset
    rounded = total.to(dtype)
    if not math.isfinite(rounding := square(lost := rounded - total)):
        if (rounded.isinf() & total.isfinite()).any():
            raise ValueError(f"the sum of {name} overflows in {dtype}; use other coefficients")
        rounding = square(lost.nan_to_num(0).to(torch.promote_types(wide, torch.float64)))
    distances.to_last += square(offset)
    distances.rounding += rounding
    return rounded


def _last(name: str, sources: list[Stored], box: Box) -> Tensor:
    """A counter, or another whole number. A quantized weight is one too, and must not pass."""
    values, like = sources[-1].read(box), sources[-1].like
    if (like.dim() > 1 or name.endswith("weight")) and like.dtype not in (torch.bool, torch.int64):
        for source in sources[:-1]:
            if not source.read(box).view(_bits(like)).equal(values.view(_bits(like))):
                raise ValueError(
                    f"{name} is {like.dtype} and changes, so {source.path} seems to be quantized; "
                    "average the weights as they were trained, and quantize the result"
                )
    return values


def _bits(like: Tensor) -> torch.dtype:
    return torch.uint8 if like.element_size() == 1 else like.dtype


def _is_averaged(name: str, like: Tensor) -> bool:
    is_counter = like.numel() == 1 and _COUNTER.fullmatch(name)
    return _is_real(like) and not is_counter


def _is_real(like: Tensor) -> bool:
    return (like.is_floating_point() and like.element_size() > 1) or like.is_complex()


def _kind(tensor: Stored) -> str:
    """Floats of different widths may be mixed."""
    like = tensor.like
    kind = "float" if _is_real(like) and not like.is_complex() else like.dtype
    return f"{str(kind).removeprefix('torch.')} of shape {tuple(like.shape)}"


def _not_finite(name: str, stored: Stored) -> str:
    return f"{name} is not finite in {stored.path}; leave that checkpoint out"
