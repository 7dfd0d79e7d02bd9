"""The plain update: torch's own operators, planned once as passes that share their scratch space.

A pass is one chunk, which a CPU reads from memory once and then from cache for every average.
Tensors that need neither a cast nor that cache are a single pass, for one `foreach` call.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ema.engine import chunks
from ema.engine.transfer import copy_
from ema.torch_private import foreach_copy_, foreach_lerp_

_QUICK_CAT = 1 << 15  # below this many elements, torch.cat on the CPU is a plain memcpy
_DROPPED = 1 << 16  # bfloat16 is float32 without its low 16 bits
_LARGEST_NAN = 0x7FFF0000  # noise would carry a larger one, as CUDA makes them, over into -0

Piece = tuple[Tensor, Tensor]  # some live weights, and the stack of their averages


class Place(NamedTuple):
    """Where and how precisely a tensor is kept."""

    device: torch.device
    dtype: torch.dtype


@dataclass
class _Pass:
    """Some of the live weights, and the same elements of every average.

    A pass with scratch space has one source.
    """

    sources: list[Tensor]
    stacks: list[Tensor]
    gathers: list[tuple[list[Tensor], Tensor]] = field(default_factory=list)  # into the source
    staged: Tensor | None = None  # scratch for a source on another device or of another type
    wide: Tensor | None = None  # float32 scratch, if the averages are bfloat16
    bits: Tensor | None = None  # `wide` as integers, in rows as long as the noise's period
    broadcasts: bool = False  # whether one call is best for all the averages

    @cached_property
    def targets(self) -> list[list[Tensor]]:
        """The stacks, as one list for each average."""
        return [list(tensors) for tensors in zip(*self.stacks, strict=True)]

    def read(self) -> list[Tensor]:
        """The sources, in the device, type and layout in which the arithmetic is done."""
        for tensors, scratch in self.gathers:
            torch.cat(tensors, out=scratch)
        return self.sources if self.staged is None else [copy_(self.staged, self.sources[0])]


class Plan:
    """How to move `stacks` towards `live`. The tensors of each pack share one buffer."""

    def __init__(
        self,
        live: Mapping[str, Tensor],
        stacks: Mapping[str, Tensor],
        packs: Sequence[tuple[list[str], Tensor]],
    ) -> None:
        self._scratch: dict[tuple[Place, str], Tensor] = {}
        self._noise: dict[torch.device, Tensor] = {}
        largest = max((flat.shape[1] for _, flat in packs), default=0)
        self._passes = [
            self._packed([live[name] for name in names], flat, largest) for names, flat in packs
        ]
        packed = {name for names, _ in packs for name in names}
        self._passes += _unpacked(
            (tensor, stacks[name])
            for name, tensor in live.items()
            if name not in packed and tensor.numel()
        )
        self._share_scratch()

    def read(self) -> Iterator[Tensor]:
        """All live weights in parts, each of which is valid until the next is asked for."""
        return (source for part in self._passes for source in part.read())

    def run(self, rates: Sequence[float], seed: int) -> None:
        """`average += rate * (live - average)`, with one rate for each average."""
        draws = random.Random(seed) if self._noise else None
        together = len(rates) > 1 and all(0 < rate < 1 for rate in rates)
        columns: dict[torch.dtype, Tensor] = {}
        for part in self._passes:
            sources, stack = part.read(), part.stacks[0]
            if together and part.broadcasts:
                if stack.dtype not in columns:
                    columns[stack.dtype] = stack.new_tensor(rates)[:, None]
                stack.lerp_(sources[0], columns[stack.dtype])
                continue
            offset = draws.randrange(_DROPPED) if draws and part.wide is not None else 0
            for targets, rate in zip(part.targets, rates, strict=True):
                if rate == 1:  # unlike lerp, a copy also clears a NaN
                    foreach_copy_(targets, sources)
                elif rate and part.wide is not None and part.bits is not None:
                    part.wide.copy_(targets[0]).lerp_(sources[0], rate)
                    self._round_at_random(part.bits, offset)
                    targets[0].copy_(part.wide)
                elif rate:
                    foreach_lerp_(targets, sources, rate)

    def _round_at_random(self, bits: Tensor, offset: int) -> None:
        """Round to bfloat16 without bias, so that steps below its resolution still add up."""
        noise = self._noise[bits.device][offset : offset + bits.shape[1]]
        bits.clamp_(max=_LARGEST_NAN).add_(noise).bitwise_and_(-_DROPPED)

    def _packed(self, tensors: list[Tensor], stack: Tensor, largest: int) -> _Pass:
        place = Place(tensors[0].device, tensors[0].dtype)
        flat = [chunks.in_memory_order(tensor)[0].view(-1) for tensor in tensors]
        most = _QUICK_CAT if chunks.is_host(place.device) else stack.shape[1] + 1
        parts = [flat[span] for span in spans([len(tensor) for tensor in flat], most)]
        scratch = self._room(place, "gather", largest)[: stack.shape[1]]
        outputs = scratch.split([sum(map(len, part)) for part in parts])
        return _Pass([scratch], [stack], list(zip(parts, outputs, strict=True)))

    def _share_scratch(self) -> None:
        """The largest pass goes first, so that the others find room in its scratch space."""
        for part in sorted(self._passes, key=lambda part: -part.sources[0].numel()):
            source, stack = part.sources[0], part.stacks[0]
            work, size = _working_place(stack), source.numel()
            if (source.device, source.dtype) != work:
                part.staged = self._room(work, "staged", size).view(source.shape)
            if stack.dtype != work.dtype:
                row = min(size, _DROPPED)
                room = self._room(work, "wide", chunks.rounded_up(size, row))
                part.wide = room[:size].view(source.shape)
                part.bits = room.view(torch.int32).view(-1, row)
                if work.device not in self._noise:
                    self._noise[work.device] = _noise_table().to(work.device)
            elif len(part.stacks) == 1 and stack.dim() == 2:
                part.broadcasts = chunks.is_host(stack.device)

    def _room(self, place: Place, role: str, size: int) -> Tensor:
        if len(self._scratch.get((place, role), ())) < size:
            self._scratch[place, role] = torch.empty(size, device=place.device, dtype=place.dtype)
        return self._scratch[place, role][:size]


def spans(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Consecutive items in groups whose sizes add up to less than `most`, or else alone."""
    start = used = 0
    for index, size in enumerate(sizes):
        if index > start and used + size >= most:
            yield slice(start, index)
            start, used = index, 0
        used += size
    yield slice(start, None)


