"""The averaged tensors and where they are kept. Knows nothing of modules.

`bind` plans the update once. On CUDA it is `fused`. The plain `plan` is bound by dispatch on small
tensors, so those are packed together for it.
"""

import cmath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from ema.engine import chunks, fused, offload, pooling
from ema.engine.plan import Place, Plan, spans
from ema.engine.transfer import copy_

SMALL = 1 << 13  # below this many elements, a copy into a pack costs less than a call
_ALIGNMENT = 8  # in elements; kernels read 16 bytes at once only from aligned addresses


class Shadows:
    """`count` averages, or shadow weights, of a set of named tensors."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._stacks: dict[str, Tensor] = {}
        self._pending: Future[None] | None = None
        self.release()

    @property
    def stacks(self) -> dict[str, Tensor]:
        """Each tensor's averages, stacked along a first dimension."""
        self.wait()
        return self._stacks

    @stacks.setter
    def stacks(self, stacks: dict[str, Tensor]) -> None:
        self.wait()
        self._stacks = stacks

    def wait(self) -> None:
        """Let an update in the background end. Whoever has kept a stack calls this to read it."""
        if self._pending is not None:
            self._pending.result()  # if it failed, so does every later use

    def release(self) -> None:
        """Forget the live tensors, so that their memory can be freed."""
        self.live: dict[str, Tensor] = {}
        self.pools = False  # whether some average is too coarse for the smallest updates
        self._layout: object = None
        self._packs: list[tuple[list[str], Tensor]] = []
        self._plan = Plan({}, {}, [])
        self._fused: dict[str, Tensor] = {}  # the live tensors that the kernel reads
        self._launches = fused.Launches([])
        self._offload: offload.Offload | None = None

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
        packs = self._packs if layout == self._layout else None
        self.release()  # the old scratch space goes first, and after an error we plan again
        self.live = dict(live)
        self.pools = any(pooling.needs_pooling(place.dtype) for place in places.values())
        with torch.inference_mode(False):
            if any(offload.suits(tensor.device, places[n].device) for n, tensor in live.items()):
                self._offload = offload.Offload(live)
            plain = dict(self._offload.copies if self._offload else live)
            names = [n for n, tensor in plain.items() if fused.suits(tensor, places[n], self.count)]
            self._fused = {name: plain.pop(name) for name in names}
            if packs is None:
                self._lay_out(places)
            else:
                self._packs = packs
            self._plan = Plan(plain, self.stacks, self._packs)
            self._launches = fused.Launches((t, self.stacks[n]) for n, t in self._fused.items())
        self._layout = layout

    def update(self, rates: Sequence[float], seed: int) -> None:
        """`average += rate * (live - average)`, with one rate for each average."""
        self.wait()
        if self._offload:
            self._pending = self._offload.start(partial(self._blend, rates, seed))
        else:
            self._blend(rates, seed)

    def _blend(self, rates: Sequence[float], seed: int) -> None:
        self._launches.run(rates, seed)
        self._plan.run(rates, seed)

    def non_finite(self) -> list[str]:
        """The names of live tensors that hold a NaN or an infinity."""
        planned = chain(self._fused.values(), self._plan.read())
        parts = map(_summable, self.live.values()) if self._offload else planned
        sums = [part.sum() for part in parts]
        if not sums or torch.stack([s.to(sums[0].device) for s in sums]).isfinite().all():
            return []
        return [name for name, tensor in self.live.items() if not is_finite(tensor)]

    def _lay_out(self, places: Mapping[str, Place]) -> None:
        self.stacks = {name: stack for name, stack in self.stacks.items() if name in self.live}
        small = defaultdict(list)
        for name, live in self.live.items():
            place, stack = places[name], self.stacks.get(name)
            if 0 < live.numel() < SMALL and chunks.is_dense(live) and name not in self._fused:
                small[live.device, live.dtype, place].append(name)
            elif (
                stack is None
                or (stack.device, stack.dtype) != place
                or stack.stride()[1:] != live.stride()
                or (self.count > 1 and stack.stride(0) % _ALIGNMENT)
            ):
                self._allocate([name], place)
        for (_, _, place), names in small.items():
            sizes = [self.live[name].numel() for name in names]
            for span in spans(sizes, chunks.chunk_size(place.device)):
                self._packs.append((names[span], self._allocate(names[span], place)))
        # Ranks whose shards differ in size must still gather them in one order.
        self.stacks = {name: self.stacks[name] for name in self.live}

    def _allocate(self, names: list[str], place: Place) -> Tensor:
        """Move these stacks into one new buffer, each laid out like its live tensor."""
        sizes = [self.live[name].numel() for name in names]
        row = chunks.rounded_up(sum(sizes), _ALIGNMENT)
        flat = torch.empty(self.count, row, device=place.device, dtype=place.dtype)[:, : sum(sizes)]
        for name, part in zip(names, flat.split(sizes, dim=1), strict=True):
            live = self.live[name]
            strides = torch.empty_like(live, device="meta").stride()
            stack = part.as_strided((self.count, *live.shape), (row, *strides))
            self.stacks[name] = copy_(stack, self.stacks.get(name, live))
        return flat


def _summable(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() == 1 else tensor


def is_finite(tensor: Tensor) -> bool:
    return bool(_summable(tensor).isfinite().all())


def non_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of those that hold a NaN or an infinity. If none does, it waits once a device."""
    flat = defaultdict(list)
    for tensor in tensors.values():
        flat[tensor.device].append(tensor if tensor.ndim == 1 else tensor.flatten())
    if all(cmath.isfinite(torch.cat(each).sum().item()) for each in flat.values()):
        return []
    return [name for name, tensor in tensors.items() if not is_finite(tensor)]
