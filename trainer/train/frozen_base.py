"""Pretrained weights that are frozen, which a run names in its files and does not store."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ema.sharding import whole
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.torch_private import copy_module_versions, pytree

_PREFIX = "base://"
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FrozenBase:
    """The parameters that a model's builder can load again, and that are frozen."""

    def __init__(self) -> None:
        self._marked: dict[Tensor, tuple[torch.dtype, int]] = {}
        self._known: dict[str, tuple[torch.dtype, int, int]] = {}

    def mark(self, parameters: Iterable[Tensor]) -> None:
        """The builder calls this right after loading, since only those values can be had again."""
        self._marked |= {p: (p.dtype, _of_values(p)) for p in parameters if not p.is_meta}

    def find_in(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters(remove_duplicate=False):
            marked = None if parameter.requires_grad else self._marked.get(parameter)
            if marked and _still_is(parameter, *marked):
                # Computed again, since the builder may have cast it.
                self._known[name] = parameter.dtype, _of_values(parameter), _checksum(parameter)
        self._marked = {}

    def follow_main(self) -> None:
        """Take rank 0's findings, since under FSDP the other ranks have no values yet."""
        self._known = ranks.on_main(lambda: self._known)

    @property
    def names(self) -> Collection[str]:
        return self._known.keys()

    def reference(self, name: str, tensor: Tensor) -> str | None:
        """The string to store in place of a tensor or its average, if that equals the base."""
        if name not in self._known:
            return None
        dtype, values, checksum = self._known[name]
        if not _still_is(whole(tensor), dtype, values):
            return None
        return f"{_PREFIX}{str(tensor.dtype).removeprefix('torch.')}/{checksum}/{name}"

    def left_out(self, state: Any) -> Any:
        """The state with a reference for each tensor that has one."""

        def refer(path: tuple[Any, ...], leaf: Any) -> Any:
            name = getattr(path[-1], "key", "")
            return (self.reference(name, leaf) if isinstance(leaf, Tensor) else None) or leaf

        return _mapped(refer, state) if self._known else state


def filled_in(state: Any, fresh_model: Callable[[], nn.Module]) -> Any:
    """The state with tensors for its references. The model is only asked for if there are any."""
    if not any(map(is_reference, pytree.tree_leaves(state))):
        return state
    parameters = dict(fresh_model().named_parameters(remove_duplicate=False))

    def fill(_: tuple[Any, ...], leaf: Any) -> Any:
        return resolved(leaf, parameters) if is_reference(leaf) else leaf

    return _mapped(fill, state)


def resolved(reference: str, parameters: Mapping[str, Tensor]) -> Tensor:
    dtype, checksum, name = reference.removeprefix(_PREFIX).split("/", 2)
    if name not in parameters or _checksum(whole(parameters[name])) != int(checksum):
        raise UserError(
            f"the frozen base has changed since this run was saved, at {name}; put it back, "
            "or set model.name to a folder that has it as it was"
        )
    return parameters[name].detach().to(getattr(torch, dtype))


def _mapped(function: Callable[..., Any], state: Mapping[str, Any]) -> Any:
    mapped = pytree.tree_map_with_path(function, state)
    if isinstance(state.get("model"), Mapping):
        copy_module_versions(state["model"], mapped["model"])
    return mapped


def is_reference(leaf: Any) -> bool:
    return isinstance(leaf, str) and leaf.startswith(_PREFIX)


def _still_is(tensor: Tensor, dtype: torch.dtype, checksum: int) -> bool:
    """Whether it has exactly the values of the tensor of that type and checksum."""
    cast = tensor.detach().to(dtype)
    return _of_values(cast) == checksum and cast.to(tensor.dtype).equal(tensor)


def _of_values(tensor: Tensor) -> int:
    """A checksum that takes -0.0 for 0.0, which is what averaging makes of it."""
    bits = tensor.detach().view(kind := _BITS[tensor.element_size()])
    return _checksum(bits.masked_fill(bits == torch.iinfo(kind).min, 0))


def _checksum(tensor: Tensor) -> int:
    """The CRC-32 of each row's and each column's sum of bit patterns: little leaves the device."""
    bits = torch.atleast_1d(tensor.detach()).view(_BITS[tensor.element_size()])
    rows = bits.unsqueeze(-1).flatten(1)
    sums = torch.cat([rows.sum(axis, dtype=torch.int64) for axis in (1, 0)])
    return zlib.crc32(sums.cpu().numpy().tobytes())
