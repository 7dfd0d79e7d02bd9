"""What kind of thing each live tensor is, and which part of it this rank holds."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ema import deepspeed_private, ranks, sharding
from ema.averageable import is_continuous
from ema.engine.shadows import is_finite
from ema.engine.transfer import write


@dataclass(frozen=True)
class Entry:
    """A plain tensor or a DTensor. A `local` argument is shaped like the property."""

    tensor: Tensor
    buffer: bool = False
    derived: bool = False  # an average of it means nothing, as of a unit vector
    rewritten: bool = False  # a parameter that the forward pass writes to

    @property
    def averageable(self) -> bool:
        continuous = is_continuous(self.tensor)
        return continuous and has_memory(self.tensor) and not self.derived

    @property
    def trainable(self) -> bool:
        return self.tensor.requires_grad and not self.buffer

    @property
    def frozen(self) -> bool:
        return isinstance(self.tensor, nn.Parameter) and not self.tensor.requires_grad

    @property
    def sharded(self) -> bool:
        return sharding.is_sharded(self.tensor)

    @property
    def local(self) -> Tensor:
        """The memory that this rank averages."""
        return sharding.local(self.tensor)

    @property
    def memories(self) -> list[Tensor]:
        """`local`, and then any other memory of this rank that follows it."""
        return [self.local]

    @property
    def model_shard(self) -> Tensor | None:
        """The memory from which each call of the model gathers this tensor, if it does."""
        return self.local if self.sharded else None

    @property
    def like(self) -> Tensor:
        """Has the whole tensor's shape and type."""
        return self.tensor

    def as_shard(self, local: Tensor) -> Any:
        """With its place in the whole tensor, so that `sharding.whole` can gather it."""
        return sharding.as_shard_of(self.tensor, local)

    def part_of(self, value: Any) -> Tensor:
        """This rank's part of a value that is whole or sharded."""
        return sharding.shard_for(self.tensor, value)

    def from_first(self, value: Tensor | None) -> Tensor:
        """This rank's part of a whole tensor that only the first rank has."""
        tensor: Any = self.tensor
        device = tensor.device_mesh.device_type if self.sharded else tensor.device
        return self.part_of(ranks.from_first(value, tensor, device))

    def exported(self, local: Tensor | None) -> Tensor:
        """For `weights()`: a copy of `local`, or else the live values, shared if frozen."""
        if local is not None:
            return self.as_shard(local.clone())
        return self.tensor.detach() if self.frozen else self.tensor.detach().clone()

    def write(self, local: Tensor) -> None:
        write(self.local, local)

    def is_finite(self) -> bool:
        return is_finite(self.local)

    def saved(self, local: Tensor) -> Any:
        """For `state_dict()`: a copy on the host."""
        return self.as_shard(local.to("cpu", copy=True))

    def beside_weight(self, local: Tensor) -> Any:
        """For a sharded optimizer's state: like its slots, this rank's part and no copy."""
        return self.as_shard(local.to(self.tensor.device))

    def square_sum(self, local: Tensor) -> float:
        """Over all ranks."""
        shard = self.as_shard(local.to(self.tensor.device) if self.sharded else local)
        return float(sharding.whole(torch.linalg.vector_norm(shard))) ** 2


def has_memory(tensor: Tensor) -> bool:
    """False for a tensor with no values yet, a sparse one, or a subclass that wraps others."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_lazy(tensor) or (wraps and not sharding.is_sharded(tensor)):
        return False
    return not tensor.is_meta and tensor.layout == torch.strided


def identity(tensor: Tensor) -> Hashable:
    """Equal for two names of one weight, even if they are two tensor objects."""
    sharded = sharding.is_sharded(tensor) or deepspeed_private.is_partitioned(tensor)
    if sharded or not has_memory(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
