"""Copying a model, so that the copy computes with its own tensors."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ema.torch_private import pytree


def frozen_copy(model: nn.Module, replaced: Mapping[int, Any] | None = None) -> nn.Module:
    """A deep copy in eval mode. `replaced` gives, by `id`, what stands in for some objects."""
    modules = list(model.modules())
    # deepcopy refuses attributes that autograd computed, such as weight_norm's weight.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in modules
        for value in pytree.tree_leaves(vars(module))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    memo |= replaced or {}
    for module in reversed(modules):  # a copy of DDP would set up its own communication
        if isinstance(module, nn.parallel.DistributedDataParallel):
            memo[id(module)] = inner = nn.DataParallel(copy.deepcopy(module.module, memo))
            inner.device_ids = []  # so it only calls its module
    twin = copy.deepcopy(model, memo)
    for module in twin.modules():
        hooks = [value for key, value in vars(module).items() if key.endswith("_hooks")]
        for table in (vars(module), *(value for value in hooks if isinstance(value, dict))):
            for key, value in table.items():
                if isinstance(value, FunctionType | MethodType):
                    table[key] = _rebound(value, memo)
    return twin.requires_grad_(False).eval()


def _rebound(value: Any, memo: dict[int, Any]) -> Any:
    """deepcopy keeps functions, so `lambda x: self.layer(x)` would go on calling the original."""
    if isinstance(value, MethodType):
        owner = memo.get(id(value.__self__), value.__self__)
        return MethodType(_rebound(value.__func__, memo), owner)
    if id(value) in memo or not isinstance(value, FunctionType) or not value.__closure__:
        return memo.get(id(value), value)
    cells = tuple(CellType() for _ in value.__closure__)
    function: Callable[..., Any] = FunctionType(
        value.__code__, value.__globals__, value.__name__, value.__defaults__, cells
    )
    function.__kwdefaults__, memo[id(value)] = value.__kwdefaults__, function
    memo[id(memo)].append(value)  # as deepcopy does, so that the id is not used again
    vars(function).update(vars(value))
    for cell, original in zip(cells, value.__closure__, strict=True):
        with suppress(ValueError):  # a variable that was never assigned
            cell.cell_contents = _rebound(original.cell_contents, memo)
    return function
