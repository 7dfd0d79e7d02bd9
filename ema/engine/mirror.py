"""Keeping a copied model's plain attributes, such as a temperature, like the original's."""

import enum
import gc
from collections.abc import Iterator, Mapping
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.engine.copying import copy_of

# A larger container or tensor is a store, such as a replay buffer, and no setting.
MOST_ITEMS, MOST_ELEMENTS = 256, 1 << 16

_DATA = (int, float, complex, str, type(None), enum.Enum, Tensor, torch.dtype, torch.device)
_TORCHS_OWN = vars(nn.Module()).keys()


class Mirror:
    """Follows numbers, strings, tensors, containers of these, and forward hooks."""

    def __init__(self, model: nn.Module, twin: nn.Module) -> None:
        self._twins = {id(a): b for a, b in zip(model.modules(), twin.modules(), strict=True)}
        self._adapted: list[Any] = [m for m in model.modules() if "merged_adapters" in vars(m)]
        self._tables: list[tuple[dict[str, Any], dict[str, Any], list[str]]] = []
        self._hooks: list[tuple[dict[int, Any], dict[int, Any], set[int]]] = []
        for module in model.modules():
            if (copy := self._twins[id(module)]) is module or type(copy) is not type(module):
                continue
            if isinstance(
                module, torch.jit.ScriptModule
            ):  # its attributes are out of Python's reach
                continue
            buffers, own = torch_private.tables(module)[1], torch_private.tables(copy)[1]
            saved = [name for name in buffers if torch_private.is_persistent(module, name)]
            self._tables += [(vars(module), vars(copy), [*_TORCHS_OWN]), (buffers, own, saved)]
            for a, b in zip(*map(torch_private.forward_hooks, (module, copy)), strict=True):
                self._hooks.append((a, b, set(a)))
        self._refuse_merged()
        self.remember()

    def _refuse_merged(self) -> None:
        """PEFT's `merge_adapter` adds the raw adapter to the base, which the copy shares."""
        for layer in self._adapted:
            for adapter in layer.merged_adapters:
                pairs = layer.named_parameters()
                if any(p.requires_grad and adapter in name.split(".") for name, p in pairs):
                    raise RuntimeError("the model's adapter is merged; unmerge it to call a view")

    def _attributes(self) -> Iterator[tuple[tuple[int, str], Any]]:
        for index, (table, _, left_out) in enumerate(self._tables):
            yield from (((index, name), table[name]) for name in table.keys() - left_out)

    def remember(self) -> None:
        self._marks = {key: _mark(value) for key, value in self._attributes()}
        values = [value for value, *_ in self._marks.values()]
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
        for index, name in self._marks.keys() - now.keys():
            self._tables[index][1].pop(name, None)
        for key, value in now.items():
            before, after = self._marks.get(key), _mark(value)
            same = before and before[0] is value and before[1] == after[1]
            if not same and all(map(_is_data, torch_private.pytree.tree_leaves(value))):
                self._tables[key[0]][1][key[1]] = copy_of(value, replaced)
        for hooks, copies, known in self._hooks:  # the copy may have hooks of its own
            for number in known - hooks.keys():
                copies.pop(number, None)
            copies.update(
                {n: copy_of(hook, replaced) for n, hook in hooks.items() if n not in known}
            )
            known.clear()
            known.update(hooks)
        self.remember()


def _mark(value: Any) -> tuple[Any, Any, Any]:
    """The value, what changes when its content does, and that content, so that its ids stay."""
    if _is_small_container(value):
        return value, list(map(id, members := gc.get_referents(value))), members
    return value, torch_private.version(value) if _is_small_tensor(value) else None, None


def _is_data(leaf: Any) -> bool:
    return isinstance(leaf, _DATA) or (isinstance(leaf, set) and all(map(_is_data, leaf)))


def _is_small_container(value: Any) -> bool:
    return isinstance(value, dict | list | set) and len(value) <= MOST_ITEMS


def _is_small_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() <= MOST_ELEMENTS and not value.is_inference()
