"""Copying a model, so that the copy computes with its own tensors."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ema.torch_private import pytree


def frozen_copy(model: nn.Module) -> nn.Module:
    """A deep copy in eval mode."""
    modules = list(model.modules())
    memo = _computed(vars(module) for module in modules)
    for module in reversed(modules):  # a copy of DDP would set up its own communication
        if isinstance(module, nn.parallel.DistributedDataParallel):
            memo[id(module)] = inner = nn.DataParallel(copy.deepcopy(module.module, memo))
            inner.device_ids = []  # so it only calls its module
    copied = copy.deepcopy(model, memo)
    rebinder, originals = _Rebinder(memo), set(map(id, modules))
    for module in copied.modules():
        if id(module) not in originals:
            vars(module).update({key: rebinder(value) for key, value in vars(module).items()})
    for parameter in copied.parameters():
        if parameter.requires_grad:
            parameter.detach_()
    return copied.eval()


def _computed(trees: Iterable[Any]) -> dict[int, Any]:
    """deepcopy refuses tensors that autograd computed, such as weight_norm's weight."""
    leaves = pytree.tree_leaves(list(trees))
    return {id(t): t.detach().clone() for t in leaves if isinstance(t, Tensor) and not t.is_leaf}


class _Rebinder:
    """deepcopy keeps functions, so `lambda x: self.layer(x)` would go on calling the original."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo, self._copies = memo, set(map(id, memo.values()))
        self._done: dict[int, tuple[Any, Any]] = {}  # holds the originals, so that ids stay theirs

    def __call__(self, value: Any) -> Any:
        value = self._memo.get(id(value), value)
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return MethodType(self(value.__func__), self(value.__self__))
        if type(value) is partial:
            keywords = {key: self(item) for key, item in value.keywords.items()}
            rebound = partial(self(value.func), *map(self, value.args), **keywords)
            vars(rebound).update(vars(value))
            return rebound
        if type(value) is tuple:
            return tuple(map(self, value))
        if isinstance(value, dict | list) and id(value) in self._copies:
            self._done[id(value)] = value, value
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if callable(item) or isinstance(item, dict | list | tuple):
                    with suppress(TypeError):  # a frozen config
                        value[key] = self(item)
        return value

    def _function(self, original: Any) -> Any:
        if not (original.__closure__ or original.__defaults__ or original.__kwdefaults__):
            return original
        cells = tuple(CellType() for _ in original.__closure__ or ())
        function = FunctionType(original.__code__, original.__globals__, closure=cells)
        self._done[id(original)] = original, function
        vars(function).update(vars(original))
        function.__defaults__ = self(original.__defaults__)
        function.__kwdefaults__ = {k: self(v) for k, v in (original.__kwdefaults__ or {}).items()}
        for cell, old in zip(cells, original.__closure__ or (), strict=True):
            with suppress(ValueError):  # a variable that was never assigned
                cell.cell_contents = self(old.cell_contents)
        return function
