"""Tensors that stay in their files, and are read and written in blocks."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

Box: TypeAlias = tuple[slice, ...]
BLOCK = 1 << 17  # elements: the few blocks that a sum needs then stay in a core's cache


class Stored(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def like(self) -> Tensor:
        """A tensor of its shape, type and strides, which need hold no data."""

    def read(self, box: Box) -> Tensor: ...

    def write(self, box: Box, values: Tensor) -> None: ...


Room: TypeAlias = dict[str, Stored]


@dataclass
class Saved:
    """A checkpoint, or a part of one, less what only training needs."""

    path: Path
    tensors: dict[str, Stored]
    lay_out: Callable[[Path], AbstractContextManager[Room]]
    """Makes a checkpoint like this one at a path. Within the block, write each of `tensors`."""
    extras: set[str] = field(default_factory=set)
    """The tensors that are not the model's weights, such as an average that the run kept."""
    step: int | None = None
    epoch: int | None = None
    notes: list[str] = field(default_factory=list)
    """What a user should know of an average that is laid out like it."""
    settings: dict[str, object] = field(default_factory=dict)
    """What changes the meaning of its tensors, though not their shapes."""

    is_optimizer: bool = False

    @property
    def weights(self) -> dict[str, Stored]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.extras}


@dataclass(frozen=True, eq=False)
class InFile:
    """Read, and not mapped: a mapping's pages would count as the process's memory."""

    path: Path
    like: Tensor
    offset: int

    def read(self, box: Box) -> Tensor:
        return self._view(self._bytes(box), box)

    def write(self, box: Box, values: Tensor) -> None:
        start, length = self._span(box)
        # Between the elements of a strided view lie those of other tensors.
        data = _room(length) if length == values.nbytes else self._bytes(box)
        once = tuple(slice(None if stride else 1) for stride in self.like.stride())
        self._view(data, box)[once].copy_(values[once])
        with self.path.open("rb+") as file:
            file.seek(start)
            file.write(data.numpy().data)

    def _bytes(self, box: Box) -> Tensor:
        start, length = self._span(box)
        with self.path.open("rb") as file:
            file.seek(start)
            if file.readinto((data := _room(length)).numpy().data) < length:
                raise ValueError(cut_short(self.path))
        return data

    def _span(self, box: Box) -> tuple[int, int]:
        pairs, size = list(zip(box, self.like.stride(), strict=True)), self.like.element_size()
        first = sum(part.start * stride for part, stride in pairs)
        last = sum((part.stop - 1) * stride for part, stride in pairs)
        return self.offset + first * size, (last - first + 1) * size

    def _view(self, data: Tensor, box: Box) -> Tensor:
        return data.view(self.like.dtype).as_strided(shape_of(box), self.like.stride())


@dataclass(frozen=True, eq=False)
class InMemory:
    path: Path
    like: Tensor

    def read(self, box: Box) -> Tensor:
        return self.like[box]

    def write(self, box: Box, values: Tensor) -> None:
        self.like[box] = values


def boxes(like: Tensor) -> Iterator[Box]:
    """Parts of at most `BLOCK` elements that cover a tensor, each in one stretch of its memory."""
    inner_first, room, lengths = sorted(range(like.dim()), key=like.stride), BLOCK, {}
    for axis in inner_first:
        lengths[axis] = max(1, min(like.shape[axis], room))
        room //= lengths[axis]
    parts = [
        [slice(start, min(start + lengths[axis], size)) for start in range(0, size, lengths[axis])]
        for axis, size in enumerate(like.shape)
    ]
    return product(*parts)


def shape_of(box: Box) -> list[int]:
    return [part.stop - part.start for part in box]


def hollow(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def copy(source: Stored, target: Stored) -> None:
    for box in boxes(source.like):
        target.write(box, source.read(box))


def as_count(value: object) -> int | None:
    """A step or an epoch, however a file holds it.

    >>> [as_count(value) for value in (5, "5", 5.0, torch.tensor([5]), 0.5, "five", True)]
    [5, 5, 5, 5, None, None, None]
    """
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 <= value < math.inf and value == int(value) else None


def cut_short(path: Path) -> str:
    return f"{path} is cut short or damaged; copy it again, or leave its checkpoint out"


def _room(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8, device="cpu")
