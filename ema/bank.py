"""The averaged tensors and their update. Knows nothing of modules.

An update is bound by memory on big tensors and by dispatch on small ones. So `bind` plans it once:
small tensors are packed together, and big ones are cut into blocks, so that a block is read from
memory once and then from cache by every average. The plan owns all the scratch space it needs.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

SMALL = 1 << 15  # torch works on one thread below this many elements
BLOCK = 1 << 19
DEVICE_BLOCK = 1 << 22  # an accelerator pays more for a launch than for a cache miss
_DROPPED = 1 << 16  # bfloat16 is float32 without its low 16 bits


class Place(NamedTuple):
    """Where and how precisely an average is kept."""

    device: torch.device
    dtype: torch.dtype


@dataclass
class _Pass:
    """Some of the live weights, and the same elements of every average."""

    sources: list[Tensor]
    targets: list[list[Tensor]]  # one list for each average
    stages: list[Tensor] = field(default_factory=list)  # scratch that the sources travel through
    wide: Tensor | None = None  # float32 scratch, if the targets are bfloat16

    def read(self) -> list[Tensor]:
        """The sources, in the device, type and layout in which the arithmetic is done."""
        if not self.stages:
            return self.sources
        if len(self.sources) > 1:
            torch.cat(self.sources, out=self.stages[0])
        else:
            self.stages[0].copy_(self.sources[0])
        if len(self.stages) > 1:
            self.stages[1].copy_(self.stages[0])
        return self.stages[-1:]


class Bank:
    """`count` averages of a set of named tensors."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.rows: dict[str, list[Tensor]] = {}
        self.release()

    def release(self) -> None:
        """Forget the live tensors, so that their memory can be freed."""
        self.live: dict[str, Tensor] = {}
        self._layout: object = None
        self._passes: list[_Pass] = []
        self._packs: list[tuple[list[str], list[Tensor]]] = []
        self._scratch: dict[tuple[Place, str], Tensor] = {}
        self._noise: dict[torch.device, Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle would write a pack's whole storage once for each view of it.
        rows = {name: [value.clone() for value in row] for name, row in self.rows.items()}
        return Bank, (self.count,), {"rows": rows}

    def bind(self, live: Mapping[str, Tensor], places: Mapping[str, Place]) -> None:
        """Follow these tensors from now on. One that has no row yet starts from its value."""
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
        for part in self._passes:
            sources = part.read()
            offset = draws.randrange(_DROPPED) if draws else 0
            for targets, rate in zip(part.targets, rates, strict=True):
                if rate == 0:
                    continue
                if rate == 1:  # unlike lerp, a copy also clears a NaN
                    torch._foreach_copy_(targets, sources)
                elif part.wide is None:
                    torch._foreach_lerp_(targets, sources, rate)
                else:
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
        self.rows = {
            name: self.rows.get(name) or [tensor] * self.count for name, tensor in self.live.items()
        }
        small = defaultdict(list)
        for name, tensor in self.live.items():
            if 0 < tensor.numel() < SMALL and _packable(tensor):
                small[tensor.device, tensor.dtype, places[name]].append(name)
            else:
                self.rows[name] = [self._own(row, tensor, places[name]) for row in self.rows[name]]
        self._packs = [
            (pack, [self._pack(pack, index, place) for index in range(self.count)])
            for (device, _, place), names in small.items()
            for pack in self._fill_blocks(names, block_size(device))
        ]

    @staticmethod
    def _own(value: Tensor, live: Tensor, place: Place) -> Tensor:
        """`value` in memory of its own, laid out like `live`."""
        fits = (value.device, value.dtype) == place and value.stride() == live.stride()
        if fits and value is not live:
            return value
        return torch.empty_like(live, device=place.device, dtype=place.dtype).copy_(value)

    def _fill_blocks(self, names: list[str], size: int) -> Iterator[list[str]]:
        pack: list[str] = []
        used = 0
        for name in names:
            if pack and used + self.live[name].numel() > size:
                yield pack
                pack, used = [], 0
            pack.append(name)
            used += self.live[name].numel()
        yield pack

    def _pack(self, names: list[str], index: int, place: Place) -> Tensor:
        sizes = [self.live[name].numel() for name in names]
        flat = torch.empty(sum(sizes), device=place.device, dtype=place.dtype)
        for name, part in zip(names, flat.split(sizes), strict=True):
            live, row = self.live[name], self.rows[name]
            row[index] = part.as_strided(live.shape, live.stride()).copy_(row[index])
        return flat

    def _plan(self) -> None:
        self._total = sum(tensor.numel() for tensor in self.live.values())
        self._passes, self._scratch = [], {}
        for names, flats in self._packs:
            sources = [in_memory_order(self.live[name])[0].view(-1) for name in names]
            self._passes.append(self._pass(sources, flats))
        packed = {name for names, _ in self._packs for name in names}
        direct: dict[Place, _Pass] = {}
        for name, live in self.live.items():
            if name in packed or not live.numel():
                continue
            row = self.rows[name]
            place = Place(live.device, live.dtype)
            rereads = self.count > 1 and live.is_cpu
            if rereads or place != _working_place(row[0]) or place.dtype != row[0].dtype:
                self._passes += [self._pass([part], parts) for part, *parts in blocks(live, *row)]
                continue
            shared = direct.setdefault(place, _Pass([], [[] for _ in row]))
            for tensors, tensor in zip(
                [shared.sources, *shared.targets], [live, *row], strict=True
            ):
                tensors.append(tensor)
        self._passes += direct.values()

    def _pass(self, sources: list[Tensor], targets: list[Tensor]) -> _Pass:
        part = _Pass(sources, [[target] for target in targets])
        origin, shape, work = sources[0], targets[0].shape, _working_place(targets[0])
        size = min(self._total, block_size(origin.device))
        if origin.device != work.device:
            pinned = origin.is_cuda and work.device.type == "cpu"
            part.stages = [
                self._borrow(Place(origin.device, origin.dtype), "gather", size, shape),
                self._borrow(work, "pinned" if pinned else "gather", size, shape),
            ]
        elif len(sources) > 1 or origin.dtype != work.dtype:
            part.stages = [self._borrow(work, "gather", size, shape)]
        if targets[0].dtype != work.dtype:
            part.wide = self._borrow(work, "wide", size, shape)
            if len(self._noise.get(work.device, ())) < size + _DROPPED:
                self._noise[work.device] = _noise_table(size).to(work.device)
        return part

    def _borrow(self, place: Place, role: str, size: int, shape: torch.Size) -> Tensor:
        if len(self._scratch.get((place, role), ())) < size:
            self._scratch[place, role] = torch.empty(
                size, device=place.device, dtype=place.dtype, pin_memory=role == "pinned"
            )
        return self._scratch[place, role][: shape.numel()].view(shape)


def _working_place(target: Tensor) -> Place:
    return Place(target.device, torch.promote_types(target.dtype, torch.float32))


def _packable(tensor: Tensor) -> bool:
    # torch.cat cannot widen the 8-bit float types.
    return tensor.element_size() > 1 and in_memory_order(tensor)[0].is_contiguous()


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
    elif (rows := size // first[0].numel()) > 0:
        yield from zip(*(view.split(rows) for view in views), strict=True)
    else:
        for slices in zip(*views, strict=True):
            yield from blocks(*slices)


def is_finite(tensor: Tensor) -> bool:
    return bool((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().all())
