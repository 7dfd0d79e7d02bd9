"""Putting averages into the live model for a while, and the raw weights back bit for bit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import ClassVar

import torch
from torch import Tensor, nn

from ema import sharding, torch_private
from ema.checks import some
from ema.engine.chunks import chunk_size, chunks
from ema.engine.entries import Entry, has_memory
from ema.engine.live import Live
from ema.engine.transfer import write


class Swap:
    """Applies `values` to the live tensors, which are backed up on the host.

    With `in_place`, a value and its live tensor are instead exchanged wherever that loses nothing,
    so that no third copy exists. Buffers never are, because a forward pass may write to them.
    """

    active: ClassVar[list["Swap"]] = []

    def __init__(
        self,
        live: Live,
        entries: Mapping[str, Entry],
        values: Mapping[str, Tensor],
        in_place: bool,
    ) -> None:
        self.entries = {n: e for n, e in entries.items() if n in values or e.buffer}
        self.everything = entries
        self._source, self._values, self._in_place = live, values, in_place
        self._model = live.model
        self._memory = memory_of(entries[name] for name in values)
        self._exchanged: dict[str, Tensor] = {}
        self._backups: dict[str, list[Tensor]] = {}  # of each of an entry's memories
        self._versions: dict[str, int] = {}
        self._checksums: dict[str, Tensor] = {}

    @classmethod
    def raw_buffers(cls) -> dict[int, Tensor]:
        """By their `id`, what buffers held before the swaps that are in force."""
        return {
            id(entry.tensor): swap._backups[name][0]
            for swap in cls.active[::-1]
            for name, entry in swap.entries.items()
            if entry.buffer
        }

    @classmethod
    def touching(cls, entries: Iterable[Entry]) -> list["Swap"]:
        """The swaps in force on any of these tensors, whichever average made them."""
        if not cls.active:
            return []
        memory = memory_of(entries)
        return [swap for swap in cls.active if not memory.isdisjoint(swap._memory)]

    def start(self, undo: ExitStack) -> None:
        """Put the values in. Closing `undo` takes them out, also if this fails halfway."""
        tensors = {name: entry.tensor for name, entry in self.entries.items()}
        for outer in self.touching(self.entries.values()):
            outer.back_up_raw()
        counted = {name: t for name, t in tensors.items() if not t.is_inference()}
        # A graph built before the swap stays valid after it. Autograd refuses to run one across
        # its edge, where it would silently use the other weights.
        undo.enter_context(torch_private.unique_versions(counted.values()))
        undo.enter_context(torch_private.empty_parametrization_cache())
        undo.callback(self._take_out, _pin(self._model, self.everything.values()))
        with self._source.changing():
            self._put_in()
        self._versions = {name: torch_private.version(tensor) for name, tensor in counted.items()}
        # Fused optimizers and writes through `.data` leave the versions alone. Frozen weights are
        # left out, because `eval()` and `train()` may merge adapters into them and take them out.
        self._checksums = {
            name: _checksum(self._live[name])
            for name in self._exchanged
            if not self.entries[name].frozen
        }
        self.active.append(self)
        undo.callback(self.active.remove, self)

    def refuse_overwritten(self) -> None:
        if overwritten := self._overwritten():
            raise RuntimeError(
                f"{some(overwritten)} changed in place inside applied(in_place=True), which "
                "changed the average; the raw weights are back. Drop in_place, or use module()"
            )

    def back_up_raw(self) -> None:
        """Copy the raw weights out, so that the averages can be read while they are applied."""
        changed = self._overwritten()
        for name in [name for name in self._exchanged if name not in changed]:
            value = self._exchanged.pop(name)
            self._backups[name] = [value.to("cpu", copy=True)]
            value.copy_(self._live[name])

    def _overwritten(self) -> list[str]:
        return sorted(filter(self._was_written, self._exchanged))

    def _was_written(self, name: str) -> bool:
        tensor = self.entries[name].tensor
        if name in self._versions and torch_private.version(tensor) != self._versions[name]:
            return True
        checksum = self._checksums.get(name)
        return checksum is not None and not checksum.equal(_checksum(self._live[name]))

    def _put_in(self) -> None:
        self._live = {name: entry.local for name, entry in self.entries.items()}
        exchangeable = self._exchangeable() if self._in_place else set()
        for name, entry in self.entries.items():
            if name not in exchangeable:
                self._backups[name] = [memory.to("cpu", copy=True) for memory in entry.memories]
        for name, value in self._values.items():
            if name in exchangeable:
                _exchange(self._live[name], value)
                self._exchanged[name] = value
            else:
                self.entries[name].write(value)

    def _take_out(self, unpin: Callable[[], None]) -> None:
        with self._source.changing():
            try:
                unpin()
            finally:
                self._restore()

    def _restore(self) -> None:
        # FSDP2 may have given a shard new memory during its first forward pass.
        for name, value in self._exchanged.items():
            _exchange(self.entries[name].local, value)
        for name, backups in self._backups.items():
            for memory, backup in zip(self.entries[name].memories, backups, strict=True):
                write(memory, backup)

    def _exchangeable(self) -> set[str]:
        tensors = {name: self._live[name] for name in self._values}
        names = {
            name
            for name, live in tensors.items()
            if live.dtype == self._values[name].dtype
            and not (self.entries[name].buffer or self.entries[name].rewritten)
            and 0 not in live.stride()
            and len(self.entries[name].memories) == 1
        }
        return names - _overlapping(self._live)


def memory_of(entries: Iterable[Entry]) -> set[int]:
    held = (entry for entry in entries if has_memory(entry.tensor))
    return {memory.data_ptr() for entry in held for memory in entry.memories} - {0}


def _exchange(live: Tensor, value: Tensor) -> None:
    with torch.inference_mode():
        for chunk, kept in chunks(chunk_size(live.device), live, value):
            raw = chunk.clone()
            chunk.copy_(kept)
            kept.copy_(raw)
            del raw  # before the next chunk is cloned


def _checksum(tensor: Tensor) -> Tensor:
    """The sums of the bit patterns in each chunk. As integers they are exact, also of a NaN."""
    sums = [tensor.new_zeros((), dtype=torch.int64)]
    if tensor.numel():
        integer = torch.int16 if tensor.element_size() == 2 else torch.int32
        for (chunk,) in chunks(chunk_size(tensor.device) // 4, tensor):  # the sum widens a copy
            sums.append(chunk.contiguous().view(-1).view(integer).sum())
    return torch.stack(sums)


def _overlapping(tensors: Mapping[str, Tensor]) -> set[str]:
    """Tensors that may share elements, such as a weight and its transpose."""
    spans = defaultdict(list)
    for name, tensor in tensors.items():
        if has_memory(tensor) and tensor.numel():
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            start = tensor.data_ptr()
            spans[tensor.device].append((start, start + (last + 1) * tensor.element_size(), name))
    shared = set()
    for on_device in spans.values():
        reach, farthest = 0, ""
        for start, end, name in sorted(on_device):
            if start < reach:
                shared |= {name, farthest}
            reach, farthest = max((reach, farthest), (end, name))
    return shared


def _pin(model: nn.Module | None, entries: Iterable[Entry]) -> Callable[[], None]:
    """A function that undoes any later `model.half()`, `model.to(...)` or reassigned buffer."""
    modules = [] if model is None else list(model.modules())
    tables: list[dict] = [t for module in modules for t in torch_private.tables(module)[:2]]
    contents = [dict(table) for table in tables]
    tensors = [entry.tensor for entry in entries if not entry.sharded]
    plain = [t for t in tensors if t.is_leaf and has_memory(t)]
    memory = [(t, t.data) for t in plain + [t.grad for t in plain if t.grad is not None]]

    def put_back() -> None:
        if model is not None:
            sharding.reshard(model)
        for table, content in zip(tables, contents, strict=True):
            for key, tensor in content.items():  # TorchScript's tables have no update()
                if key not in table or table[key] is not tensor:
                    table[key] = tensor
        for tensor, data in memory:
            tensor.data = data

    return put_back
