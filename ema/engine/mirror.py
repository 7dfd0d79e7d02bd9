"""Keeping a copied model's plain attributes, such as a temperature, like the original's."""

import copy
import enum
import gc
import inspect
from collections.abc import Iterator, Mapping
from numbers import Number
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.engine.copying import copy_of

# A larger container or tensor is a store, such as a replay buffer, and no setting.
MOST_ITEMS, MOST_ELEMENTS = 256, 1 << 16

_DATA = (Number, str, type(None), enum.Enum, Tensor, torch.dtype, torch.device)
_TORCHS_OWN = vars(nn.Module()).keys()
_ABSENT = object()

_Key = tuple[int, str]
_Mark = tuple[Any, list[int], list[Any]]  # a value, what changes with its content, and that content


class Mirror:
    """Follows numbers, strings, tensors, functions, containers of these, and forward hooks.

    An attribute that the copy has set itself, such as its latest features, stays its own.
    """

    def __init__(self, model: nn.Module, twin: nn.Module) -> None:
        self._twins = {id(a): b for a, b in zip(model.modules(), twin.modules(), strict=True)}
        self._adapted: list[Any] = [m for m in model.modules() if "merged_adapters" in vars(m)]
        self._tables: list[tuple[dict[str, Any], dict[str, Any], list[str]]] = []
        self._hooks: list[tuple[dict[int, Any], dict[int, Any], set[int]]] = []
        for module in model.modules():
            if (other := self._twins[id(module)]) is module or type(other) is not type(module):
                continue
            if isinstance(module, torch.jit.ScriptModule):
                continue  # its attributes are out of Python's reach
            buffers, own = torch_private.tables(module)[1], torch_private.tables(other)[1]
            saved = [name for name in buffers if torch_private.is_persistent(module, name)]
            self._tables += [(vars(module), vars(other), [*_TORCHS_OWN]), (buffers, own, saved)]
            for a, b in zip(*map(torch_private.forward_hooks, (module, other)), strict=True):
                self._hooks.append((a, b, set(a)))
        self._given: dict[_Key, _Mark] = {}  # the copy's attributes, as they were handed to it
        for key, _ in self._attributes():
            self._note_given(key)
        self._refuse_merged()
        self.remember()

    def _note_given(self, key: _Key) -> None:
        self._given[key] = _mark(self._tables[key[0]][1].get(key[1], _ABSENT))

    def _is_own(self, key: _Key) -> bool:
        held = self._tables[key[0]][1].get(key[1], _ABSENT)
        return not _same(self._given.get(key, _mark(_ABSENT)), _mark(held))

    def _refuse_merged(self) -> None:
        """PEFT's `merge_adapter` adds the raw adapter to the base, which the copy shares."""
        for layer in self._adapted:
            for adapter in layer.merged_adapters:
                pairs = layer.named_parameters()
                if any(p.requires_grad and adapter in name.split(".") for name, p in pairs):
                    raise RuntimeError("the model's adapter is merged; unmerge it to call a view")

    def _attributes(self) -> Iterator[tuple[_Key, Any]]:
        for index, (table, _, left_out) in enumerate(self._tables):
            yield from (((index, name), table[name]) for name in table.keys() - left_out)

    def remember(self) -> None:
        self._marks = {key: _mark(value) for key, value in self._attributes()}
        values = [part for *_, parts in self._marks.values() for part in parts]
        self._empty = [key for key, (value, *_) in self._marks.items() if _is_empty(value)]
        self._watched = [
            *(table for table, *_ in (*self._tables, *self._hooks)),
            *(value for value in values if _is_small_container(value)),
        ]
        self._members = gc.get_referents(*self._watched)
        self._tensors = [value for value in values if _is_small_tensor(value)]
        self._versions = list(map(torch_private.version, self._tensors))

    def forget(self) -> None:
        """Have the next `catch_up` copy everything."""
        self._marks, self._members = {}, []
        for key, _ in self._attributes():
            self._note_given(key)

    def drop_caches(self) -> None:
        """After an update: what the copy keeps and the model does not may be of the old weights."""
        for index, name in self._empty:
            table, own, _ = self._tables[index]
            if not _is_empty(own.get(name)) and _is_empty(table.get(name, _ABSENT)):
                own[name] = copy.copy(table[name])
                self._note_given((index, name))

    def differs(self) -> bool:
        """Quick enough for each call."""
        members = gc.get_referents(*self._watched)
        return (
            len(members) != len(self._members)
            or not all(map(is_, members, self._members))
            or list(map(torch_private.version, self._tensors)) != self._versions
        )

    def catch_up(self, tensors: Mapping[int, Tensor]) -> None:
        """`tensors` has, by the `id` of each of the model's, the copy's."""
        self._refuse_merged()
        replaced, now = {**self._twins, **tensors}, dict(self._attributes())
        for key in self._marks.keys() - now.keys():
            self._tables[key[0]][1].pop(key[1], None)
            self._note_given(key)
        for key, value in now.items():
            if (key in self._marks and _same(self._marks[key], _mark(value))) or self._is_own(key):
                continue
            if all(map(_is_data, torch_private.pytree.tree_leaves(value))):
                self._tables[key[0]][1][key[1]] = copy_of(value, replaced)
                self._note_given(key)
        for hooks, copies, known in self._hooks:
            for number in known - hooks.keys():
                copies.pop(number, None)
            # transformers adds its hooks at the first call that needs them, in the copy too.
            own = {_code(hook) for number, hook in copies.items() if number not in known} - {None}
            for number, hook in hooks.items():
                if number not in known and _code(hook) not in own:
                    copies[number] = copy_of(hook, replaced)
            known.clear()
            known.update(hooks)
        self.remember()


def _code(hook: Any) -> Any:
    return getattr(getattr(hook, "func", hook), "__code__", None)


def _parts(value: Any, depth: int = 3) -> Iterator[Any]:
    yield value
    if depth and _is_small_container(value):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item, depth - 1)


def _mark(value: Any) -> _Mark:
    parts = list(_parts(value))
    versions = [torch_private.version(part) for part in parts if _is_small_tensor(part)]
    return value, [*map(id, parts), *versions], parts


def _same(first: _Mark, second: _Mark) -> bool:
    return first[1] == second[1]


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, set):
        return all(map(_is_data, leaf))
    return isinstance(leaf, _DATA) or inspect.isroutine(leaf)


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)


def _is_small_container(value: Any) -> bool:
    return isinstance(value, dict | list | set) and len(value) <= MOST_ITEMS


def _is_small_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() <= MOST_ELEMENTS and not value.is_inference()
