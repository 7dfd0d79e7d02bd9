"""What the initial weights were trained on, where their record's hashes do not tell."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from tasks.history import SPLITS, History, Record

Samples = Mapping[str, np.ndarray]

_MOST_LABELS = 0.9  # unrelated data has fewer that agree


def changed_in_place(past: History, given: Samples) -> Iterator[Record]:
    """The samples that now stand in the places of those whose content is gone.

    Saving pictures again, or giving a dataset another transform, changes every hash and no sample.
    """
    pool, present = given["train"], np.concatenate([rows[:, 0] for rows in given.values()])
    for source in past.source_records:
        old = np.concatenate([source.samples[split] for split in SPLITS])
        splits = np.repeat(SPLITS, [len(source.samples[split]) for split in SPLITS])
        gone = np.flatnonzero(~np.isin(old[:, 0], present))
        new = pool[~np.isin(pool[:, 0], old[:, 0])]
        _, among_gone, among_new = np.intersect1d(old[gone, 2], new[:, 2], return_indices=True)
        before, now = gone[among_gone], new[among_new]
        if len(now) and (past.source_had_this_data or _agree(old[before, 1], now[:, 1])):
            warnings.warn(
                f"{len(now):,} samples have changed since the initial weights were trained; "
                "each keeps the split that its name or position had",
                stacklevel=1,
            )
            yield Record(
                {split: now[splits[before] == split] for split in SPLITS}, by_position=True
            )


def _agree(before: np.ndarray, now: np.ndarray) -> bool:
    return len(np.unique(now)) > 1 and bool(np.mean(before == now) > _MOST_LABELS)


def by_position(
    past: History, classes: Sequence[str], split: Callable[[], Samples]
) -> list[Record]:
    """The record of weights that have none, if their run may have `split` this data by position."""
    if (sizes := past.source_sizes) is None:
        return []
    samples = split()
    fits = all(len(samples[name]) == size for name, size in sizes.items())
    problem = "the initial weights come without a record of their splits"
    same_classes = bool(classes) and list(classes) == list(past.source_classes)
    if not fits and (past.source_had_this_data or same_classes):
        raise ValueError(
            f"{problem}, and this data has another size than theirs; start from their run, after "
            "resuming it for one step on the data that it had, or give a val and a test split"
        )
    if not (fits and sizes):
        doubt = "if this is their data with changes, some test samples may have been trained on"
        warnings.warn(f"{problem}; {doubt}", stacklevel=1)
    return [Record(samples, by_position=True)] if fits else []


def warn_of_lost_splits(past: History, classes: Sequence[str], given: Collection[str]) -> None:
    other_classes = classes and list(classes) != list(past.source_classes)
    if (lost := set(past.source_given) - set(given)) and not other_classes:
        warnings.warn(
            f"the initial weights had a {min(lost)} split of their own, and this run picks one; if "
            "this is their data, they were trained on its samples, so start from their run",
            stacklevel=1,
        )
