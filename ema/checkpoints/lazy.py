"""Tensors that stay in their files, and are read and written a chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from ema.checkpoints.errors import cut_short

Chunk: TypeAlias = tuple[slice, ...]
"""A part of a tensor, with one slice for each axis."""
CHUNK_SIZE = 1 << 18  # elements: fewer cost more calls, and more leave the cache and raise the peak
_SAMPLED_VALUES = 1024


@dataclass(frozen=True, eq=False)
class LazyTensor(ABC):
    path: Path
    like: Tensor
    """A tensor of the same shape, type and strides, which need hold no data."""

    @abstractmethod
    def read(self, chunk: Chunk) -> Tensor: ...

    @abstractmethod
    def write(self, chunk: Chunk, values: Tensor) -> None: ...

    def load(self) -> Tensor:
        """The whole tensor."""
        if not self.like.numel():
            return torch.empty_like(self.like, device="cpu")
        return self.read(tuple(slice(0, size) for size in self.like.shape))


OutputTensors: TypeAlias = dict[str, LazyTensor]
"""The tensors of a new checkpoint, which are still to be written."""


@dataclass(frozen=True, eq=False)
class FileTensor(LazyTensor):
    """Its bytes lie in a file, from `offset` on.

    They are read with plain file calls. The readers of safetensors and torch map the file, and
    every page that they have touched then counts as the process's memory.
    """

    offset: int

    def read(self, chunk: Chunk) -> Tensor:
        return self._view(self._read_bytes(chunk), chunk)

    def write(self, chunk: Chunk, values: Tensor) -> None:
        start, length = self._span(chunk)
        # The gaps in a strided view hold other tensors' elements, which must stay.
        has_gaps = length != values.nbytes
        data = self._read_bytes(chunk) if has_gaps else _empty_bytes(length)
        # An expanded axis has one element in memory, and torch refuses to write to it twice.
        distinct = tuple(slice(None if stride else 1) for stride in self.like.stride())
        target = self._view(data, chunk)
        if values.dtype == target.dtype == torch.float4_e2m1fn_x2:  # torch 2.9 cannot copy these
            target, values = target.view(torch.uint8), values.view(torch.uint8)
        target[distinct].copy_(values[distinct])
        with self.path.open("rb+") as file:
            file.seek(start)
            file.write(data.numpy().data)

    def _read_bytes(self, chunk: Chunk) -> Tensor:
        start, length = self._span(chunk)
        data = _empty_bytes(length)
        with self.path.open("rb") as file:
            file.seek(start)
            if file.readinto(data.numpy().data) < length:
                raise ValueError(cut_short(self.path))
        return data

    def _span(self, chunk: Chunk) -> tuple[int, int]:
        """Where the chunk starts in the file, and how many bytes it spans."""
        (first, count), size = span_of(chunk, self.like), self.like.element_size()
        return self.offset + first * size, count * size

    def _view(self, data: Tensor, chunk: Chunk) -> Tensor:
        return data.view(self.like.dtype).as_strided(shape_of(chunk), self.like.stride())


class MemoryTensor(LazyTensor):
    """Its `like` is the tensor itself."""

    def read(self, chunk: Chunk) -> Tensor:
        return self.like[chunk]

    def write(self, chunk: Chunk, values: Tensor) -> None:
        self.like[chunk] = values

    def load(self) -> Tensor:
        return self.like


@dataclass(frozen=True, eq=False)
class CopiedTensor(LazyTensor):
    """One that a checkpoint holds several times. The first copy is read, and all are written."""

    copies: list[LazyTensor]

    def read(self, chunk: Chunk) -> Tensor:
        return self.copies[0].read(chunk)

    def write(self, chunk: Chunk, values: Tensor) -> None:
        for copy in self.copies:
            copy.write(chunk, values.to(copy.like.dtype))


def chunks(like: Tensor) -> Iterator[Chunk]:
    """Parts of at most `CHUNK_SIZE` elements that cover a tensor, each in one stretch of memory."""
    innermost_first, budget, lengths = sorted(range(like.dim()), key=like.stride), CHUNK_SIZE, {}
    for axis in innermost_first:
        lengths[axis] = max(1, min(like.shape[axis], budget))
        budget //= lengths[axis]
    parts = [
        [slice(start, min(start + lengths[axis], size)) for start in range(0, size, lengths[axis])]
        for axis, size in enumerate(like.shape)
    ]
    return product(*parts)


def shape_of(chunk: Chunk) -> list[int]:
    return [part.stop - part.start for part in chunk]


def span_of(chunk: Chunk, like: Tensor) -> tuple[int, int]:
    """Where the chunk starts in the tensor's memory, and how far it spans, in elements."""
    pairs = list(zip(chunk, like.stride(), strict=True))
    first = sum(part.start * stride for part, stride in pairs)
    last = sum((part.stop - 1) * stride for part, stride in pairs)
    return first, last - first + 1


def equal(one: LazyTensor, other: LazyTensor) -> bool:
    """Whether they have the same type, shape and bits."""
    if (one.like.dtype, one.like.shape) != (other.like.dtype, other.like.shape):
        return False

    def bits(tensor: LazyTensor, chunk: Chunk) -> Tensor:
        return tensor.read(chunk).flatten().contiguous().view(torch.uint8)

    return one is other or all(bits(one, c).equal(bits(other, c)) for c in chunks(one.like))


def sample(tensor: LazyTensor) -> Tensor:
    """A few of its values, from places that depend on its shape alone."""
    first = next(chunks(torch.empty(tensor.like.shape, device="meta")), None)
    values = tensor.load() if first is None else tensor.read(first)
    values = values.real if values.is_complex() else values
    return values.flatten()[:: values.numel() // _SAMPLED_VALUES + 1].double()


def meta_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _empty_bytes(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")
