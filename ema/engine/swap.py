"""Putting averages into the live model for a while, and the raw weights back bit for bit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ema.checks import some
from ema.engine import bank, sharding
from ema.engine.entries import Entry, has_memory
from ema.engine.sharding import local

# Below this many bytes a backup is no bigger than the scratch that an exchange needs.
EXCHANGE_FROM = 4 * bank.BLOCK


class Swap:
    """Applies `values` to the live tensors.

    Where nothing is lost by it, a value and its live tensor trade places (the value is *lent*), so
    no third copy exists. Any other tensor is backed up, and so is every buffer, because a forward
    pass may write to it.
    """

    active: ClassVar[list["Swap"]] = []

    def __init__(
        self,
        model: nn.Module | None,
        entries: Mapping[str, Entry],
        values: Mapping[str, Tensor],
        device: torch.device | None,
    ) -> None:
        self.entries = {n: e for n, e in entries.items() if n in values or e.buffer}
        self.everything = entries
        self._model, self._values, self._device = model, values, device
        self._memory = memory_of(entries[name].tensor for name in values)
        self._lent: dict[str, Tensor] = {}
        self._backups: dict[str, Tensor] = {}
        self._versions: dict[str, int] = {}

    @classmethod
    def touching(cls, tensors: Iterable[Tensor]) -> list["Swap"]:
        """The swaps in force on any of these tensors, whichever average made them."""
        if not cls.active:
            return []
        memory = memory_of(tensors)
        return [swap for swap in cls.active if not memory.isdisjoint(swap._memory)]

    @contextmanager
    def applied(self) -> Iterator[None]:
        tensors = {name: entry.tensor for name, entry in self.entries.items()}
        for outer in self.touching(tensors.values()):
            outer.recall()
        counted = {name: t for name, t in tensors.items() if not t.is_inference()}
        with ExitStack() as undo:
            # A graph built outside the block stays valid after it. Autograd refuses to run one
            # across its edge, where it would silently use the other weights.
            undo.enter_context(
                torch.autograd._unsafe_preserve_version_counter(tuple(counted.values()))
            )
            undo.enter_context(_fresh_caches())
            undo.callback(self._take_out)
            undo.callback(_pin(self._model, [entry.tensor for entry in self.everything.values()]))
            self._put_in()
            torch.autograd.graph.increment_version(list(counted.values()))
            self._versions = {name: tensor._version for name, tensor in counted.items()}
            self.active.append(self)
            undo.callback(self.active.remove, self)
            yield
            overwritten = self._overwritten()
        if overwritten:
            raise RuntimeError(
                f"{some(overwritten)} changed in place inside "
                "applied(), which changed the average; "
                "the raw weights are back. To modify averaged weights, use module()"
            )

    def recall(self) -> None:
        """Turn loans into backups, so that the averages can be read while they are applied."""
        changed = self._overwritten()
        for name in [name for name in self._lent if name not in changed]:
            value = self._lent.pop(name)
            self._backups[name] = value.clone()
            value.copy_(self._homes[name])

    def _overwritten(self) -> list[str]:
        lent = self._lent.keys() & self._versions.keys()
        return sorted(n for n in lent if self.entries[n].tensor._version != self._versions[n])

    def _put_in(self) -> None:
        self._homes = {name: local(entry.tensor) for name, entry in self.entries.items()}
        lendable = self._lendable()
        for name, home in self._homes.items():
            if name not in lendable:
                self._backups[name] = home.to(self._device or home.device, copy=True)
        for name, value in self._values.items():
            if name in lendable:
                _exchange(self._homes[name], value)
                self._lent[name] = value
            else:
                write(self._homes[name], value)

    def _take_out(self) -> None:
        # FSDP2 may have given a shard new memory during its first forward pass.
        for name, value in self._lent.items():
            _exchange(local(self.entries[name].tensor), value)
        for name, backup in self._backups.items():
            write(local(self.entries[name].tensor), backup)

    def _lendable(self) -> set[str]:
        homes = {name: self._homes[name] for name in self._values}
        if sum(home.nbytes for home in homes.values()) < EXCHANGE_FROM:
            return set()
        names = {
            name
            for name, home in homes.items()
            if home.dtype == self._values[name].dtype
            and not (self.entries[name].buffer or self.entries[name].rewritten)
            and 0 not in home.stride()
        }
        return names - _overlapping(self._homes)


@contextmanager
def _fresh_caches() -> Iterator[None]:
    """Autocast and `parametrize.cached()` both remember what they computed from the weights."""
    outer, parametrize._cache = parametrize._cache, {}
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        parametrize._cache = outer


def memory_of(tensors: Iterable[Tensor]) -> set[int]:
    return {local(t).data_ptr() for t in tensors if has_memory(t)} - {0}


def write(home: Tensor, value: Tensor) -> None:
    """`home.copy_(value)`, also for an expanded tensor or one made in inference mode."""
    if home.layout != torch.strided:
        return
    for dim in range(home.dim()):
        if home.stride(dim) == 0 and home.size(dim) > 1:
            home, value = home.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    with torch.inference_mode():
        home.copy_(value)


def _exchange(home: Tensor, value: Tensor) -> None:
    with torch.inference_mode():
        for live, kept in bank.blocks(home, value):
            raw = live.clone()
            live.copy_(kept)
            kept.copy_(raw)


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


def _pin(model: nn.Module | None, tensors: list[Tensor]) -> Callable[[], None]:
    """A function that undoes any later `model.half()`, `model.to(...)` or reassigned buffer."""
    modules = [] if model is None else list(model.modules())
    tables: list[dict] = [t for module in modules for t in (module._parameters, module._buffers)]
    contents = [dict(table) for table in tables]
    plain = [t for t in tensors if t.is_leaf and has_memory(t) and not sharding.is_sharded(t)]
    memory = [(t, t.data) for t in plain + [t.grad for t in plain if t.grad is not None]]

    def put_back() -> None:
        if model is not None:
            sharding.reshard(model)
        for table, content in zip(tables, contents, strict=True):
            table.update(content)
        for tensor, data in memory:
            tensor.data = data

    return put_back
