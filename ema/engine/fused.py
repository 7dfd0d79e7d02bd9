"""The update on CUDA: one kernel launch for each pair of types, over a table of tensors."""

import functools
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ema.engine import chunks
from ema.engine.plan import Piece, Place, Plan

BLOCK, WARPS = 2048, 8  # each thread gets 8 elements, which are 16 bytes of bfloat16
_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Types:
    """What one launch works on. The kernel is compiled for each of these."""

    device: torch.device
    weights: torch.dtype
    averages: torch.dtype
    count: int


def has_kernel(device: torch.device) -> bool:
    return device.type == "cuda"


def suits(live: Tensor, place: Place, count: int) -> bool:
    """Whether the kernel updates `count` averages of this tensor, which are kept in `place`."""
    return (
        has_kernel(live.device)
        and place.device == live.device
        and live.dtype in _TYPES
        and chunks.is_dense(live)
        and obstacle(Types(live.device, live.dtype, place.dtype, count)) is None
    )


class Launches:
    """Moves each stack towards its live tensor. Each average must be laid out like that tensor."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self._pieces: dict[Types, list[Piece]] = defaultdict(list)  # keeps their memory alive
        for live, stack in pieces:
            if live.numel():
                types = Types(live.device, live.dtype, stack.dtype, len(stack))
                self._pieces[types].append((live, stack))
        self.tables = {types: _table(group) for types, group in self._pieces.items()}

    def run(self, rates: Sequence[float], seed: int) -> None:
        """`average += rate * (live - average)`, with one rate for each average."""
        if not self.tables:
            return
        draws, halves = random.Random(seed), tuple(h for rate in rates for h in _in_float32(rate))
        for types, (table, rows) in self.tables.items():
            with torch.cuda.device(types.device if types.device.type == "cuda" else -1):
                _launch(types, table, rows, halves, draws.getrandbits(31))


def _table(pieces: list[Piece]) -> tuple[Tensor, Tensor]:
    """A row for each tensor, and for each block the number of its row."""
    blocks = [math.ceil(live.numel() / BLOCK) for live, _ in pieces]
    table = [
        (live.data_ptr(), stack.data_ptr(), _stride(stack), live.numel(), first)
        for (live, stack), first in zip(pieces, accumulate(blocks, initial=0), strict=False)
    ]
    rows = np.arange(len(pieces), dtype=np.int32).repeat(blocks)
    send = functools.partial(Tensor.to, device=pieces[0][0].device, non_blocking=True)
    return send(torch.tensor(table, device="cpu")), send(torch.from_numpy(rows))


def _stride(stack: Tensor) -> int:
    """The bytes from one average to the next."""
    return stack.stride(0) * stack.element_size() if len(stack) > 1 else 0


def _in_float32(rate: float) -> tuple[float, float]:
    high = float(np.float32(rate))
    return high, rate - high


def _launch(types: Types, table: Tensor, rows: Tensor, *arguments: Any) -> None:
    import triton.language as tl

    from ema.engine import triton_kernel

    weights, averages = (
        getattr(tl, str(dtype).removeprefix("torch.")) for dtype in (types.weights, types.averages)
    )
    kernel: Any = triton_kernel.update[(len(rows),)]
    kernel(table, rows, *arguments, weights, averages, BLOCK, num_warps=WARPS)


_failures: dict[torch.device, str] = {}


@functools.cache
def obstacle(types: Types) -> str | None:
    """Why the plain path must serve, or None if the kernel compiles and agrees with it."""
    if types.device not in _failures:
        try:
            with torch.inference_mode(False), torch.no_grad():
                _probe(types)
        except torch.OutOfMemoryError:
            raise  # that says nothing of the kernel
        except Exception as error:
            last_line = str(error).strip().rpartition("\n")[2]  # a compiler's errors are long
            _failures[types.device] = reason = f"{type(error).__name__}: {last_line}"
            warnings.warn(
                f"the Triton kernel cannot run on {types.device} ({reason}); "
                "the averages are updated by slower foreach calls instead",
                stacklevel=1,
            )
    return _failures.get(types.device)


def obstacle_on(device: torch.device) -> str | None:
    """The `obstacle` for the usual types."""
    usual = (torch.float32, torch.bfloat16)
    found = (
        obstacle(Types(device, weights, averages, 1)) for weights in usual for averages in usual
    )
    return next(filter(None, found), None)


def _probe(types: Types) -> None:
    """A whole block, a ragged end, and a tensor whose address is not aligned."""
    size = BLOCK + 24
    values = torch.arange(size, device="cpu")
    weights = (values % 7 + 1).to(types.weights).to(types.device)
    live = {"aligned": weights, "unaligned": weights[1:]}
    start = (values % 5 - 9).to(types.averages).to(types.device)
    ours, plain = (
        {name: start[: len(tensor)].repeat(types.count, 1) for name, tensor in live.items()}
        for _ in range(2)
    )
    rates = [1 / (2 + index) for index in range(types.count)]
    Launches((live[name], ours[name]) for name in live).run(rates, seed=0)
    Plan(live, plain, []).run(rates, seed=0)
    most = 16 * max(torch.finfo(types.averages).eps, 1e-14)  # a rounding or two, of values to 9
    if not all((ours[name] - plain[name]).abs().max() <= most for name in live):
        raise ArithmeticError("its result differs from the plain path's")
