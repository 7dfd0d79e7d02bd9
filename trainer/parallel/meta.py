"""Building a model on the meta device, so that under FSDP only rank 0 holds all of it.

A builder declares that it can be built so. The declaration is checked, because torch often
computes with a meta tensor without an error.
"""

import gc
import warnings
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.errors import UserError, describe
from trainer.parallel import ranks
from trainer.torch_private import pytree


def is_declared(builder: Any) -> bool:
    """A subclass does not inherit the declaration, since its constructor may do more."""
    return bool(getattr(builder, "__dict__", {}).get("builds_on_meta"))


def build_with_values_on_main(build: Callable[[], nn.Module]) -> nn.Module:
    """The real model on rank 0, and on the other ranks one that `sharding.shard` will fill."""
    model: Any = ranks.on_each(lambda: build() if ranks.IS_MAIN else None)
    layout = ranks.on_main(lambda: layout_of(model))
    return ranks.on_each(lambda: model if ranks.IS_MAIN else build_empty(build, layout))


def build_empty(build: Callable[[], nn.Module], layout: list[Any]) -> nn.Module:
    """A model without values, which needs only the parameters and buffers of `layout`."""
    random_state = torch.get_rng_state()
    try:
        # Rank 0 has shown the builder's warnings.
        with warnings.catch_warnings(action="ignore"), torch.device("meta"), _Storages() as made:
            model = build()
    except Exception as error:  # rank 0 had none, so the meta device is the cause
        raise _refusal(f"it fails there ({describe(error).splitlines()[0]:.120})") from error
    if layout_of(model) != layout:
        raise _refusal("it has other parameters or buffers there")
    if not torch.get_rng_state().equal(random_state):  # rank 0 drew its weights in between
        raise _refusal("it draws random numbers on the CPU")
    try:
        # A rehearsal of sharding, which replaces each one's storage. None may be left over.
        for tensor in (*model.parameters(), *model.buffers()):
            replace_values(tensor, torch.empty_like(tensor.detach()))
    except RuntimeError as error:
        raise _refusal("it keeps references to its weights, as recurrent layers do") from error
    gc.collect()
    if made.alive:
        raise _refusal("it keeps a tensor that is neither a parameter nor a buffer")
    return model


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """The tensor stays the same object, so tied weights stay tied."""
    if not tensor.is_meta:
        tensor.data = values
    elif isinstance(tensor, nn.Parameter):
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad))
    else:
        torch.utils.swap_tensors(tensor, values)


class _Storages(TorchFunctionMode):
    """Records the meta storages that are created inside it, without keeping them alive."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for leaf in pytree.tree_leaves(result):
            if isinstance(leaf, Tensor) and leaf.is_meta:
                self.alive.add(leaf.untyped_storage())
        return result


def layout_of(model: nn.Module) -> list[Any]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [(name, type(t).__name__, t.shape, t.dtype, t.requires_grad) for name, t in tensors]


def _refusal(cause: str) -> UserError:
    return UserError(
        f"the model cannot be built on the meta device: {cause}; "
        "set train.build_on_meta=false to build all of it on each rank"
    )
