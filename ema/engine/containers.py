"""Holding a model weakly, when it may be a container that nobody else keeps.

`nn.ModuleList([a, b])`, written as an argument, is gone after the call, while `a` and `b` train on.
So a container counts as alive for as long as its parts are, and is put together again when needed.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from ema import torch_private

Reference = Callable[[], Any]

_OF_MODULES = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_OF_PARAMETERS = (nn.ParameterList, nn.ParameterDict)


class WeakModule:
    """Like a weak reference to `module`. `weak` makes the plain ones."""

    def __init__(self, module: nn.Module, weak: Callable[[Any], Reference]) -> None:
        self._kind, self._itself = type(module), weak(module)
        self._parts: dict[str, WeakModule] = {}
        self._kept = None
        own_parameters, own_buffers, children = torch_private.tables(module)
        if self._kind in _OF_PARAMETERS or next(module.parameters(), None) is None:
            self._kept = module  # it has no parts to outlive it, as an activation has none
        elif self._kind in _OF_MODULES and not own_parameters and not own_buffers:
            self._parts = {n: WeakModule(m, weak) for n, m in children.items() if m is not None}

    @property
    def original(self) -> nn.Module | None:
        return self._itself()

    def __call__(self) -> nn.Module | None:
        if self.original is not None or not self._parts:
            return self.original
        container = self._kind()
        for name, part in self._parts.items():
            if (module := part()) is None:
                return None
            container.add_module(name, module)
        return container

    def survivors(self) -> list[nn.Module]:
        """The outermost of the user's own modules that still exist."""
        if (module := self.original) is not None:
            return [module]
        return [module for part in self._parts.values() for module in part.survivors()]
