"""An update's arithmetic, planned once as a list of passes that own their scratch space.

On a CPU a pass is one chunk, which is read from memory once and then from cache by every average.
On an accelerator a pass is a list of tensors for one `foreach` call: all of them where the types
match, and else as many as fit the scratch space.
"""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ema.engine import chunks
from ema.torch_private import foreach_copy_, foreach_lerp_

_QUICK_CAT = 1 << 15  # below this many elements, torch.cat on the CPU is a plain memcpy
_DROPPED = 1 << 16  # bfloat16 is float32 without its low 16 bits
_ALIGNMENT = 8  # foreach kernels read several elements at once only from aligned addresses

Piece = tuple[Tensor, Tensor]  # some live weights, and the stack of their averages


class Place(NamedTuple):
    """Where and how precisely a tensor is kept."""

    device: torch.device
    dtype: torch.dtype


@dataclass
class _Pass:
    """Some of the live weights, and the same elements of every average."""

    sources: list[Tensor]
    stacks: list[Tensor]
    gathers: list[tuple[list[Tensor], Tensor]] = field(default_factory=list)  # into the source
    staged: list[Tensor] | None = None  # scratch for the sources on another device or type
    wide: list[Tensor] | None = None  # float32 scratch, if the averages are bfloat16
    bits: Tensor | None = None  # all of `wide` as integers, in rows as long as the noise's period
    broadcasts: bool = False  # whether one call is best for all the averages

    @cached_property
    def targets(self) -> list[list[Tensor]]:
        """The stacks, as one list for each average."""
        return [list(tensors) for tensors in zip(*self.stacks, strict=True)]

    def read(self) -> list[Tensor]:
        """The sources, in the device, type and layout in which the arithmetic is done."""
        for tensors, scratch in self.gathers:
            torch.cat(tensors, out=scratch)
        if self.staged:
            foreach_copy_(self.staged, self.sources)
        return self.staged or self.sources


class Plan:
    """How to move `stacks` towards `live`. The tensors of each pack share one buffer."""

    def __init__(
        self,
        live: Mapping[str, Tensor],
        stacks: Mapping[str, Tensor],
        packs: Sequence[tuple[list[str], Tensor]],
    ) -> None:
        self._elements = sum(stacks[name].numel() for name in live)
        self._scratch: dict[tuple[Place, str], Tensor] = {}
        self._noise: dict[torch.device, Tensor] = {}
        largest = max((flat.shape[1] for _, flat in packs), default=0)
        self._passes = [
            self._packed([live[name] for name in names], flat, largest) for names, flat in packs
        ]
        packed = {name for names, _ in packs for name in names}
        self._passes += self._unpacked(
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
            offset = draws.randrange(_DROPPED) if draws and part.wide else 0
            for targets, rate in zip(part.targets, rates, strict=True):
                if rate == 1:  # unlike lerp, a copy also clears a NaN
                    foreach_copy_(targets, sources)
                elif rate and part.wide and part.bits is not None:
                    foreach_copy_(part.wide, targets)
                    foreach_lerp_(part.wide, sources, rate)
                    self._round_at_random(part.bits, offset)
                    foreach_copy_(targets, part.wide)
                elif rate:
                    foreach_lerp_(targets, sources, rate)

    def _round_at_random(self, bits: Tensor, offset: int) -> None:
        """Round to bfloat16 without bias, so that steps below its resolution still add up."""
        noise = self._noise[bits.device][offset : offset + bits.shape[1]]
        bits.add_(noise).bitwise_and_(-_DROPPED)

    def _packed(self, tensors: list[Tensor], stack: Tensor, largest: int) -> _Pass:
        place = Place(tensors[0].device, tensors[0].dtype)
        flat = [chunks.in_memory_order(tensor)[0].view(-1) for tensor in tensors]
        most = _QUICK_CAT if chunks.is_host(place.device) else stack.shape[1] + 1
        parts = [flat[span] for span in spans([len(tensor) for tensor in flat], most)]
        scratch = self._room(place, "gather", largest)[: stack.shape[1]]
        outputs = scratch.split([sum(map(len, part)) for part in parts])
        return _Pass([scratch], [stack], list(zip(parts, outputs, strict=True)))

    def _unpacked(self, pairs: Iterable[Piece]) -> Iterator[_Pass]:
        direct: dict[Place, list[Piece]] = defaultdict(list)
        converted: dict[tuple[Place, Place], list[Piece]] = defaultdict(list)
        for live, stack in pairs:
            source, target = Place(live.device, live.dtype), Place(stack.device, stack.dtype)
            on_host = chunks.is_host(live.device) and chunks.is_host(stack.device)
            matches = source == target == _working_place(stack)
            if matches and (len(stack) == 1 if on_host else chunks.is_dense(live)):
                direct[source].append((live, stack))
            elif on_host or not chunks.is_dense(live):  # that would slow its whole list down
                pieces = _pieces(live, stack, chunks.chunk_size(live.device))
                yield from (_Pass([part], [chunk]) for part, chunk in pieces)
            else:
                converted[source, target] += _pieces(live, stack, live.numel())
        groups = list(direct.values())
        for places, flat in converted.items():
            size = max(chunks.chunk_size(place.device, self._elements) for place in places)
            groups += _filling(flat, size)
        for group in groups:
            yield _Pass([source for source, _ in group], [stack for _, stack in group])

    def _share_scratch(self) -> None:
        """The largest pass goes first, so that the others find room in its scratch space."""
        for part in sorted(self._passes, key=lambda part: -_offsets(part.sources)[-1]):
            source, stack = part.sources[0], part.stacks[0]
            work, size = _working_place(stack), _offsets(part.sources)[-1]
            if (source.device, source.dtype) != work:
                part.staged = _laid_out(self._room(work, "staged", size), part.sources)
            if stack.dtype != work.dtype:
                row = min(size, _DROPPED)
                room = self._room(work, "wide", _rounded_up(size, row))
                part.wide = _laid_out(room, part.sources)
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


def _pieces(live: Tensor, stack: Tensor, size: int) -> Iterator[Piece]:
    for source, first in chunks.chunks(size, live, stack[0]):
        shape, strides = (len(stack), *first.shape), (stack.stride(0), *first.stride())
        yield source, first.as_strided(shape, strides)


def _filling(flat: Iterable[Piece], size: int) -> Iterator[list[Piece]]:
    """Flat pieces, cut and grouped so that each group fills `size` elements."""
    group: list[Piece] = []
    room = size = _rounded_up(size, _ALIGNMENT)
    for source, stack in flat:
        while len(source):
            group.append((source[:room], stack[:, :room]))
            source, stack = source[room:], stack[:, room:]
            if not (room := room - _rounded_up(len(group[-1][0]), _ALIGNMENT)):
                yield group
                group, room = [], size
    if group:
        yield group


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *accumulate(_rounded_up(tensor.numel(), _ALIGNMENT) for tensor in tensors)]


def _laid_out(room: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    starts = _offsets(like)
    return [room[at : at + t.numel()].view(t.shape) for at, t in zip(starts, like, strict=False)]


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _working_place(stack: Tensor) -> Place:
    return Place(stack.device, torch.promote_types(stack.dtype, torch.float32))


def _noise_table() -> Tensor:
    """Every 16-bit value, shuffled, twice: through a window at a random offset, each element sees
    an exactly uniform draw, at a fraction of the cost of drawing one for each."""
    values = torch.randperm(_DROPPED, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.to(torch.int32).repeat(2)
