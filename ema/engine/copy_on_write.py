"""A parameter that reads memory which it must never write to.

It overrides the methods that write or hand out the memory. `__torch_function__` would see more,
but it slows every read and turns off torch's fused transformer layers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_DATA: Any = vars(Tensor.__base__)["data"]
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_WRITES = [
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")),
    *(f"__i{name}__" for name in _OPERATORS),
    "__setitem__",
]
_ALIASES = (
    "__getitem__ __iter__ as_strided chunk detach diagonal flatten movedim narrow numpy permute "
    "ravel reshape reshape_as select split squeeze t transpose unbind unflatten unsqueeze "
    "view view_as"
)


class CopyOnWrite(nn.Parameter):
    """Takes a copy of its memory before anything could write to it."""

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

    @property
    def T(self) -> Tensor:  # type: ignore[override]
        return self.permute(tuple(reversed(range(self.dim()))))


def _owning(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def on_a_copy(self: CopyOnWrite, *arguments: Any, **options: Any) -> Any:
        self.own()
        return method(self, *arguments, **options)

    return on_a_copy


for _name in {*_WRITES, *_ALIASES.split()} - {"requires_grad_"}:
    setattr(CopyOnWrite, _name, _owning(getattr(Tensor, _name)))
