"""Sharding a model with FSDP2, and reading its sharded tensors."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer import ranks


def shard(model: nn.Module, device: torch.device) -> None:
    """One unit for each block of a ModuleList, such as a transformer's layers, and the root."""
    mesh = init_device_mesh(device.type, (ranks.WORLD_SIZE,))
    for parameter in model.parameters():  # FSDP2 refuses channels_last
        parameter.data = parameter.data.contiguous()
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    blocks = [block for m in model.modules() if isinstance(m, nn.ModuleList) for block in m]
    for block in reversed(blocks):
        parameters = list(block.parameters())
        unshared = parameters and all(uses[id(p)] == 1 for p in parameters)
        if unshared and not isinstance(block, nn.ModuleList | nn.ModuleDict):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def reshard(model: nn.Module) -> None:
    """Drop the gathered weights that a forward pass with no backward pass leaves behind."""
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()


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
                torch.distributed.broadcast(value, src=0)
            shared[name] = value
    return shared


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(value: Any) -> Any:
    """For a sharded tensor every rank must call this."""
    return value.full_tensor() if isinstance(value, DTensor) else value
