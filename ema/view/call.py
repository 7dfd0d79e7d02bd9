"""One call of a view, and what may pass into and out of it.

The live modules hold the average only during the call. So an argument must not lead to them, since
its user means the raw model, and a result that leads to them has to go on using the view.
"""

import gc
import inspect
from collections.abc import ItemsView, Iterator, ValuesView
from contextlib import contextmanager
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ema import torch_private
from ema.torch_private import pytree
from ema.view.guards import CopyOnUse, CopyOnWrite
from ema.view.state import Request

_MOST_OBJECTS = 1000  # that are searched for a module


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
        self._model = view._average._viewed_model()
        for module in self._modules_behind(request.inputs):
            if any(parameter.requires_grad for parameter in module.parameters()):
                problem = f"an argument holds the model's {type(module).__name__}"
                raise RuntimeError(f"{problem}, which a view cannot call raw; use module()")
        with view._average._overlaid(view._name, request) as overlay:
            self.part = attrgetter(request.path)(self._model) if request.path else self._model
            yield
            if request.method and type(self.result) is Tensor:
                return
            if request.method != "__call__" and overlay.changed_layers():
                problem = f"{request.method}() changes the layers of a view"
                raise RuntimeError(f"{problem}; call it on module()")
            if isinstance(self.result, ItemsView | ValuesView):
                self.result = list(self.result)
            leaves = pytree.tree_leaves(self.result, is_leaf=overlay.holds)
            if any(overlay.holds(leaf) or self._safe(leaf) is not leaf for leaf in leaves):
                self.result = pytree.tree_map(self._safe, self.result)  # in new containers

    def _safe(self, value: Any) -> Any:
        if isinstance(value, CopyOnWrite):
            return CopyOnUse(value.detach(), requires_grad=False)
        if isinstance(value, Tensor):
            is_attribute = self._request.method is None and not isinstance(value, nn.Parameter)
            return value.clone() if is_attribute else value
        if isinstance(value, set):
            return value.copy()
        if isinstance(value, nn.Module):
            for path, module in self._model.named_modules():
                if module is value:
                    return self._view._view_of(path)
        return Deferred(self._view, value) if self._modules_behind(value) else value

    def _modules_behind(self, value: Any) -> list[nn.Module]:
        """The model's modules that `value` holds, through attributes, items and closures."""
        found: list[nn.Module] = []
        queue, seen = [value], set()
        for item in queue:
            if id(item) in seen or isinstance(item, Tensor | type | ModuleType | Deferred):
                continue
            seen.add(id(item))
            if isinstance(item, nn.Module):
                found += item.modules()
            elif len(queue) < _MOST_OBJECTS:
                queue += _referents(item)[:_MOST_OBJECTS]
        own = set(self._model.modules()) if found else set()
        return [each for each in found if each in own and not isinstance(each, type(self._view))]


def _referents(item: Any) -> list[Any]:
    """Of the globals of a function or a callable object, only those that its code names."""
    if inspect.isfunction(item):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *named]
    return [*gc.get_referents(item), *([type(item).__call__] if callable(item) else [])]


class Deferred:
    """Stands for a result that can run the model later, such as a generator or a distribution."""

    def __init__(self, view: Any, target: Any) -> None:
        self._view, self._target = view, target

    def _run(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        label = getattr(self._target, "__name__", name)
        return self._view._call(label, getattr(self._target, name), *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._view._read(lambda _: getattr(self._target, name))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._run("__call__", *arguments, **options)

    def __iter__(self) -> Any:
        return self._run("__iter__")

    def __next__(self) -> Any:
        return self._run("__next__")

    def __enter__(self) -> Any:
        return self._run("__enter__")

    def __exit__(self, *_: Any) -> None:
        self._run("__exit__", None, None, None)  # a traceback would lead to the model
