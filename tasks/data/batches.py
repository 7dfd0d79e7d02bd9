"""Taking batches and subsets from a dataset, and moving a batch to its device."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, default_collate

from tasks import randomness

IGNORED = -100
"""The label of a sample or a token that is not learned, which cross-entropy ignores."""


class InMemory(Dataset[Any]):
    """Tensors that give a whole batch for a tensor of indices, many times faster than collating."""

    def __init__(self, *tensors: Tensor) -> None:
        self.tensors = tensors

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)


def fetch(dataset: Any, indices: Tensor, seed: int) -> Any:
    """A batch. Any randomness of the dataset's own comes from `seed`, in whichever process."""
    if isinstance(dataset, InMemory):
        return dataset[indices]
    with randomness.seeded(seed):
        samples = [dataset[index] for index in indices.tolist()]
        return (collate_of(dataset) or _stacked)(samples)


def collate_of(dataset: Any) -> Callable[[list[Any]], Any] | None:
    """The dataset's own way to make a batch of its samples."""
    if callable(own := getattr(dataset, "collate", None)):
        return own
    return collate_of(dataset.dataset) if isinstance(dataset, Subset) else None


def as_pair(batch: Any) -> Any:
    """A sample or a batch, for a task that takes its input and its target by position."""
    if isinstance(batch, Mapping):
        raise ValueError(
            f"this task needs (input, target) pairs, and the data gives dicts of {[*batch]}; "
            "give the dataset a collate(samples) that returns (inputs, targets)"
        )
    return batch


def _stacked(samples: list[Any]) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError, KeyError) as error:
        raise ValueError(
            f"the samples cannot be stacked ({str(error).splitlines()[0]:.120}); "
            "give the dataset a collate(samples) that pads them and returns the batch"
        ) from None


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which would wait for all the work that the device has been given."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    if device.type == "mps":  # it has no float64, and its BatchNorm is wrong with channels_last
        return (tensor.float() if tensor.dtype == torch.float64 else tensor).contiguous().to(device)
    if device.type == "cuda" and tensor.layout == torch.strided:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors in any of the containers that `default_collate` makes, without waiting."""
    if isinstance(batch, Tensor):
        return send(batch, device)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        for key, value in batch.items():
            moved[key] = to_device(value, device)
        return moved
    if isinstance(batch, list | tuple):
        parts = [to_device(part, device) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)  # a named tuple has `_make`
    return batch


def subset(dataset: Any, indices: Tensor) -> Any:
    if isinstance(dataset, InMemory):
        return InMemory(*dataset[indices])
    return Subset(dataset, indices.tolist())
