"""Remembering objects' attributes, to put them back after someone else's code has run."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ema.engine.entries import has_memory
from ema.engine.transfer import write
from ema.sharding import is_sharded


@dataclass(eq=False)
class _Saved:
    """An object with what it held. Other objects may refer to it, so it is refilled in place."""

    value: Any
    items: dict[Any, Any] | None = None  # of a container; a list's keys are its positions
    tensor: Tensor | None = None  # a tensor's values or a generator's state, on the host

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Saved) or self.value is not other.value:
            return False
        if self.tensor is not None and other.tensor is not None:
            return torch.equal(self.tensor, other.tensor)
        return self.items == other.items

    def put_back(self) -> Any:
        value = self.value
        if isinstance(value, torch.Generator) and self.tensor is not None:
            value.set_state(self.tensor)
        elif self.tensor is not None:
            if value.shape != self.tensor.shape:
                value.data = self.tensor.to(value.device, copy=True)
            elif not torch.equal(value.cpu(), self.tensor):  # its memory may be read-only
                write(value.data, self.tensor)
        elif self.items is not None:
            items = {key: item.put_back() for key, item in self.items.items()}
            if not isinstance(value, tuple) and _ids(items) != _ids(_items(value)):
                _refill(value, items)
        return value


def _items(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _ids(items: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(item)) for key, item in items.items()]


def _refill(container: Any, items: dict[Any, Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items.values())


def _save(value: Any, depth: int) -> _Saved:
    if isinstance(value, torch.Generator):
        return _Saved(value, tensor=value.get_state())
    if depth and isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        plain = has_memory(value) and not is_sharded(value)
        return _Saved(value, tensor=value.detach().to("cpu", copy=True) if plain else None)
    if depth and isinstance(value, dict | list | tuple | set | deque):
        return _Saved(value, {k: _save(item, depth - 1) for k, item in _items(value).items()})
    return _Saved(value)


class Attributes:
    """The attributes of some objects at one moment.

    To `depth` levels, containers and tensors other than parameters are remembered with their
    contents. Of any other object, or one in `opaque`, it is remembered only that the attribute held
    it. Each item of a dict counts as an attribute of its own.
    """

    def __init__(self, owners: Iterable[Any], depth: int = 4, opaque: Iterable[Any] = ()) -> None:
        self._opaque = set(map(id, opaque))
        self._tables: dict[int, dict[Any, Any]] = {}
        self._orders: dict[int, list[Any]] = {}
        self._saved: dict[tuple[int, Any], _Saved] = {}
        for owner in owners:
            self._add(getattr(owner, "__dict__", {}), depth)

    def _add(self, table: dict[Any, Any], depth: int) -> None:
        self._tables[id(table)], self._orders[id(table)] = table, list(table)
        for name, value in list(table.items()):
            levels = 0 if id(value) in self._opaque else depth
            nested = levels > 0 and isinstance(value, dict)
            self._saved[id(table), name] = _Saved(value) if nested else _save(value, levels)
            if nested and id(value) not in self._tables:
                self._add(value, depth - 1)

    def differences(self, other: "Attributes") -> set[Any]:
        """Keys for the attributes that are not the same in `other`."""
        keys = self._saved.keys() | other._saved.keys()
        return {key for key in keys if self._saved.get(key) != other._saved.get(key)}

    def keep(self, keys: set[Any]) -> None:
        """Forget all other attributes."""
        self._saved = {key: saved for key, saved in self._saved.items() if key in keys}

    def put_back(self, only: Iterable[Any] | None = None) -> None:
        """Give the objects these attributes again, or those of them that `only` has keys for."""
        now = ((key, name) for key, table in self._tables.items() for name in table)
        for key, name in dict.fromkeys([*self._saved, *now]) if only is None else only:
            table = self._tables.get(key, {})
            if (key, name) not in self._saved:
                if name in table:
                    del table[name]
            elif (value := self._saved[key, name].put_back()) is not table.get(name, table):
                table[name] = value
        if only is not None:
            return
        for key, table in self._tables.items():
            if list(table) != self._orders[key]:
                _refill(table, {name: table[name] for name in self._orders[key]})
