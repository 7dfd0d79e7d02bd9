"""Watching each operation of one call, for what no look at a model could tell."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ema import torch_private
from ema.engine.entries import has_memory
from ema.engine.swap import write


class Probe(torch_private.DispatchMode):
    """Undoes writes to the `borrowed` tensors, and notes reads of the `forbidden` ones."""

    supports_higher_order_operators = True

    def __init__(self, borrowed: Mapping[str, Tensor], forbidden: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.written: dict[str, Tensor] = {}  # what each held before
        self.read: set[str] = set()
        self._borrowed = borrowed
        self._forbidden = {storage(tensor): name for name, tensor in forbidden.items()}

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
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and has_memory(leaf)]
