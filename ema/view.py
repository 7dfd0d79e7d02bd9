"""The module that `Average.view` returns."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn


class View(nn.Module):
    """Stands for the averaged model, or for the submodule of it at `path`.

    The tensors are in a twin that the average keeps, and not in this module's tables. So a view
    can be a child of the model that it averages without being trained, saved or averaged.
    """

    def __init__(self, average: Any, name: str | None, path: str = "") -> None:
        super().__init__()
        self._average, self._name, self._path = average, name, path

    @property
    def training(self) -> bool:
        return False

    @training.setter
    def training(self, _: bool) -> None:
        pass

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._call("__call__", *arguments, **options)

    def _call(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        twin = self._average._twin(self._name)
        with torch.no_grad():
            result = getattr(twin.module.get_submodule(self._path), method)(*arguments, **options)
        twin.refuse_overwritten()
        return result

    def _target(self) -> Any:
        return self._average._twin(self._name).module.get_submodule(self._path)

    def _as_view(self, value: Any) -> Any:
        """A submodule is handed out as a view too, so that it stays current."""
        if not isinstance(value, nn.Module) or isinstance(value, View):
            return value
        for path, module in self._target().named_modules(prefix=self._path):
            if module is value:
                return View(self._average, self._name, path)
        raise TypeError("this part of a view is no submodule; call its layers one by one")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # torch and its wrappers look for their own marks
            raise AttributeError(f"a view does not pass on {name}, which is private")
        value = getattr(target := self._target(), name)
        if callable(value) and not isinstance(value, nn.Module | type):
            bound = getattr(value, "__self__", None) is not None or name in vars(target)
            return functools.partial(self._call, name) if bound else value
        return self._as_view(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "training" or hasattr(nn.Module, name):
            object.__setattr__(self, name, value)
        else:
            raise AttributeError(f"a view is read-only; to set {name}, work on module()")

    def __getitem__(self, key: Any) -> Any:
        return self._as_view(self._target()[key])

    def __iter__(self) -> Iterator[Any]:
        return map(self._as_view, self._target())

    def __getstate__(self) -> dict[str, Any]:
        return {"average": self._average, "name": self._name, "path": self._path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        View.__init__(self, **state)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (self._name or self._average.names[0], self._path)))

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        if options.get("destination") is not None:  # a parent is collecting its own state
            return options["destination"]
        return self._target().state_dict(*arguments, **options)

    def load_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("a view is read-only; use the average's load_state_dict() or sync()")


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda view, *arguments, **options: getattr(view._target(), name)(*arguments, **options)


# A parent never calls these on its children.
for _name in (
    "named_parameters",
    "named_buffers",
    "register_forward_hook",
    "register_forward_pre_hook",
):
    setattr(View, _name, _passed_on(_name))
