"""The train, validation and test splits of a user's dataset or a built-in one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from tasks import randomness
from tasks.data import fingerprints
from tasks.data.batches import subset
from tasks.data.holdout import Indices, Rule, divide
from tasks.history import SPLITS


class Splits(dict[str, Any]):
    """The three datasets by name, once `divide` has chosen and recorded their samples."""


def complete_splits(data: Any, pairs: bool = False, built_in: bool = False) -> Splits:
    """All three splits. A missing one is about a tenth of the training set.

    With `pairs`, a sample's input alone decides its split, and not its target.
    """
    if isinstance(data, Splits):
        return data
    given = _by_name(data)
    rows = {name: fingerprints.of_dataset(dataset, pairs) for name, dataset in given.items()}
    rule = Rule(partial(by_position, given), "built in" if built_in else "content")
    splits = Splits()
    for name, indices in divide(rows, rule).items():
        source = given.get(name, given["train"])
        whole = np.array_equal(indices, np.arange(len(source)))
        splits[name] = source if whole else subset(source, torch.from_numpy(indices))
    return splits


def _by_name(data: Any) -> dict[str, Any]:
    given = dict(data) if isinstance(data, Mapping) else {"train": data}
    if "train" not in given or given.keys() - set(SPLITS):
        raise ValueError(f"the data has the splits {list(given)}; use train, val and test")
    for name, dataset in given.items():
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise ValueError(
                f"the {name} data needs __len__ and __getitem__, to resume by position"
            )
        if not len(dataset):
            raise ValueError(f"the {name} split is empty; give more data")
    return given


def by_position(given: Mapping[str, Any]) -> Indices:
    indices = {name: np.arange(len(dataset)) for name, dataset in given.items()}
    if missing := [name for name in SPLITS if name not in given]:
        order = torch.randperm(len(given["train"]), generator=randomness.generator("split")).numpy()
        size = max(1, len(order) // 10)
        for name in missing:
            indices[name], order = order[:size], order[size:]
        indices["train"] = order
    return indices
