"""What kind of thing each live tensor is."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ema import sharding
from ema.averageable import is_continuous


@dataclass(frozen=True)
class Entry:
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


def has_memory(tensor: Tensor) -> bool:
    """False for a tensor with no values yet, a sparse one, or a subclass that wraps others."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_lazy(tensor) or (wraps and not sharding.is_sharded(tensor)):
        return False
    return not tensor.is_meta and tensor.layout == torch.strided


def identity(tensor: Tensor) -> Hashable:
    """Equal for two names of one weight, even if they are two tensor objects."""
    if sharding.is_sharded(tensor) or not has_memory(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
