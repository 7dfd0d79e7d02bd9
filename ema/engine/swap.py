"""Putting averages into the live model for a while, and the raw weights back bit for bit."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import ClassVar

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.checks import some
from ema.engine import shadows, sharding
from ema.engine.entries import Entry, has_memory
from ema.engine.sharding import local

# Below this many bytes a backup is no bigger than the scratch that an exchange needs.
EXCHANGE_FROM = 4 * shadows.BLOCK


class Swap:
    """Applies `values` to the live tensors.

    Where nothing is lost by it, a value and its live tensor are exchanged in place, so that no
    third copy exists. Any other tensor is backed up, and so is every buffer, because a forward pass
    may write to it.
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
        self._exchanged: dict[str, Tensor] = {}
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
            outer.back_up_raw()
        counted = {name: t for name, t in tensors.items() if not t.is_inference()}
        with ExitStack() as undo:
            # A graph built outside the block stays valid after it. Autograd refuses to run one
            # across its edge, where it would silently use the other weights.
            undo.enter_context(torch_private.preserved_versions(counted.values()))
            undo.enter_context(_fresh_caches())
            undo.callback(self._take_out)
            undo.callback(_pin(self._model, [entry.tensor for entry in self.everything.values()]))
            self._put_in()
            torch.autograd.graph.increment_version(list(counted.values()))
            self._versions = {
                name: torch_private.version(tensor) for name, tensor in counted.items()
            }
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

    def back_up_raw(self) -> None:
        """Copy the raw weights out, so that the averages can be read while they are applied."""
        changed = self._overwritten()
        for name in [name for name in self._exchanged if name not in changed]:
            value = self._exchanged.pop(name)
            self._backups[name] = value.clone()
            value.copy_(self._live[name])

    def _overwritten(self) -> list[str]:
        return sorted(
            name
            for name in self._exchanged.keys() & self._versions.keys()
            if torch_private.version(self.entries[name].tensor) != self._versions[name]
        )

    def _put_in(self) -> None:
        self._live = {name: local(entry.tensor) for name, entry in self.entries.items()}
        exchangeable = self._exchangeable()
        for name, live in self._live.items():
            if name not in exchangeable:
                self._backups[name] = live.to(self._device or live.device, copy=True)
        for name, value in self._values.items():
            if name in exchangeable:
                _exchange(self._live[name], value)
                self._exchanged[name] = value
            else:
                write(self._live[name], value)

    def _take_out(self) -> None:
        # FSDP2 may have given a shard new memory during its first forward pass.
        for name, value in self._exchanged.items():
            _exchange(local(self.entries[name].tensor), value)
        for name, backup in self._backups.items():
            write(local(self.entries[name].tensor), backup)

    def _exchangeable(self) -> set[str]:
        tensors = {name: self._live[name] for name in self._values}
        if sum(live.nbytes for live in tensors.values()) < EXCHANGE_FROM:
            return set()
        names = {
            name
            for name, live in tensors.items()
            if live.dtype == self._values[name].dtype
            and not (self.entries[name].buffer or self.entries[name].rewritten)
            and 0 not in live.stride()
        }
        return names - _overlapping(self._live)


@contextmanager
def _fresh_caches() -> Iterator[None]:
    """Autocast and `parametrize.cached()` both remember what they computed from the weights."""
    torch.clear_autocast_cache()
    try:
        with torch_private.empty_parametrization_cache():
            yield
    finally:
        torch.clear_autocast_cache()


def memory_of(tensors: Iterable[Tensor]) -> set[int]:
    return {local(t).data_ptr() for t in tensors if has_memory(t)} - {0}


def write(live: Tensor, value: Tensor) -> None:
    """`live.copy_(value)`, also for an expanded tensor or one made in inference mode."""
    if live.layout != torch.strided:
        return
    for dim in range(live.dim()):
        if live.stride(dim) == 0 and live.size(dim) > 1:
            live, value = live.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    with torch.inference_mode():
        live.copy_(value)


def _exchange(live: Tensor, value: Tensor) -> None:
    with torch.inference_mode():
        for block, kept in shadows.blocks(live, value):
            raw = block.clone()
            block.copy_(kept)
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
    tables: list[dict] = [t for module in modules for t in torch_private.tables(module)[:2]]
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
