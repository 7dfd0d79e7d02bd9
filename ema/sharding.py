"""Sharded tensors: each rank averages its own shard, so an update needs no communication."""

import sys
from typing import Any

from torch import Tensor, nn

from ema import deepspeed_private, fragments, torch_private
from ema.fragments import Fragment


def is_sharded(tensor: object) -> bool:
    # Looked up, not imported: the import is slow, and nothing is sharded without it.
    dtensors = sys.modules.get("torch.distributed.tensor")
    return dtensors is not None and isinstance(tensor, dtensors.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's memory of `tensor`, which autograd does not see being written."""
    return (torch_private.local_shard(tensor) if is_sharded(tensor) else tensor).data


def whole(tensor: Any) -> Any:
    """The full tensor. For a sharded one every rank must call this."""
    if isinstance(tensor, Fragment):
        return tensor.whole()
    if not is_sharded(tensor):
        return tensor
    if tensor.device.type != (kind := tensor.device_mesh.device_type):
        tensor = tensor.to(kind)  # NCCL cannot gather from the host
    return tensor.full_tensor()


def as_shard_of(reference: Any, shard: Tensor) -> Tensor:
    """The inverse of `local`. The shard stays on its device, which may not be the mesh's."""
    if not is_sharded(reference):
        return shard
    sharded = type(reference.data).from_local(
        shard.to("meta"),
        reference.device_mesh,
        reference.placements,
        shape=reference.shape,
        stride=reference.stride(),
    )
    return torch_private.with_local_shard(sharded, shard)


def shard_for(reference: Any, value: Any) -> Tensor:
    """The part of `value`, whole or sharded, that this rank holds of `reference`."""
    if isinstance(value, Fragment):
        if len(value.values) != value.shape.numel():
            raise ValueError(fragments.ONE_RANKS)
        value = value.values.view(value.shape)
    if not is_sharded(reference):
        return whole(value).detach()
    if is_sharded(value) and _position(value) != _position(reference):
        raise ValueError(
            "the state has only the shards of another rank, or of another number of ranks; "
            "load each rank's own, or save and load it with torch.distributed.checkpoint"
        )
    if is_sharded(value) and value.placements == reference.placements:
        return local(value)
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = reference.device_mesh, reference.placements
    return local(distribute_tensor(whole(value).detach(), mesh, placements, src_data_rank=None))


def _position(tensor: Any) -> tuple[Any, ...]:
    """A tensor that was pickled remembers its rank's place in the mesh."""
    return tuple(tensor.device_mesh.shape), tuple(tensor.device_mesh.get_coordinate() or ())


def whole_on_host(state: Any, keep: bool) -> Any:
    """Every rank must call this. Those that do not `keep` the tensors only help to gather them."""

    def gathered(tensor: Tensor) -> Tensor | None:
        tensor = whole(tensor)
        return tensor.cpu() if keep else None

    return torch_private.pytree.tree_map_only(is_sharded, gathered, state)


def is_unit(module: nn.Module) -> bool:
    """Whether FSDP2 gathers weights when this module is called."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def units(model: nn.Module) -> list[Any]:
    """Outer ones come first."""
    return list(filter(is_unit, model.modules())) if "torch.distributed.fsdp" in sys.modules else []


def reshard(model: nn.Module) -> None:
    """FSDP2 keeps gathered weights after a forward pass, and would go on using them."""
    for unit in units(model):
        torch_private.finish_fsdp_prefetch(unit)
        unit.reshard()


def refuse_unsupported(name: str, tensor: Tensor) -> None:
    if deepspeed_private.is_partitioned(tensor):
        raise ValueError(
            f"{name} is sharded by DeepSpeed ZeRO-3; create the average from the engine that "
            "deepspeed.initialize returns, as in ema.OptimizerEMA(optimizer, engine)"
        )
    if torch_private.is_fsdp1(tensor):
        raise ValueError(
            f"{name} is sharded by FSDP1 (FullyShardedDataParallel), which cannot be averaged; "
            "shard with FSDP2 (torch.distributed.fsdp.fully_shard)"
        )
