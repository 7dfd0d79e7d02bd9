"""Sharding a model with FSDP2, and sending rank 0's weights to the other ranks."""

import ctypes
import os
import platform
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer import console
from trainer.parallel import ranks
from trainer.parallel.lockstep import Lockstep, Slot
from trainer.parallel.meta import replace_values
from trainer.torch_private import base_of, has_float32_state, pytree

_M_MMAP_THRESHOLD = -3  # from malloc.h


def shard(
    model: nn.Module, blocks: list[nn.Module], mesh: DeviceMesh, half: torch.dtype | None
) -> Lockstep:
    """One unit for each block and one for the rest, all with the weights and buffers of rank 0.

    They are sent a unit at a time, so the other ranks' models may be on the meta device.
    """
    # Autocast casts the inputs where that is safe. FSDP would also round a diffusion's times.
    mixed = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
    uses = _uses(model).items()  # a block with a weight that is tied to one outside it is no unit
    inner = [unit for unit in blocks if (own := _uses(unit)) and own.items() <= uses]
    if half and mesh.device_type == "cpu":  # whose autocast leaves these layers alone
        for layer in model.modules():
            if isinstance(layer, nn.LayerNorm | nn.GroupNorm) and layer.weight is not None:
                layer.register_forward_pre_hook(_cast_to_weight)
    if mesh.device_type == "cpu":
        _release_freed_memory()
    _receive(model.buffers(), mesh)
    units: dict[nn.Module, list[Slot]] = {}
    taken: set[nn.Module] = set()
    for unit in dict.fromkeys([*inner, model]):
        modules = [module for module in unit.modules() if module not in taken]
        taken.update(modules)
        units[unit] = [
            (module, name)
            for module in modules
            for name, parameter in module.named_parameters(recurse=False)
            if not isinstance(parameter, DTensor)
        ]
        _receive((p for p in unit.parameters() if not isinstance(p, DTensor)), mesh)
        policy = MixedPrecisionPolicy() if any(map(has_float32_state, modules)) else mixed
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    lockstep = Lockstep(model, units)
    for unit in inner:  # ahead of the hooks that watch its outputs
        unit.register_forward_hook(_without_views, prepend=True)
    console.say(f"Sharding {_listed(inner)}")
    return lockstep


def _listed(blocks: list[nn.Module]) -> str:
    kinds = Counter(type(block).__name__.removeprefix("FSDP") for block in blocks)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return f"{listed}, and the rest as one unit" if blocks else "the whole model as one unit"


def _release_freed_memory() -> None:
    """glibc's heap would grow to several models from the blocks that FSDP gathers and frees."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _receive(tensors: Iterable[Tensor], mesh: DeviceMesh) -> None:
    """Give these tensors rank 0's values, on the device."""
    for tensor in tensors:
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device=mesh.device_type)
        if ranks.IS_MAIN:
            value.copy_(tensor.detach())  # contiguous, since FSDP2 refuses channels_last
        dist.broadcast(value.view(-1).view(torch.uint8), src=0)
        replace_values(tensor, value)


def _cast_to_weight(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.to(layer.weight.dtype) for value in inputs[:1]) + inputs[1:]


def _without_views(_: nn.Module, __: Any, outputs: Any) -> Any:
    """FSDP2 loses its hook on a view that the next layer changes in place, as a ReLU may."""

    def at_risk(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.requires_grad and base_of(leaf) is not None

    if any(map(at_risk, pytree.tree_leaves(outputs))):
        return pytree.tree_map_only(at_risk, Tensor.clone, outputs)
    return outputs


def from_main(state: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """Rank 0's whole tensors on every rank, each sharded like its namesake in `like`."""
    if ranks.WORLD_SIZE == 1:
        return state
    shared = {}
    for name, own in like.items():
        if isinstance(own, Tensor):
            value = torch.empty(own.shape, dtype=own.dtype)
            if ranks.IS_MAIN:
                value.copy_(state[name])
            if isinstance(own, DTensor):
                value = distribute_tensor(value, own.device_mesh, own.placements)
            else:
                dist.broadcast(value, src=0)
            shared[name] = value
    return shared
