"""One call of a view, and what may pass into and out of it.

The live modules hold the average only during the call. An argument that leads to them means the raw
model, and a result that leads to them has to go on using the view.
"""

import copy
import functools
import gc
import inspect
from collections.abc import Callable, ItemsView, Iterator, ValuesView
from contextlib import contextmanager
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ema import torch_private
from ema.torch_private import pytree
from ema.view.guards import CopyOnUse, CopyOnWrite
from ema.view.overlay import suspended
from ema.view.state import Request

_MOST_OBJECTS = 1000  # that are searched for a module


class Call:
    """Inside this context, `part` computes with the average.

    Call it with `inputs`, and assign what it gives to `result`.
    """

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
        arguments, options = request.inputs
        self.inputs = [*map(self._raw, arguments)], {k: self._raw(v) for k, v in options.items()}
        with view._average._overlaid(view._name, request) as overlay:
            self._overlay = overlay
            self.part = attrgetter(request.path)(self._model) if request.path else self._model
            yield
            if request.method and type(self.result) is Tensor and not overlay.shards:
                return
            if request.method != "__call__" and overlay.changed_layers():
                problem = f"{request.method}() changes the layers of a view"
                raise RuntimeError(f"{problem}; call it on module()")
            if isinstance(self.result, ItemsView | ValuesView):
                self.result = list(self.result)
            leaves = pytree.tree_leaves(self.result, is_leaf=overlay.holds)
            if any(overlay.holds(leaf) or self._safe(leaf) is not leaf for leaf in leaves):
                self.result = pytree.tree_map(self._safe, self.result)  # in new containers

    def _raw(self, argument: Any) -> Any:
        """A callback gets the raw model back while it runs. For an object that cannot be done."""
        if isinstance(argument, Tensor):
            return argument
        tracker = self._view._average._tracker
        for module in self._own_modules(_reachable(argument)):
            if not any(map(tracker.tracks, module.parameters())):
                continue
            problem = f"an argument holds the model's {type(module).__name__}"
            if tracker.live.sharded:
                raise RuntimeError(f"{problem}, which a sharded model's view cannot call raw")
            if inspect.isroutine(argument) or isinstance(argument, functools.partial):
                return _with_raw_model(argument)
            raise RuntimeError(f"{problem}, which a view cannot call raw; use module()")
        return argument

    def _safe(self, value: Any) -> Any:
        if isinstance(value, CopyOnWrite):
            return CopyOnUse(value.detach(), requires_grad=False)
        if isinstance(value, Tensor) and self._overlay.shards:
            value = self._overlay.shards.detached(value)
        if isinstance(value, Tensor):
            is_attribute = self._request.method is None and not isinstance(value, nn.Parameter)
            return value.clone() if is_attribute else value
        if isinstance(value, set):
            return value.copy()
        if isinstance(value, nn.Module):
            for path, module in self._model.named_modules():
                if module is value:
                    return self._view._view_of(path)
        reachable = _reachable(value)
        if any(next(each.parameters(), None) is not None for each in self._own_modules(reachable)):
            return Deferred(self._view, value)
        if any(map(self._overlay.holds, reachable)):
            shared = (each for each in reachable if isinstance(each, Tensor | nn.Module))
            return copy.deepcopy(value, {id(each): each for each in shared})
        return value

    def _own_modules(self, objects: list[Any]) -> list[nn.Module]:
        found = [part for each in objects if isinstance(each, nn.Module) for part in each.modules()]
        own = set(self._model.modules()) if found else set()
        return [each for each in found if each in own and not isinstance(each, type(self._view))]


def _with_raw_model(callback: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(callback)
    def run(*arguments: Any, **options: Any) -> Any:
        if any(isinstance(each, nn.Module) for each in (*arguments, *options.values())):
            return callback(*arguments, **options)  # the view has handed it its own layers
        with suspended():
            return callback(*arguments, **options)

    return run


def _reachable(value: Any) -> list[Any]:
    """What it holds through attributes, items and closures, as far as modules and tensors."""
    found, seen = [value], {id(value)}
    for item in found:
        if len(found) > _MOST_OBJECTS:
            break
        if not isinstance(item, Tensor | nn.Module | type | ModuleType | Deferred):
            for held in filter(gc.is_tracked, _referents(item)):  # not numbers or strings
                if id(held) not in seen:
                    seen.add(id(held))
                    found.append(held)
    return found


def _referents(item: Any) -> list[Any]:
    """Of the globals of a function or a callable object, only those that its code names."""
    if inspect.isfunction(item):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *named]
    return [*gc.get_referents(item), *([type(item).__call__] if callable(item) else [])]


class Deferred:
    """Stands for a result that can run the model later, such as a generator or a distribution."""

    def __init__(self, view: Any, target: Any) -> None:
        vars(self).update(_view=view, _target=target)

    def _run(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        label = getattr(self._target, "__name__", name)
        return self._view._call(label, getattr(self._target, name), *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._view._read(lambda _: getattr(self._target, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)

    def __getitem__(self, key: Any) -> Any:
        return self._run("__getitem__", key)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._run("__call__", *arguments, **options)

    def __iter__(self) -> Any:
        return self._run("__iter__")

    def __next__(self) -> Any:
        return self._run("__next__")

    def __enter__(self) -> Any:
        return self._run("__enter__")

    def __exit__(self, *error: Any) -> Any:
        # As an argument the traceback would be refused, since it leads to the model.
        return self._view._call("__exit__", lambda: self._target.__exit__(*error))
