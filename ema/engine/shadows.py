"""The averaged tensors and their update. Knows nothing of modules.

An update is bound by memory on big tensors and by dispatch on small ones. So `bind` plans it once:
small tensors are packed together, and big ones are cut into blocks, so that a block is read from
memory once and then from cache by every average. The plan owns all the scratch space it needs.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ema import torch_private

SMALL = 1 << 13  # below this many elements, a copy into a pack costs less than a call
BLOCK = 1 << 20
DEVICE_BLOCK = 1 << 22  # an accelerator pays more for a launch than for a cache miss
_QUICK_CAT = 1 << 15  # below this many elements, torch.cat on the CPU is a plain memcpy
_DROPPED = 1 << 16  # bfloat16 is float32 without its low 16 bits


class Place(NamedTuple):
    """Where and how precisely an average is kept."""

    device: torch.device
    dtype: torch.dtype


@dataclass
class _Pass:
    """Some of the live weights, and the same elements of every average."""

    sources: list[Tensor]
    stacks: list[Tensor]  # for each tensor that `read` gives, all of its averages
    gathers: list[tuple[list[Tensor], Tensor]] = field(default_factory=list)  # into the source
    staged: Tensor | None = None  # scratch for the source on another device or in another type
    wide: Tensor | None = None  # float32 scratch, if the targets are bfloat16

    @cached_property
    def targets(self) -> list[list[Tensor]]:
        """The same, as one list for each average."""
        return [list(tensors) for tensors in zip(*self.stacks, strict=True)]

    def read(self) -> list[Tensor]:
        """The sources, in the device, type and layout in which the arithmetic is done."""
        for tensors, scratch in self.gathers:
            torch.cat(tensors, out=scratch)
        return self.sources if self.staged is None else [self.staged.copy_(self.sources[0])]


class Shadows:
    """`count` averages, or shadow weights, of a set of named tensors."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.stacks: dict[str, Tensor] = {}
        """Each tensor's averages, stacked along a first dimension."""
        self.release()

    def release(self) -> None:
        """Forget the live tensors, so that their memory can be freed."""
        self.live: dict[str, Tensor] = {}
        self._layout: object = None
        self._passes: list[_Pass] = []
        self._packs: list[tuple[list[str], Tensor]] = []
        self._scratch: dict[tuple[Place, str], Tensor] = {}
        self._noise: dict[torch.device, Tensor] = {}

    def bind(self, live: Mapping[str, Tensor], places: Mapping[str, Place]) -> None:
        """Follow these tensors from now on. One that has no stack yet starts from its value."""
        # The layout follows from the arguments alone, so a resumed run rounds the same way.
        layout = [(n, t.shape, t.stride(), t.device, t.dtype, places[n]) for n, t in live.items()]
        moved = any(
            name not in self.live or self.live[name].data_ptr() != tensor.data_ptr()
            for name, tensor in live.items()
        )
        if layout == self._layout and not moved:
            return
        self.live = dict(live)
        with torch.inference_mode(False):
            if layout != self._layout:
                self._lay_out(places)
            self._plan()
        self._layout = layout

    def update(self, rates: Sequence[float], seed: int) -> None:
        """`average += rate * (live - average)`, with one rate for each average."""
        draws = random.Random(seed) if self._noise else None
        together = self.count > 1 and all(0 < rate < 1 for rate in rates)
        columns: dict[torch.dtype, Tensor] = {}
        for part in self._passes:
            sources, stack = part.read(), part.stacks[0]
            if together and part.wide is None and stack.is_cpu and stack.dim() == 2:
                if stack.dtype not in columns:
                    columns[stack.dtype] = stack.new_tensor(rates)[:, None]
                stack.lerp_(sources[0], columns[stack.dtype])  # one call for all the averages
                continue
            offset = draws.randrange(_DROPPED) if draws and part.wide is not None else 0
            for targets, rate in zip(part.targets, rates, strict=True):
                if rate == 1:  # unlike lerp, a copy also clears a NaN
                    torch_private.foreach_copy_(targets, sources)
                elif rate and part.wide is None:
                    torch_private.foreach_lerp_(targets, sources, rate)
                elif rate and part.wide is not None:
                    part.wide.copy_(targets[0]).lerp_(sources[0], rate)
                    targets[0].copy_(self._round_at_random(part.wide, offset))

    def non_finite(self) -> list[str]:
        """The names of live tensors that hold a NaN or an infinity."""
        sums = [source.sum() for part in self._passes for source in part.read()]
        if not sums or torch.stack([s.to(sums[0].device) for s in sums]).isfinite().all():
            return []
        return [name for name, tensor in self.live.items() if not is_finite(tensor)]

    def _round_at_random(self, values: Tensor, offset: int) -> Tensor:
        """Round to bfloat16 without bias, so that steps below its resolution still add up."""
        noise = self._noise[values.device][offset : offset + values.numel()]
        values.view(torch.int32).add_(noise.view(values.shape)).bitwise_and_(-_DROPPED)
        return values

    def _lay_out(self, places: Mapping[str, Place]) -> None:
        self.stacks = {name: stack for name, stack in self.stacks.items() if name in self.live}
        small = defaultdict(list)
        for name, live in self.live.items():
            place, stack = places[name], self.stacks.get(name)
            if 0 < live.numel() < SMALL and _packable(live):
                small[live.device, live.dtype, place].append(name)
            elif (
                stack is None
                or (stack.device, stack.dtype) != place
                or stack.stride()[1:] != live.stride()
            ):
                self._allocate([name], place)
        self._packs = [
            (pack, self._allocate(pack, place))
            for (device, _, place), names in small.items()
            for pack in self._runs(names, block_size(device))
        ]

    def _allocate(self, names: list[str], place: Place) -> Tensor:
        """Move these stacks into one new buffer, each laid out like its live tensor."""
        sizes = [self.live[name].numel() for name in names]
        flat = torch.empty(self.count, sum(sizes), device=place.device, dtype=place.dtype)
        for name, part in zip(names, flat.split(sizes, dim=1), strict=True):
            live = self.live[name]
            strides = torch.empty_like(live, device="meta").stride()
            stack = part.as_strided((self.count, *live.shape), (sum(sizes), *strides))
            self.stacks[name] = stack.copy_(self.stacks.get(name, live))
        return flat

    def _runs(self, names: list[str], size: int) -> Iterator[list[str]]:
        """The names in order, in groups of fewer than `size` elements."""
        run: list[str] = []
        used = 0
        for name in names:
            if run and used + self.live[name].numel() >= size:
                yield run
                run, used = [], 0
            run.append(name)
            used += self.live[name].numel()
        yield run

    def _plan(self) -> None:
        self._total = sum(tensor.numel() for tensor in self.live.values())
        self._scratch = {}
        self._passes = [self._packed_pass(names, flat) for names, flat in self._packs]
        packed = {name for names, _ in self._packs for name in names}
        direct: dict[Place, _Pass] = defaultdict(lambda: _Pass([], []))
        for name, live in self.live.items():
            if name in packed or not live.numel():
                continue
            stack, place = self.stacks[name], Place(live.device, live.dtype)
            rereads = self.count > 1 and live.is_cpu
            if not rereads and place == _working_place(stack) and place.dtype == stack.dtype:
                direct[place].sources.append(live)
                direct[place].stacks.append(stack)
                continue
            for source, first in blocks(live, stack[0]):
                block = first.as_strided(
                    (self.count, *first.shape), (stack.stride(0), *first.stride())
                )
                self._passes.append(self._pass(source, block))
        self._passes += direct.values()

    def _packed_pass(self, names: list[str], stack: Tensor) -> _Pass:
        first = self.live[names[0]]
        size = min(self._total, block_size(first.device))
        scratch = self._scratch_view(
            Place(first.device, first.dtype), "gather", size, stack.shape[1:]
        )
        runs = [
            [in_memory_order(self.live[name])[0].view(-1) for name in run]
            for run in self._runs(names, _QUICK_CAT if first.is_cpu else size + 1)
        ]
        part = self._pass(scratch, stack)
        parts = scratch.split([sum(map(len, run)) for run in runs])
        part.gathers = list(zip(runs, parts, strict=True))
        return part

    def _pass(self, source: Tensor, stack: Tensor) -> _Pass:
        part, shape, work = _Pass([source], [stack]), source.shape, _working_place(stack)
        size = min(self._total, block_size(source.device))
        if (source.device, source.dtype) != work:
            pinned = source.is_cuda and work.device.type == "cpu"
            part.staged = self._scratch_view(work, "pinned" if pinned else "staged", size, shape)
        if stack.dtype != work.dtype:
            part.wide = self._scratch_view(work, "wide", size, shape)
            if len(self._noise.get(work.device, ())) < size + _DROPPED:
                self._noise[work.device] = _noise_table(size).to(work.device)
        return part

    def _scratch_view(self, place: Place, role: str, size: int, shape: torch.Size) -> Tensor:
        if len(self._scratch.get((place, role), ())) < size:
            self._scratch[place, role] = torch.empty(
                size, device=place.device, dtype=place.dtype, pin_memory=role == "pinned"
            )
        return self._scratch[place, role][: shape.numel()].view(shape)