def _unpacked(pairs: Iterable[Piece]) -> Iterator[_Pass]:
    direct: dict[Place, list[Piece]] = defaultdict(list)
    for live, stack in pairs:
        place = Place(live.device, live.dtype)
        matches = place == (stack.device, stack.dtype) == _working_place(stack)
        # On an accelerator, a tensor with gaps would slow its whole list down.
        if matches and (len(stack) == 1 if chunks.is_host(live.device) else chunks.is_dense(live)):
            direct[place].append((live, stack))
        else:
            yield from (_Pass([part], [chunk]) for part, chunk in _pieces(live, stack))
    for group in direct.values():
        yield _Pass([source for source, _ in group], [stack for _, stack in group])


def _pieces(live: Tensor, stack: Tensor) -> Iterator[Piece]:
    for source, first in chunks.chunks(chunks.chunk_size(live.device), live, stack[0]):
        shape, strides = (len(stack), *first.shape), (stack.stride(0), *first.stride())
        yield source, first.as_strided(shape, strides)


def _working_place(stack: Tensor) -> Place:
    return Place(stack.device, torch.promote_types(stack.dtype, torch.float32))


def _noise_table() -> Tensor:
    """Every 16-bit value, shuffled, twice: through a window at a random offset, each element sees
    an exactly uniform draw, at a fraction of the cost of drawing one for each."""
    values = torch.randperm(_DROPPED, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.to(torch.int32).repeat(2)
