"""Tensors that ZeRO has flattened and cut into one partition for each rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ema.checkpoints.lazy import Chunk, LazyTensor, shape_of, span_of


@dataclass(frozen=True, eq=False)
class PartitionedTensor(LazyTensor):
    """Take `length` elements from `start` on of each partition, and join them in a row.

    This tensor's elements follow the first `skip` of that row.
    """

    partitions: Sequence[LazyTensor]
    start: int
    length: int
    skip: int

    def read(self, chunk: Chunk) -> Tensor:
        return self._read_span(chunk).as_strided(shape_of(chunk), self.like.stride())

    def write(self, chunk: Chunk, values: Tensor) -> None:
        if span_of(chunk, self.like)[1] == values.numel():
            flat = values.reshape(-1)
        else:  # the gaps hold other chunks' elements, which must stay
            flat = self._read_span(chunk)
            flat.as_strided(shape_of(chunk), self.like.stride()).copy_(values)
        for partition, part in self._parts(chunk):
            size = part.stop - part.start
            partition.write((part,), flat[:size])
            flat = flat[size:]

    def _read_span(self, chunk: Chunk) -> Tensor:
        return torch.cat([partition.read((part,)) for partition, part in self._parts(chunk)])

    def _parts(self, chunk: Chunk) -> Iterator[tuple[LazyTensor, slice]]:
        first, count = span_of(chunk, self.like)
        position, end = self.skip + first, self.skip + first + count
        while position < end:
            rank, within = divmod(position, self.length)
            size = min(self.length - within, end - position)
            yield self.partitions[rank], slice(self.start + within, self.start + within + size)
            position += size


def cut_together(
    shapes: dict[str, Sequence[int]], partitions: Sequence[LazyTensor], gaps: Sequence[int]
) -> dict[str, LazyTensor]:
    """ZeRO-1 and 2 join a group's parameters, with a gap after each, and then cut the whole.

    The whole is padded to a multiple of twice the ranks. Some optimizers save that padding.
    """
    sizes = [partition.like.numel() for partition in partitions]
    tensors, skip = {}, 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        tensors[name] = _tensor(shape, partitions, 0, sizes[0], skip)
        skip += tensors[name].like.numel() + gap
    due = [min(sizes[0], skip - rank * sizes[0]) for rank in range(len(sizes))]
    is_full = all(needed <= size <= sizes[0] for needed, size in zip(due, sizes, strict=True))
    if not is_full or not 0 <= sum(sizes) - skip < 2 * len(sizes):
        raise ValueError("the partitions do not add up")
    return tensors


def cut_apart(
    shapes: dict[str, Sequence[int]], partitions: Sequence[LazyTensor]
) -> dict[str, LazyTensor]:
    """ZeRO-3 pads and cuts each parameter, and a rank joins its pieces of a group's."""
    tensors, start = {}, 0
    for name, shape in shapes.items():
        length = -(-torch.Size(shape).numel() // len(partitions))
        tensors[name] = _tensor(shape, partitions, start, length, 0)
        start += length
    if any(partition.like.numel() != start for partition in partitions):
        raise ValueError("the partitions do not add up")
    return tensors


def _tensor(
    shape: Sequence[int], partitions: Sequence[LazyTensor], start: int, length: int, skip: int
) -> LazyTensor:
    like = torch.empty(shape, dtype=partitions[0].like.dtype, device="meta")
    return PartitionedTensor(partitions[0].path.parent, like, partitions, start, length, skip)
