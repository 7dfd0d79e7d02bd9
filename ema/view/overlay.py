"""Giving a model other tensors for the length of a call, and undoing what the call does to it.

The modules keep their identity, so hooks, closures and config objects need no copy. Each gets a
shallow copy of its `__dict__`. Its lists, dicts and sets are refilled instead, since a closure may
hold them too.
"""

import copy
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.engine.entries import has_memory

Contents = dict[Any, Any]  # a list or a set has all its items in one tuple, under the key None
Changes = dict[int, tuple[Any, Contents]]  # by `id`, a container and what a call has set in it

_CONTAINERS = {dict, OrderedDict, defaultdict, list, deque, set}
_SCALARS = {int, float, bool, str, type(None)}
_MOST_ITEMS = 256  # a longer container is a store of data, and is left alone
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_ABSENT = object()


class _Active(threading.local):
    overlay: "Overlay | None" = None


_active = _Active()


class Overlay:
    """`stand_ins` has, by `id`, what replaces each parameter and persistent buffer.

    Any other tensor is replaced by a copy. `earlier` is what earlier calls have set. `shards`
    are those of a sharded model, which have no stand-ins.
    """

    def __init__(self, stand_ins: Mapping[int, Tensor], earlier: Changes, shards: Any) -> None:
        self._stand_ins, self._earlier, self.shards = stand_ins, earlier, shards
        self.copies: dict[Tensor, Tensor] = {}  # of the tensors outside the state dict
        self._visited: dict[int, Contents] = {}  # the containers among the attributes
        self._dicts: list[tuple[nn.Module, Contents]] = []  # each module's own `__dict__`
        self._originals: list[tuple[Any, Contents]] = []  # of containers that are refilled
        self._hooks: list[Any] = []  # every module's tables of them
        # The model's container, the one that the call works on, and their contents at first.
        self._given: list[tuple[Any, Any, Contents, Contents]] = []
        self._layers: list[tuple[Contents, Contents]] = []  # tables of the model, and their copies

    def apply(self, modules: list[Any], hooks: Mapping[nn.Module, nn.Module]) -> None:
        """Also sets eval mode, and gives each module in `hooks` those of its partner there.

        Call `restore` even if this fails.
        """
        _active.overlay = self
        tables: list[Any] = []
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                self._lay_over_module(module)
                tables += torch_private.hook_tables(module)
                continue
            # Its attributes are in C++, so only its tensors and its mode are within reach.
            self._originals.append((module, original := _read(module)))
            _write(module, self._with_stand_ins(original))
            if "training" in original:
                module.training = False
        # Most are empty, so only the others are saved.
        self._originals += [(table, _read(table)) for table in filter(None, tables)]
        self._hooks = tables
        for module, partner in hooks.items():
            for table, own in zip(*map(torch_private.hook_tables, (module, partner)), strict=True):
                table.update(own)
        self._hook_count = self._count_hooks()

    def restore(self) -> None:
        _active.overlay = None
        _put_back(self._dicts, self._refilled())

    @contextmanager
    def suspended(self) -> Iterator[None]:
        dicts = [(module, vars(module)) for module, _ in self._dicts]
        contents = [(container, _read(container)) for container, _ in self._refilled()]
        try:
            self.restore()
            with self.shards.suspended() if self.shards else nullcontext():
                yield
        finally:
            _active.overlay = self
            _put_back(dicts, contents)

    def _refilled(self) -> list[tuple[Any, Contents]]:
        """Each container that may have changed, with what it held."""
        known = {id(container) for container, _ in self._originals}
        filled = [table for table in filter(None, self._hooks) if id(table) not in known]
        return self._originals + [(table, {}) for table in filled]

    def changes(self) -> Changes:
        """What this call and the earlier ones have set, where it differs from the model's own."""
        written = {id(each) for each in self.copies.values() if torch_private.version(each)}
        found: Changes = {}
        for owner, container, original, given in self._given:
            now = container if type(container) is dict else _read(container)
            if not (now or given) or (not written and same_values(now, given)):
                continue
            own = {
                name: value
                for name, value in now.items()
                if name not in _TORCH_ATTRIBUTES
                and value is not original.get(name, _ABSENT)
                and id(original.get(name)) not in self._stand_ins
                and not _is_untouched(value, given.get(name, _ABSENT), written)
            }
            if own:
                found[id(owner)] = owner, own
        return found

    def changed_layers(self) -> bool:
        return any(table.keys() != ours.keys() for table, ours in self._layers) or any(
            isinstance(child, nn.Module) and child is not ours[name]
            for table, ours in self._layers
            for name, child in table.items()
        )

    def changed_hooks(self) -> bool:
        return self._count_hooks() != self._hook_count

    def _count_hooks(self) -> int:
        return sum(len(table) for table in filter(None, self._hooks) if isinstance(table, dict))

    def holds(self, value: Any) -> bool:
        """Whether `value` is a container whose contents `restore` will change."""
        if (original := self._visited.get(id(value))) is None:
            return False
        return not _is_untouched(tuple(_read(value).values()), tuple(original.values()), set())

    def _lay_over_module(self, module: nn.Module) -> None:
        parameters, buffers, children = torch_private.tables(module)
        original = vars(module)
        self._dicts.append((module, original))
        object.__setattr__(module, "__dict__", attributes := original.copy())
        # ZeRO-3's table of parameters is a subclass, whose own `copy` loses its items.
        own = parameters.copy() if type(parameters) is dict else copy.copy(parameters)
        tables = own, buffers.copy(), children.copy()
        for table in tables[:2]:
            for name, tensor in table.items():
                table[name] = self._stand_in(tensor)
        torch_private.set_tables(module, *tables)
        self._layers += (parameters, tables[0]), (children, tables[2])
        attributes["training"] = False
        if isinstance(module, nn.parallel.DistributedDataParallel):
            attributes["forward"] = module.module  # its own would communicate
        for name in original.keys() - _TORCH_ATTRIBUTES:
            if type(value := original[name]) not in _SCALARS:
                attributes[name] = self._stand_in(value)
        self._give(original, attributes, original, attributes.copy())
        self._give(buffers, tables[1], buffers, tables[1].copy())

    def _lay_over_container(self, container: Any) -> None:
        self._visited[id(container)] = original = _read(container)
        self._originals.append((container, original))
        _write(container, given := self._with_stand_ins(original))
        self._give(container, container, original, given)

    def _give(self, owner: Any, container: Any, original: Contents, given: Contents) -> None:
        self._given.append((owner, container, original, given))
        if id(owner) in self._earlier:
            _write(container, given | self._earlier[id(owner)][1])

    def _with_stand_ins(self, contents: Contents) -> Contents:
        return {key: self._stand_in(value) for key, value in contents.items()} if contents else {}

    def _stand_in(self, value: Any) -> Any:
        if type(value) is tuple:
            if len(value) > _MOST_ITEMS or _SCALARS.issuperset(map(type, value)):
                return value
            return tuple(map(self._stand_in, value))
        if (stand_in := self._stand_ins.get(id(value))) is not None or value is None:
            return stand_in
        if type(value) in _CONTAINERS:
            if id(value) not in self._visited and len(value) <= _MOST_ITEMS:
                self._lay_over_container(value)
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            if value not in self.copies and has_memory(value):
                self.copies[value] = value.detach().clone()
            return self.copies.get(value, value)
        return value


