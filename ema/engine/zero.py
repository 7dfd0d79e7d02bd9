"""A model's parameters under DeepSpeed's ZeRO, where a rank averages its master weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ema import deepspeed_private, ranks, sharding
from ema.engine.entries import Entry
from ema.engine.transfer import write
from ema.fragments import ONE_RANKS, Fragment


@dataclass(frozen=True)
class ZeroEntry(Entry):
    engine: Any = field(default=None, repr=False)
    has_master: bool = False

    @property
    def _partition(self) -> Any:
        return deepspeed_private.partition(self.engine, self.tensor, self.has_master)

    @property
    def sharded(self) -> bool:
        return True

    @property
    def local(self) -> Tensor:
        return self._partition.master if self.has_master else self._partition.shard

    @property
    def model_shard(self) -> Tensor | None:
        return self._partition.shard

    @property
    def memories(self) -> list[Tensor]:
        _, master, shard = self._partition
        computed_with = self.tensor.data if shard is None else shard
        return [master, computed_with] if self.has_master else [computed_with]

    @property
    def like(self) -> Tensor:
        return self.as_shard(self.local).like

    def as_shard(self, local: Tensor) -> Fragment:
        return Fragment(local, self._partition.start, deepspeed_private.shape(self.tensor))

    def part_of(self, value: Any) -> Tensor:
        start, size = self._partition.start, len(self.local)
        if not isinstance(value, Fragment):
            return sharding.whole(value).detach().reshape(-1)[start : start + size]
        if (value.start, len(value.values)) != (start, size):
            raise ValueError(ONE_RANKS)
        return value.values

    def from_first(self, value: Tensor | None) -> Tensor:
        return self.part_of(ranks.from_first(value, self.like, deepspeed_private.device()))

    def exported(self, local: Tensor | None) -> Tensor:
        return self.as_shard(self.local if local is None else local).whole().cpu()

    def write(self, local: Tensor) -> None:
        """Under ZeRO-1 and 2, every rank must call this."""
        _, master, shard = self._partition
        if master is not None:
            write(master, local)
        if shard is None:
            write(self.tensor.data, self.as_shard(local).whole(self.tensor.dtype))
        else:
            write(shard, local)

    def is_finite(self) -> bool:
        """The ranks must agree on what they average, or they could not gather it."""
        return all(ranks.gather(super().is_finite()))

    def saved(self, local: Tensor) -> Any:
        """Whole on each node's first rank, since a program may save only that one's state."""
        whole = self.as_shard(local).whole()
        if self.engine.local_rank == 0:
            return whole.cpu()
        return self.as_shard(local.to("cpu", copy=True)).encode()

    def beside_weight(self, local: Tensor) -> Any:
        return self.as_shard(local).encode()

    def square_sum(self, local: Tensor) -> float:
        total = torch.linalg.vector_norm(local).square().to(deepspeed_private.device())
        dist.all_reduce(total)
        return float(total)


def partitioned(engine: Any, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Buffers stay whole, and so do frozen parameters under ZeRO-1 and 2."""
    if not engine.zero_optimization():
        return dict(entries)
    trained = set(map(id, deepspeed_private.with_masters(engine)))
    return {
        name: ZeroEntry(entry.tensor, engine=engine, has_master=id(entry.tensor) in trained)
        if id(entry.tensor) in trained or deepspeed_private.is_partitioned(entry.tensor)
        else entry
        for name, entry in entries.items()
    }