def _working_place(target: Tensor) -> Place:
    return Place(target.device, torch.promote_types(target.dtype, torch.float32))


def _packable(tensor: Tensor) -> bool:
    return in_memory_order(tensor)[0].is_contiguous()


def _noise_table(size: int) -> Tensor:
    """Every 16-bit value, shuffled and repeated: through a window at a random offset, each element
    sees an exactly uniform draw, at a fraction of the cost of drawing one for each."""
    values = torch.randperm(_DROPPED, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.to(torch.int32).repeat(size // _DROPPED + 2)


def block_size(device: torch.device) -> int:
    return BLOCK if device.type == "cpu" else DEVICE_BLOCK


def in_memory_order(*tensors: Tensor) -> list[Tensor]:
    """The tensors, permuted alike so that the first one's strides fall (channels_last, say)."""
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


def blocks(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching views, each of at most a block, that together cover tensors of one shape."""
    views = in_memory_order(*tensors)
    first, size = views[0], block_size(views[0].device)
    if all(view.is_contiguous() for view in views):
        yield from zip(*(view.view(-1).split(size) for view in views), strict=True)
    elif (slices := size // first[0].numel()) > 0:
        yield from zip(*(view.split(slices) for view in views), strict=True)
    else:
        for parts in zip(*views, strict=True):
            yield from blocks(*parts)


def is_finite(tensor: Tensor) -> bool:
    return bool((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().all())
