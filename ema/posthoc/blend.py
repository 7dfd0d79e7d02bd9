"""Summing whole checkpoints, a chunk at a time, and measuring how far apart they are."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ema.checkpoints import lazy
from ema.checkpoints.lazy import Chunk, LazyTensor, chunks
from ema.posthoc.matching import Matched
from ema.posthoc.weighted_sum import squared_norm, weighted_sum, widened

Progress = Callable[[int, int], object]


@dataclass
class Distances:
    """Squared distances, over the model's weights."""

    between: list[float]
    """From each checkpoint to the next."""
    to_last: float = 0.0
    """From the sum to the last checkpoint."""
    rounding: float = 0.0
    """From the sum to its rounded value."""


def blend(
    matched: Matched,
    coefficients: Sequence[float],
    targets: Mapping[LazyTensor, str],
    measured: Collection[str],
    distances: Distances,
    progress: Progress | None,
) -> None:
    """Writes to each target the sum of that name, and adds the `measured` ones to `distances`."""
    # A sum that several need, as for tied weights, is computed once.
    names: dict[tuple[LazyTensor, ...], str] = {}
    for name in [*measured, *targets.values()]:
        names.setdefault(tuple(matched.sources[name]), name)
    outputs = defaultdict(list)
    for target, name in targets.items():
        outputs[tuple(matched.sources[name])].append(target)
    ignored = Distances([0.0] * len(distances.between))
    done, total = 0, sum(sources[-1].like.numel() for sources in names)
    for sources, name in names.items():
        own = distances if name in measured else ignored
        if name not in matched.averaged:
            _refuse_changes(name, sources)
        for chunk in chunks(sources[-1].like):
            if name in matched.averaged:
                values = _rounded_sum(name, sources, coefficients, chunk, own)
            else:
                values = sources[-1].read(chunk)
            for target in outputs[sources]:
                target.write(chunk, values)
            done += values.numel()
            if progress:
                progress(done, total)


def _rounded_sum(
    name: str,
    sources: Sequence[LazyTensor],
    coefficients: Sequence[float],
    chunk: Chunk,
    distances: Distances,
) -> Tensor:
    """The sum in the last source's type. Adds to `distances`."""
    dtype = sources[-1].like.dtype
    wide = torch.float32 if dtype.itemsize == 2 else torch.promote_types(dtype, torch.float64)
    total, moved, to_last = weighted_sum(sources, coefficients, chunk, wide)
    if len(sources) == 1 and total.isnan().any():
        raise not_finite(name, sources[0])
    for index, size in enumerate(moved):
        if not math.isfinite(size):
            before, after = sources[index].read(chunk), sources[index + 1].read(chunk)
            was_fine = (before.isfinite() | (before == after)).all()
            raise not_finite(name, sources[index + 1] if was_fine else sources[index])
        distances.between[index] += size
    rounded = total.to(dtype)
    if not math.isfinite(rounding := squared_norm(lost := rounded - total)):
        if (rounded.isinf() & total.isfinite()).any():
            raise ValueError(f"the sum of {name} overflows in {dtype}; use other coefficients")
        rounding = squared_norm(widened(lost.nan_to_num(0)))
    distances.to_last += to_last
    distances.rounding += rounding
    return rounded


def _refuse_changes(name: str, sources: Sequence[LazyTensor]) -> None:
    for source in sources[:-1]:
        if not lazy.equal(source, sources[-1]):
            raise ValueError(
                f"{name} is {source.like.dtype} and changes, so {source.path} seems to be "
                "quantized; average the weights as they were trained, and quantize the result"
            )


def not_finite(name: str, source: LazyTensor) -> ValueError:
    return ValueError(f"{name} is not finite in {source.path}; leave that checkpoint out")
