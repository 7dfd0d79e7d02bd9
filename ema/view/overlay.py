"""Giving a model other tensors for the length of a call, and undoing what the call does to it.

The modules keep their identity, so hooks, closures and config objects need no copy. Only the
contents of containers change: each module's `__dict__` and tables, and the lists, dicts and sets
among its attributes.
"""

import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
_MOST_ITEMS = 256  # a longer container is a store of data, whose items are left as they are
_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_ABSENT = object()


class _Active(threading.local):
    overlay: "Overlay | None" = None


_active = _Active()


class Overlay:
    """`stand_ins` has, by `id`, what replaces each parameter and persistent buffer.

    Any other tensor is replaced by a copy. `earlier` is what earlier calls have set.
    """

    def __init__(self, stand_ins: Mapping[int, Tensor], earlier: Changes) -> None:
        self._stand_ins, self._earlier = stand_ins, earlier
        self._copies: dict[int, Tensor] = {}
        self._visited: set[int] = set()  # the containers among the attributes
        self._originals: list[tuple[Any, Contents]] = []
        self._children: list[tuple[Contents, Contents]] = []  # each module's, and their copy
        # The model's container, the one that the call works on, and their contents at first.
        self._given: list[tuple[Any, Any, Contents, Contents]] = []

    def apply(self, modules: list[Any]) -> None:
        """Also sets eval mode. Call `restore` even if this fails."""
        _active.overlay = self
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):
                self._lay_over_module(module)
                continue
            # Its attributes are in C++, so only its tensors and its mode are within reach.
            self.replace(module, self._with_stand_ins(_read(module)))
            if hasattr(module, "training"):
                module.training = False

    def replace(self, container: Any, items: Contents) -> None:
        """Put these items into it until `restore`."""
        self._originals.append((container, original := _read(container)))
        _write(container, original | items)

    def restore(self) -> None:
        _active.overlay = None
        for container, original in reversed(self._originals):
            _write(container, original)

    def changes(self) -> Changes:
        """What this call and the earlier ones have set, where it differs from the model's own."""
        written = {id(copy) for copy in self._copies.values() if torch_private.version(copy)}
        found = {}
        for owner, container, original, given in self._given:
            now = container if type(container) is dict else _read(container)
            if not written and same_values(now, given):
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
        return any(children != copy for children, copy in self._children)

    def holds(self, value: Any) -> bool:
        """Whether `value` is a container that `restore` will refill."""
        return id(value) in self._visited

    def _lay_over_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._originals.append((attributes, original := attributes.copy()))
        parameters, buffers, children = torch_private.tables(module)
        tables = self._with_stand_ins(parameters), self._with_stand_ins(buffers), children.copy()
        torch_private.set_tables(module, *tables)
        self._children.append((children, tables[2]))
        attributes["training"] = False
        if isinstance(module, nn.parallel.DistributedDataParallel):
            attributes["forward"] = module.module  # its own would communicate
        for name in original.keys() - _TORCH_ATTRIBUTES:
            if type(value := original[name]) not in _SCALARS:
                attributes[name] = self._stand_in(value)
        self._give(attributes, attributes, original, attributes.copy())
        self._give(buffers, tables[1], buffers, tables[1].copy())

    def _lay_over_container(self, container: Any) -> None:
        self._visited.add(id(container))
        self._originals.append((container, original := _read(container)))
        given = original if len(container) > _MOST_ITEMS else self._with_stand_ins(original)
        if not same_values(given, original):
            _write(container, given)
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
        if type(value) in _CONTAINERS and id(value) not in self._visited:
            self._lay_over_container(value)
        elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            if id(value) not in self._copies and has_memory(value):
                self._copies[id(value)] = value.detach().clone()
            return self._copies.get(id(value), value)
        return value


@contextmanager
def suspended() -> Iterator[None]:
    """For a view that is called inside another's call: it needs the model as it really is."""
    if (outer := _active.overlay) is None:
        yield
        return
    overlaid = [(container, _read(container)) for container, _ in outer._originals]
    outer.restore()
    try:
        yield
    finally:
        _active.overlay = outer
        for container, contents in overlaid:
            _write(container, contents)


def without_caches(changes: Changes) -> Changes:
    """What a call has set where the model has nothing may be computed from the weights."""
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
    if isinstance(container, dict):
        container.clear()
        container.update(contents)
    elif isinstance(container, nn.Module):
        for name, value in contents.items():
            setattr(container, name, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents[None])
