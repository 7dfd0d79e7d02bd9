"""What the initial weights were trained on, where the hashes of a record do not tell."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tasks.history import SPLITS, Record, Source

Samples = Mapping[str, np.ndarray]

_NO_RECORD = "the initial weights come without a record of their splits"


def changed_in_place(source: Source, given: Samples, named: bool) -> Iterator[Record]:
    """Gives each new sample the split of a vanished one that had its name or position.

    Saving pictures again, or standardising a table anew, changes every hash and no sample.
    Unrelated data cannot be told from that, and only gets other splits than it would on its own.
    """
    pool, present = given["train"], np.concatenate([rows[:, 0] for rows in given.values()])
    for record in source.records:
        old = np.concatenate([record.samples[split] for split in SPLITS])
        splits = np.repeat(SPLITS, [len(record.samples[split]) for split in SPLITS])
        gone = np.flatnonzero(~np.isin(old[:, 0], present))
        new = pool[~np.isin(pool[:, 0], old[:, 0])]
        _, among_gone, among_new = np.intersect1d(old[gone, 2], new[:, 2], return_indices=True)
        successors, their_splits = new[among_new], splits[gone[among_gone]]
        # Positions mean nothing in data that lost most of them, such as a small set to tune on.
        if len(successors) and (named or 2 * len(successors) >= len(gone)):
            _warn_of_changes(len(successors), named)
            yield Record({split: successors[their_splits == split] for split in SPLITS})


def _warn_of_changes(count: int, named: bool) -> None:
    place = "name" if named else "position"
    doubt = "" if named else "; if the same samples have moved, trained ones may be scored"
    warnings.warn(
        f"the initial weights' data had other content at {count:,} of these {place}s; "
        f"each {place} keeps its split{doubt}",
        stacklevel=1,
    )


def presumed_records(source: Source, classes: Sequence[str], samples: Samples) -> list[Record]:
    """For weights that were split by position and have no record.

    `samples` are this data's splits by position. They were the weights' too, if the sizes fit.
    """
    fits = all(len(samples[name]) == size for name, size in source.sizes.items())
    same_classes = bool(classes) and list(classes) == list(source.classes)
    if not fits and (source.same_settings or same_classes):
        raise ValueError(
            f"{_NO_RECORD}, and this data has another size than theirs; give a val and a test "
            "split, or start from their run after resuming it for one step on the data that it had"
        )
    if not (fits and source.sizes):
        doubt = "if this is their data with changes, some test samples may have been trained on"
        warnings.warn(f"{_NO_RECORD}; {doubt}", stacklevel=1)
    return [Record(samples)] if fits else []


def warn_of_lost_splits(source: Source, classes: Sequence[str], given: Collection[str]) -> None:
    """For weights without a record, whose splits this run cannot find again."""
    if classes and list(classes) != list(source.classes):
        return
    if lost := set(source.given) - set(given):
        problem = (
            f"the initial weights had a {min(lost)} split of their own, and this run picks one"
        )
    elif source.split_by == "record":
        problem = "the initial weights had splits that only their run's record tells"
    else:
        return
    doubt = "if this is their data, some scored samples were trained on, so start from their run"
    warnings.warn(f"{problem}; {doubt}", stacklevel=1)