@contextmanager
def suspended() -> Iterator[None]:
    """The model as it really is, for a signal's handler or a view that runs in another's call."""
    if (outer := _active.overlay) is None:
        yield
        return
    # The outer call may be watched, and must not see what happens here.
    with outer.suspended(), torch_private.without_dispatch_modes():
        yield


def _put_back(dicts: list[Any], contents: list[tuple[Any, Contents]]) -> None:
    for module, attributes in dicts:
        object.__setattr__(module, "__dict__", attributes)
    for container, items in contents:
        _write(container, items)


def without_caches(changes: Changes) -> Changes:
    """Drops the values that are empty in the model, since they may be caches of old weights."""
    kept = {}
    for key, (container, own) in changes.items():
        contents = _read(container)
        kept[key] = container, {k: v for k, v in own.items() if not _is_empty(contents.get(k))}
    return kept


def same_values(first: Mapping[Any, Any], second: Mapping[Any, Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first.values(), second.values()))


def _is_untouched(value: Any, given: Any, written: set[int]) -> bool:
    if type(value) is type(given) is tuple:
        pairs = zip(value, given, strict=False)
        return len(value) == len(given) and all(_is_untouched(*pair, written) for pair in pairs)
    return value is given and id(value) not in written


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list | tuple) and not value)


def _read(container: Any) -> Contents:
    if isinstance(container, dict):
        return dict(container)
    if isinstance(container, nn.Module):
        parameters, buffers, _ = torch_private.tables(container)
        mode = {"training": container.training} if hasattr(container, "training") else {}
        return dict([*parameters.items(), *buffers.items()]) | mode
    return {None: tuple(container)}


def _write(container: Any, contents: Contents) -> None:
    """Clears it only if it must, since the caller of a view may be iterating over it."""
    if isinstance(container, dict):
        if len(container) != len(contents) or not all(map(is_, container, contents)):
            container.clear()
        container.update(contents)
    elif isinstance(container, nn.Module):
        for name, value in contents.items():
            setattr(container, name, value)
    elif isinstance(container, set):
        container ^= container.symmetric_difference(contents.get(None, ()))
    elif len(container) == len(contents[None]):
        for index, item in enumerate(contents[None]):
            container[index] = item
    else:
        container.clear()
        container.extend(contents[None])
