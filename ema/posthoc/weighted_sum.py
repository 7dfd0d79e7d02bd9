"""The weighted sum of saved tensors, for checkpoints and snapshots alike.

With the values x(0) ... x(n), and coefficients c that sum to 1, summation by parts gives

    sum of c(i) x(i)  =  x(n) - sum over i < n of (c(0) + ... + c(i)) (x(i + 1) - x(i)).

In this form a value that never changed, as in a frozen layer, comes out bit for bit. The changes
also tell how far the weights moved, which predicts the error.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ema.checkpoints.lazy import Chunk, LazyTensor


class ChunkSum(NamedTuple):
    total: Tensor
    moved: list[float]
    """The squared size of each change. It is not finite if the change is not."""
    to_last: float
    """The squared distance from the total to the last value."""


def weighted_sum(
    tensors: Sequence[LazyTensor], coefficients: Sequence[float], chunk: Chunk, dtype: torch.dtype
) -> ChunkSum:
    """One chunk of the sum, computed in `dtype`. It holds two of the values at a time."""
    current = tensors[0].read(chunk).to(dtype, copy=True)
    # Two buffers take turns, since fresh memory for each value would cost more than the sum.
    offset, spare, moved = torch.zeros_like(current), torch.empty_like(current), []
    for (before, after), earlier in zip(pairwise(tensors), accumulate(coefficients), strict=False):
        previous, current = current, spare.copy_(after.read(chunk))
        spare = change = torch.sub(current, previous, out=previous)
        if not math.isfinite(size := squared_norm(change)):
            # An infinity that stays, as in a mask, is no change.
            change.masked_fill_(current == before.read(chunk).to(dtype), 0)
            size = squared_norm(widened(change))  # the square may only have overflowed
        moved.append(size)
        offset.add_(change, alpha=-earlier)
    return ChunkSum(current.add_(offset), moved, squared_norm(offset))


def squared_norm(tensor: Tensor) -> float:
    flat = tensor.reshape(-1)
    return float(torch.vdot(flat, flat).real)


def widened(tensor: Tensor) -> Tensor:
    """In double precision, also if it is complex."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
