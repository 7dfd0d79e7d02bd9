"""A tensor of which each rank saved a rectangular shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ema.checkpoints.lazy import Chunk, LazyTensor, shape_of


class Shard(Protocol):
    @property
    def chunk(self) -> Chunk:
        """The part of the whole tensor that it holds."""

    @property
    def tensor(self) -> LazyTensor: ...


@dataclass(frozen=True, eq=False)
class ShardedTensor(LazyTensor):
    shards: Sequence[Shard]

    def read(self, chunk: Chunk) -> Tensor:
        values = torch.empty(shape_of(chunk), dtype=self.like.dtype, device="cpu")
        for shard, in_shard, in_chunk in self._overlaps(chunk):
            values[in_chunk] = shard.read(in_shard)
        return values

    def write(self, chunk: Chunk, values: Tensor) -> None:
        for shard, in_shard, in_chunk in self._overlaps(chunk):
            shard.write(in_shard, values[in_chunk])

    def _overlaps(self, chunk: Chunk) -> Iterator[tuple[LazyTensor, Chunk, Chunk]]:
        """Each shard that meets the chunk, and where the overlap lies in each of the two."""
        for shard in self.shards:
            pairs = zip(chunk, shard.chunk, strict=True)
            common = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
            if all(start < stop for start, stop in common):
                yield shard.tensor, _within(shard.chunk, common), _within(chunk, common)


def chunk_at(offsets: Sequence[int], sizes: Sequence[int]) -> Chunk:
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


def _within(chunk: Chunk, common: list[tuple[int, int]]) -> Chunk:
    pairs = zip(chunk, common, strict=True)
    return tuple(slice(start - part.start, stop - part.start) for part, (start, stop) in pairs)
