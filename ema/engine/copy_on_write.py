"""Parameters that read memory which they must never write to."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ema import torch_private

_DATA: Any = vars(Tensor.__base__)["data"]
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_WRITES = {
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")),
    *(f"__i{name}__" for name in _OPERATORS),
    "__setitem__",
} - {"requires_grad_"}
_FACTS = {
    *("shape", "dtype", "device", "layout", "ndim", "nbytes", "requires_grad", "grad", "is_leaf"),
    *("size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_contiguous"),
    *("data_ptr", "untyped_storage", "__len__"),
}


class CopyOnWrite(nn.Parameter):
    """Takes a copy of its memory before one of its methods writes, or `.data` hands it out.

    It has no `__torch_function__`, which slows every read and turns off fused transformer layers.
    """

    shared = False

    def share(self, memory: Tensor) -> None:
        _DATA.__set__(self, memory)
        self.shared = True

    def own(self) -> None:
        if self.shared:
            with torch.inference_mode(False):
                self.data = self.clone()

    @property
    def data(self) -> Tensor:
        self.own()
        return _DATA.__get__(self)

    @data.setter
    def data(self, memory: Tensor) -> None:
        _DATA.__set__(self, memory)
        self.shared = False


def _owning(method: Callable[..., Any]) -> Callable[..., Any]:
    def on_a_copy(self: CopyOnWrite, *arguments: Any, **options: Any) -> Any:
        self.own()
        return method(self, *arguments, **options)

    return on_a_copy


for _name in _WRITES:
    setattr(CopyOnWrite, _name, _owning(getattr(Tensor, _name)))


class CopyOnUse(nn.Parameter):
    """For the user's hands: anything but a question of shape, type or place gets a copy."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        with torch_private.without_torch_function():
            if getattr(named, "__name__", "") not in _FACTS:
                copied = torch_private.pytree.tree_map_only(cls, Tensor.clone, (args, kwargs))
                args, kwargs = copied
            return func(*args, **kwargs or {})
