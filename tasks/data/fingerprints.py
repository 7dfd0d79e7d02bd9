"""Hashes that tell samples apart by their content, wherever they stand in a dataset."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset
from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from tasks import randomness
from tasks.data.batches import InMemory, collate_of

_PROBES = 1000  # enough to meet an augmentation that changes one sample in a hundred


def of_bytes(contents: Iterable[Any]) -> np.ndarray:
    return np.fromiter(map(xxh3_64_intdigest, contents), np.uint64)


def of_files(paths: Sequence[Any]) -> np.ndarray:
    return of_bytes(map(_read, _with_progress(paths)))


def _read(path: Any) -> bytes:
    with io.FileIO(path) as file:  # without a buffer, which takes a small file twice as long
        return file.readall()


def of_rows(*tensors: Tensor) -> np.ndarray:
    """One hash for each index of the tensors' first dimension."""
    columns = [of_bytes(_bytes(tensor).reshape(len(tensor), -1)) for tensor in tensors]
    return columns[0] if len(columns) == 1 else of_bytes(np.stack(columns, 1))


def labelled(contents: np.ndarray, labels: Any = 0, places: Any = None) -> np.ndarray:
    """The rows of a record. A place is a sample's position, unless it has a name."""
    rows = np.empty((len(contents), 3), np.uint64)
    rows[:, 0], rows[:, 1] = contents, labels
    rows[:, 2] = np.arange(len(contents)) if places is None else places
    return rows


def of_dataset(dataset: Any, pairs: bool, indices: Sequence[int] | None = None) -> np.ndarray:
    """The rows of a record. With `pairs`, a sample's content is its input, without its target."""
    chosen = range(len(dataset)) if indices is None else indices
    if hasattr(dataset, "sample_ids"):
        return labelled(of_bytes(str(dataset.sample_ids[index]).encode() for index in chosen))
    if type(dataset) is Subset and "collate" not in vars(dataset):
        return of_dataset(dataset.dataset, pairs, [int(dataset.indices[n]) for n in chosen])
    if type(dataset) in (InMemory, TensorDataset):
        inputs, *targets = dataset.tensors
        if pairs and targets:
            return labelled(of_rows(inputs), of_rows(*targets))[chosen]
        return labelled(of_rows(inputs, *targets))[chosen]
    if _reads_files(dataset):
        paths, labels = zip(*(dataset.samples[index] for index in chosen), strict=True)
        return labelled(of_files(paths), labels)
    try:
        return _of_samples(dataset, pairs, chosen)
    except _NoContent:  # with another length, any position may hold another sample
        return labelled(of_bytes(f"{index} of {len(dataset)}".encode() for index in chosen))


class _NoContent(Exception):
    """A sample cannot be hashed, or differs at each reading, so only its position tells it."""


def _reads_files(dataset: Any) -> bool:
    from torchvision.datasets import DatasetFolder  # here, as it takes long to import

    return isinstance(dataset, DatasetFolder)


def _of_samples(dataset: Any, pairs: bool, indices: Sequence[int]) -> np.ndarray:
    collate = collate_of(dataset) if pairs else None

    def row(index: int) -> np.ndarray:
        randomness.seed_all(0)  # so that a random transform does the same to a sample's copies
        sample = dataset[index]
        if collate and isinstance(sample, Mapping):  # only that can tell its input
            sample = collate([sample])
        is_pair = pairs and isinstance(sample, tuple | list)
        parts = (sample[0], sample[1:]) if is_pair else (sample, ())
        return of_bytes(b"\0".join(_leaves(part)) for part in parts)

    with randomness.seeded(0):
        rows = []
        for index in _with_progress(indices):
            rows.append(row(index))
            if len(rows) <= _PROBES and (row(index) != rows[-1]).any():
                raise _NoContent
    return labelled(*np.stack(rows, 1))


def _leaves(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield _bytes(value).tobytes()
    elif isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    elif isinstance(value, Mapping | Sequence):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    elif (array := np.asarray(value)).dtype != object:
        yield array.tobytes()
    else:
        raise _NoContent


def _bytes(tensor: Tensor) -> np.ndarray:
    dense = tensor.detach().cpu().to_dense().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))  # a single number may have had any stride
    return flat.view(torch.uint8).numpy()


def _with_progress(samples: Sequence[Any]) -> Iterable[Any]:
    return tqdm(samples, "Reading the data", unit=" samples", delay=3, disable=None, leave=False)
