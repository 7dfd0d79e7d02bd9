"""The module that `Average.view` returns.

There is no second model. A `call` runs the live model's own code, while an `overlay` has put the
average's `memory` into it. `guards` keep writes away from that memory. A sharded model gets
the average through its `shards` instead.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter, itemgetter
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.engine.interrupts import Protected
from ema.engine.naming import unwrap
from ema.view.call import Call
from ema.view.guards import storages
from ema.view.overlay import suspended
from ema.view.state import Request


class View(nn.Module):
    """Stands for the averaged model, or for the part of it at `path`.

    It has no tensors or children of its own. So a view can be a child of the model that it
    averages without being trained, saved or averaged.
    """

    def __init__(
        self, average: Any, name: str | None, path: str = "", modes: dict[str, bool] | None = None
    ) -> None:
        super().__init__()
        self._average, self._name, self._path = average, name, path
        self._modes = {} if modes is None else modes  # shared with the views of its parts

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._call("__call__", None, *arguments, **options)

    @torch_private.frame_not_compiled
    def _call(self, method: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
        """Run `function`, or else the part's `method`, with the average in the model."""
        call = Call(self, Request(self._path, method, self._modes, (arguments, options)))
        with Protected(lambda: call, around_handlers=suspended):
            function = getattr(call.part, method) if function is None else function
            call.result = _compilable(function, *call.inputs)
        return call.result

    @torch_private.never_compiled
    def _read(self, read: Callable[[Any], Any], needs_weights: bool = True) -> Any:
        call = Call(self, Request(self._path, None, self._modes, ((), {}), needs_weights))
        with Protected(lambda: call, around_handlers=suspended):
            call.result = read(call.part)
        return call.result

    def _live_part(self) -> Any:
        model = self._average._viewed_model()
        return attrgetter(self._path)(model) if self._path else model

    def _view_of(self, path: str) -> "View":
        return View(self._average, self._name, path, self._modes)

    @torch_private.never_compiled
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # torch and its wrappers look for their own marks
            raise AttributeError(f"a view does not pass on {name}, which is private")
        part, path = self._live_part(), f"{self._path}.{name}".lstrip(".")
        if inspect.isfunction(getattr(type(part), name, None)):
            return functools.partial(self._call, name, None)
        if isinstance(part, nn.Module) and name in dict(part.named_children()):
            return self._view_of(path)
        return self._read(attrgetter(name), needs_weights=name not in vars(part))

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "training" or hasattr(nn.Module, name):
            object.__setattr__(self, name, value)
        else:
            raise AttributeError(f"a view is read-only; to set {name}, work on module()")

    def __getitem__(self, key: Any) -> Any:
        return self._read(itemgetter(key))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read(list))

    def __len__(self) -> int:
        return len(self._live_part())

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[f"_{key}"] for key in ("average", "name", "path", "modes")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        View.__init__(self, **state)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (self._name or self._average.names[0], self._path)))

    @property
    def training(self) -> bool:
        modes = [mode for path, mode in self._modes.items() if _within(self._path, path)]
        return bool(modes) and modes[-1]

    @training.setter
    def training(self, _: bool) -> None:
        pass  # frameworks restore each module's mode this way

    def train(self, mode: bool = True) -> Self:
        """Takes effect unless a parent passes on its own mode, which only the stack tells."""
        caller = cast(Any, inspect.currentframe()).f_back
        parent = caller.f_locals.get("self") if caller.f_code.co_name == "train" else None
        if not isinstance(parent, nn.Module) or unwrap(parent) is self:
            for path in [path for path in self._modes if _within(path, self._path)]:
                del self._modes[path]
            if mode != self.training:
                self._modes[self._path] = mode
        return self

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """Copies, except of the frozen weights that the view shares with the model."""
        if options.get("destination") is not None:  # a parent is collecting its own state
            return options["destination"]
        frozen = storages([p for p in self._live_part().parameters() if not p.requires_grad])
        state: dict[str, Any] = {}

        def collect(part: nn.Module) -> None:
            nonlocal state
            state = part.state_dict(*arguments, **options)
            for name, value in state.items():
                if isinstance(value, Tensor) and storages(value) - frozen:
                    state[name] = value.detach().clone()

        self._read(collect)
        return state

    def load_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("a view is read-only; use the average's load_state_dict() or sync()")

    # A parent never calls the methods below on its children.

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        return iter(self._read(lambda part: list(part.named_parameters(*arguments, **options))))

    def named_buffers(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        return iter(self._read(lambda part: list(part.named_buffers(*arguments, **options))))

    def register_forward_hook(self, *arguments: Any, **options: Any) -> Any:
        return self._hook_holder().register_forward_hook(*arguments, **options)

    def register_forward_pre_hook(self, *arguments: Any, **options: Any) -> Any:
        return self._hook_holder().register_forward_pre_hook(*arguments, **options)

    def _hook_holder(self) -> nn.Module:
        hooks = self._average._view_state(self._name).hooks
        return hooks.setdefault(self._live_part(), nn.Module())

    def _refuse_move(self, method: str, /, *arguments: Any, **options: Any) -> Self:
        """In place of `to`, `half` and the like, which are fine if they change nothing."""
        for like in islice(self._live_part().parameters(), 1):
            empty = torch.empty(0, dtype=like.dtype, device=like.device)
            options.pop("memory_format", None)
            moved = getattr(empty, method)(*arguments, **options)
            if (moved.dtype, moved.device) != (like.dtype, like.device):
                raise RuntimeError(
                    f"a view has its model's type and device; call {method}() on that"
                )
        return self


for _method in ("to", "cpu", "cuda", "half", "bfloat16", "float", "double"):
    setattr(View, _method, functools.partialmethod(View._refuse_move, _method))


def _compilable(function: Any, arguments: Any, options: Any) -> Any:
    """Where `torch.compile(view)` starts to trace."""
    return function(*arguments, **options)


def _within(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")
