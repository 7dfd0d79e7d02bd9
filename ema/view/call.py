"""One call of a view, with its result made safe to use once the average is out of the model."""

import inspect
from collections.abc import Callable, Generator, ItemsView, Iterator, ValuesView
from contextlib import ContextDecorator, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ema import torch_private
from ema.torch_private import pytree
from ema.view.guards import CopyOnUse, CopyOnWrite
from ema.view.state import Request


class Call:
    """Inside this context, `part` computes with the average. Assign what it gives to `result`."""

    result: Any = None

    def __init__(self, view: Any, request: Request) -> None:
        self._view, self._request = view, request

    @torch_private.never_compiled
    def __enter__(self) -> None:
        self._context = self._overlaid()
        self._context.__enter__()

    @torch_private.never_compiled
    def __exit__(self, *error: Any) -> None:
        self._context.__exit__(*error)

    @contextmanager
    def _overlaid(self) -> Iterator[None]:
        view, request = self._view, self._request
        with view._average._overlaid(view._name, request) as (self._model, overlay):
            self.part = attrgetter(request.path)(self._model) if request.path else self._model
            yield
            if request.method != "__call__" and overlay.changed_layers():
                problem = f"{request.method}() changes the layers of a view"
                raise RuntimeError(f"{problem}; call it on module()")
            if request.method and type(self.result) is Tensor:
                return
            if isinstance(self.result, ItemsView | ValuesView):
                self.result = list(self.result)
            leaves = pytree.tree_leaves(self.result, is_leaf=overlay.holds)
            if any(overlay.holds(leaf) or self._safe(leaf) is not leaf for leaf in leaves):
                self.result = pytree.tree_map(self._safe, self.result)  # in new containers

    def _safe(self, value: Any) -> Any:
        """What could write to the average is a copy. What runs later, runs through the view."""
        if isinstance(value, CopyOnWrite):
            return CopyOnUse(value.detach(), requires_grad=False)
        if isinstance(value, Tensor):
            is_attribute = self._request.method is None and not isinstance(value, nn.Parameter)
            return value.clone() if is_attribute else value
        if isinstance(value, set):
            return value.copy()
        if isinstance(value, nn.Module) and type(value) is not type(self._view):
            return self._view._view_of(self._path_of(value))
        if inspect.isfunction(value) or inspect.ismethod(value):
            return partial(self._view._call, value.__name__, value)
        if inspect.isgenerator(value):
            return _stepped_by(partial(self._view._call, value.__name__), value)
        if isinstance(value, ContextDecorator):
            return _entered_by(self._view._call, value)
        return value

    def _path_of(self, module: nn.Module) -> str:
        for path, each in self._model.named_modules():
            if each is module:
                return path
        raise TypeError("this part of a view is no submodule; call its layers one by one")


def _stepped_by(call: Callable[..., Any], generator: Any) -> Generator:
    sent = None
    while True:
        try:
            item = call(generator.send, sent)
        except StopIteration as stop:
            return stop.value
        sent = yield item


@contextmanager
def _entered_by(call: Callable[..., Any], context: Any) -> Iterator[Any]:
    entered = call("__enter__", context.__enter__)
    try:
        yield entered
    finally:
        call("__exit__", context.__exit__, None, None, None)
