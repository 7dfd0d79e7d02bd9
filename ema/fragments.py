"""A rank's stretch of a flattened tensor, as DeepSpeed's ZeRO shards it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ema import deepspeed_private

ONE_RANKS = (
    "the state has only one rank's shards from DeepSpeed; load it on that rank, with the same "
    "ZeRO stage and number of ranks, or load what state_dict() gave on rank 0, which is whole"
)


@dataclass(frozen=True)
class Fragment:
    """The fragments of all ranks cover the tensor once. Some may be empty."""

    values: Tensor
    start: int
    shape: torch.Size

    @property
    def like(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.values.dtype, device="meta")

    def whole(self, dtype: torch.dtype | None = None) -> Tensor:
        """Every rank must call this."""
        device = deepspeed_private.device()
        flat = torch.zeros(self.shape.numel(), dtype=dtype or self.values.dtype, device=device)
        flat[self.start : self.start + len(self.values)] = self.values
        dist.all_reduce(flat.view(torch.uint8))  # as bytes, the sum is exact for every type
        return flat.view(self.shape)

    def encode(self) -> dict[str, Any]:
        """As plain data, which loads with `weights_only=True`."""
        return {"fragment": self.values, "start": self.start, "shape": list(self.shape)}


def is_encoded(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"fragment", "start", "shape"}


def decoded(value: Any) -> Any:
    """Any other value is returned as it is."""
    if not is_encoded(value):
        return value
    return Fragment(value["fragment"], value["start"], torch.Size(value["shape"]))
