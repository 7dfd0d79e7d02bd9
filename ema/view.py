"""The module that `Average.view` returns."""

import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any, NoReturn, Self

import torch
from torch import nn

from ema.engine.copy_on_write import CopyOnUse, CopyOnWrite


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
        result = self._average._twin(self._name).call(self._path, method, arguments, options)
        return self._hand_out(result) if isinstance(result, nn.Module | nn.Parameter) else result

    def _target(self) -> Any:
        return self._average._twin(self._name).submodule(self._path)

    def _hand_out(self, value: Any) -> Any:
        """A submodule as a view, so that it stays current, and a tensor safe from writes."""
        if isinstance(value, CopyOnWrite):
            return CopyOnUse(value.detach(), requires_grad=False)
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            return value.clone()
        if not isinstance(value, nn.Module) or isinstance(value, View):
            return value
        for path, module in self._average._twin(self._name).module.named_modules():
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
        return self._hand_out(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "training" or hasattr(nn.Module, name):
            object.__setattr__(self, name, value)
        else:
            raise AttributeError(f"a view is read-only; to set {name}, work on module()")

    def __getitem__(self, key: Any) -> Any:
        return self._hand_out(self._target()[key])

    def __iter__(self) -> Iterator[Any]:
        return map(self._hand_out, self._target())

    def __len__(self) -> int:
        return len(self._target())

    def __bool__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        return {"average": self._average, "name": self._name, "path": self._path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        View.__init__(self, **state)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (self._name or self._average.names[0], self._path)))

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        if options.get("destination") is not None:  # a parent is collecting its own state
            return options["destination"]
        return self._average._twin(self._name).state_dict(self._path, *arguments, **options)

    def load_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("a view is read-only; use the average's load_state_dict() or sync()")

    # A parent never calls the methods below on its children.

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        pairs = self._target().named_parameters(*arguments, **options)
        return ((name, self._hand_out(tensor)) for name, tensor in pairs)

    def named_buffers(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        pairs = self._target().named_buffers(*arguments, **options)
        return ((name, self._hand_out(tensor)) for name, tensor in pairs)

    def register_forward_hook(self, *arguments: Any, **options: Any) -> Any:
        return self._target().register_forward_hook(*arguments, **options)

    def register_forward_pre_hook(self, *arguments: Any, **options: Any) -> Any:
        return self._target().register_forward_pre_hook(*arguments, **options)

    def _stay(self, method: str, /, *arguments: Any, **options: Any) -> Self:
        """In place of `to`, `half` and the like, which are fine if they change nothing."""
        for like in islice(self.parameters(), 1):
            empty = torch.empty(0, dtype=like.dtype, device=like.device)
            options.pop("memory_format", None)
            moved = getattr(empty, method)(*arguments, **options)
            if (moved.dtype, moved.device) != (like.dtype, like.device):
                raise RuntimeError(
                    f"a view has its model's type and device; call {method}() on that"
                )
        return self


for _method in ("to", "cpu", "cuda", "half", "bfloat16", "float", "double"):
    setattr(View, _method, functools.partialmethod(View._stay, _method))
