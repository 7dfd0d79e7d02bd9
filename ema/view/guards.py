"""Keeping writes away from the memory that a view borrows from the average and the model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.engine.entries import has_memory
from ema.engine.transfer import write
from ema.sharding import is_sharded

_DATA: Any = vars(Tensor.__base__)["data"]
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_WRITES = {
    *(name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")),
    *(f"__i{name}__" for name in _OPERATORS),
    "__setitem__",
} - {"requires_grad_"}
_METADATA = {
    *("shape", "dtype", "device", "layout", "ndim", "nbytes", "requires_grad", "grad", "is_leaf"),
    *("size", "dim", "numel", "stride", "element_size", "is_floating_point", "is_contiguous"),
    *("data_ptr", "untyped_storage", "__len__"),
}


class CopyOnWrite(nn.Parameter):
    """Takes a copy of its memory before one of its methods writes, or `.data` hands it out.

    It has no `__torch_function__`, which slows every read and turns off fused transformer layers.
    """

    shared = True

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
    """Clones itself for every operation except metadata queries."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = func.__self__ if getattr(func, "__name__", "") == "__get__" else func
        with torch_private.without_torch_function():
            if getattr(named, "__name__", "") not in _METADATA:
                copied = torch_private.pytree.tree_map_only(cls, Tensor.clone, (args, kwargs))
                args, kwargs = copied
            return func(*args, **kwargs or {})


class Watcher(torch_private.DispatchMode):
    """Undoes writes to the `borrowed` tensors, and notes reads of the `forbidden` storages.

    It sees what `CopyOnWrite` cannot, such as a write to a slice, but is too slow for every call.
    """

    supports_higher_order_operators = True

    def __init__(self, borrowed: Mapping[str, Tensor], forbidden: Mapping[int, str]) -> None:
        super().__init__()
        self.written: dict[str, Tensor] = {}  # what each held before
        self.read: set[str] = set()
        self._borrowed, self._forbidden = borrowed, forbidden

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled parts could not run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.read |= {self._forbidden[s] for s in storages((args, kwargs)) & self._forbidden.keys()}
        for target in _tensors(torch_private.written_arguments(func, args, kwargs)):
            for name, tensor in self._borrowed.items():
                offset = target.data_ptr() - tensor.data_ptr()
                if 0 <= offset < tensor.nbytes and name not in self.written:
                    self.written[name] = tensor.clone()
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for name, before in self.written.items():
            write(self._borrowed[name], before)


def storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storages(tree: Any) -> set[int]:
    return set(map(storage, _tensors(tree))) - {0}


def _tensors(tree: Any) -> list[Tensor]:
    leaves = torch_private.pytree.tree_leaves(tree)
    return [
        leaf
        for leaf in leaves
        if isinstance(leaf, Tensor) and has_memory(leaf) and not is_sharded(leaf)
    ]
