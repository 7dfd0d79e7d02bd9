"""Summing whole checkpoints: checking that they match, and what to do with each tensor."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ema import averageable
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.lazy import Chunk, LazyTensor, OutputTensors, chunks
from ema.checks import some
from ema.posthoc.weighted_sum import squared_norm, weighted_sum, widened

_ONE_MODEL = "average checkpoints of one model"


@dataclass
class Distances:
    """Squared distances, over the model's weights."""

    between: list[float]
    """From each checkpoint to the next."""
    to_last: float = 0.0
    """From the sum to the last checkpoint."""
    rounding: float = 0.0
    """From the sum to its rounded value."""


def check_alike(checkpoints: Sequence[LazyCheckpoint]) -> None:
    *others, last = checkpoints
    for checkpoint in checkpoints:
        if checkpoint.refusal:
            raise ValueError(checkpoint.refusal)
    if not last.weights:
        raise ValueError(f"{last.path} holds no weights; leave it out")
    for other in others:
        for key in other.settings.keys() & last.settings.keys():
            if (own := other.settings[key]) != (wanted := last.settings[key]):
                problem = f"{key} is {own} in {other.path}, but {wanted} in {last.path}"
                raise ValueError(f"{problem}; {_ONE_MODEL}")
        for one, two in ((other, last), (last, other)):
            if lacking := sorted(one.weights.keys() - two.weights.keys()):
                problem = f"{two.path} lacks {some(lacking, 3)}, which {one.path} has"
                raise ValueError(f"{problem}; {_ONE_MODEL}")
        for name, tensor in other.weights.items():
            if (own := _kind(tensor)) != (wanted := _kind(final := last.get(name))):
                problem = f"{name} is {own} in {tensor.path}, but {wanted} in {final.path}"
                raise ValueError(f"{problem}; {_ONE_MODEL}")


def notes(checkpoints: Sequence[LazyCheckpoint]) -> list[str]:
    found = []
    if unmatched := _unmatched(checkpoints):
        found.append(f"Not in every checkpoint, and so taken from the last: {some(unmatched)}.")
    if any(re.search(r"lora_(A|down)\b", name) for name in checkpoints[-1].weights):
        found.append("LoRA's factors are each averaged, which is not the average of their product.")
    return found


def blend(
    checkpoints: Sequence[LazyCheckpoint],
    coefficients: Sequence[float],
    output: OutputTensors | None,
    progress: Callable[[int, int], object] | None,
) -> Distances:
    """Write the sum to each tensor of `output`. Without an output, only measure."""
    last, unmatched = checkpoints[-1], set(_unmatched(checkpoints))
    measured, ignored = (Distances([0.0] * (len(checkpoints) - 1)) for _ in range(2))
    names = set(last.keys())
    # A tied tensor is written once, under its name as a weight if it has one.
    in_order = sorted((output or last.weights).items(), key=lambda item: item[0] in last.weights)
    targets = {target: name for name, target in in_order}
    done, total = 0, sum(target.like.numel() for target in targets)
    for target, name in targets.items():
        sources = [each.get(name) for each in ([last] if name in unmatched else checkpoints)]
        distances = measured if name in last.weights else ignored
        like = sources[-1].like
        is_averaged = _is_averaged(name, like, names)
        for chunk in chunks(like):
            if is_averaged:
                values = _rounded_sum(name, sources, coefficients, chunk, distances)
            else:
                values = _last_value(name, sources, chunk)
            if output:
                target.write(chunk, values)
            done += values.numel()
            if progress:
                progress(done, total)
    return measured


def _unmatched(checkpoints: Sequence[LazyCheckpoint]) -> list[str]:
    """The last checkpoint's extras that another lacks, or has in another shape."""
    unmatched = set()
    for other in checkpoints:
        present = set(other.keys())
        for name, tensor in checkpoints[-1].extras.items():
            if name not in present or _kind(other.get(name)) != _kind(tensor):
                unmatched.add(name)
    return sorted(unmatched)


def _rounded_sum(
    name: str,
    sources: list[LazyTensor],
    coefficients: Sequence[float],
    chunk: Chunk,
    distances: Distances,
) -> Tensor:
    """The sum in the last source's type. Adds to `distances`."""
    dtype = sources[-1].like.dtype
    wide = torch.float32 if dtype.itemsize == 2 else torch.promote_types(dtype, torch.float64)
    total, moved, to_last = weighted_sum(sources, coefficients, chunk, wide)
    if len(sources) == 1 and total.isnan().any():
        raise _not_finite(name, sources[0])
    for index, size in enumerate(moved):
        if not math.isfinite(size):
            before, after = sources[index].read(chunk), sources[index + 1].read(chunk)
            was_fine = (before.isfinite() | (before == after)).all()
            raise _not_finite(name, sources[index + 1] if was_fine else sources[index])
        distances.between[index] += size
    rounded = total.to(dtype)
    if not math.isfinite(rounding := squared_norm(lost := rounded - total)):
        if (rounded.isinf() & total.isfinite()).any():
            raise ValueError(f"the sum of {name} overflows in {dtype}; use other coefficients")
        rounding = squared_norm(widened(lost.nan_to_num(0)))
    distances.to_last += to_last
    distances.rounding += rounding
    return rounded


def _last_value(name: str, sources: list[LazyTensor], chunk: Chunk) -> Tensor:
    """For what is not averaged. Quantized weights look like counters, and must be refused."""
    values, like = sources[-1].read(chunk), sources[-1].like
    may_be_weight = like.dim() > 1 or name.endswith("weight")
    if may_be_weight and not _is_float(like) and like.dtype not in (torch.bool, torch.int64):
        bits = torch.uint8 if like.element_size() == 1 else like.dtype  # float8 has no `equal`
        for source in sources[:-1]:
            if not source.read(chunk).view(bits).equal(values.view(bits)):
                raise ValueError(
                    f"{name} is {like.dtype} and changes, so {source.path} seems to be quantized; "
                    "average the weights as they were trained, and quantize the result"
                )
    return values


def _is_averaged(name: str, like: Tensor, names: set[str]) -> bool:
    if averageable.is_derived(name, names) or averageable.is_counter(name, like):
        return False
    return _is_float(like)


def _is_float(like: Tensor) -> bool:
    return averageable.is_continuous(like) and not averageable.is_quantized(like)


def _kind(tensor: LazyTensor) -> str:
    """What must match between checkpoints. Floats of different widths may be mixed."""
    like = tensor.like
    kind = "float" if _is_float(like) and not like.is_complex() else like.dtype
    return f"{str(kind).removeprefix('torch.')} of shape {tuple(like.shape)}"


def _not_finite(name: str, source: LazyTensor) -> ValueError:
    return ValueError(f"{name} is not finite in {source.path}; leave that checkpoint out")
