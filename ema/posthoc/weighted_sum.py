"""The weighted sum of saved tensors, for checkpoints and snapshots alike.

With the values x(0) ... x(n), and coefficients c that sum to 1, summation by parts gives

    sum of c(i) x(i)  =  x(n) - sum over i < n of (c(0) + ... + c(i)) (x(i + 1) - x(i)).

In this form a value that never changed, as in a frozen layer, comes out bit for bit. The changes
also tell how far the weights moved, which predicts the error.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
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
    current = tensors[0].read(chunk).to(dtype)
    offset, moved = torch.zeros_like(current), []
    for tensor, earlier in zip(tensors[1:], accumulate(coefficients), strict=False):
        previous, current = current, tensor.read(chunk).to(dtype)
        change = current - previous
        if not math.isfinite(size := squared_norm(change)):
            change = change.masked_fill(current == previous, 0)  # an infinity that stays, in a mask
            size = squared_norm(widened(change))  # the square may only have overflowed
        moved.append(size)
        offset.add_(change, alpha=-earlier)
    return ChunkSum(current + offset, moved, squared_norm(offset))


def squared_norm(tensor: Tensor) -> float:
    flat = tensor.reshape(-1)
    return float(torch.vdot(flat, flat).real)


def widened(tensor: Tensor) -> Tensor:
    """In double precision, also if it is complex."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
