"""Which samples validate and test. None that the weights were trained on is ever chosen."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tasks import history
from tasks.data import ancestry
from tasks.history import SPLITS, History, Record, Source, SplitBy

Samples = Mapping[str, np.ndarray]
"""The rows of a `Record`, for each split that the user gave."""
Indices = dict[str, np.ndarray]
"""For each split, its samples among those given for it, or else among those for training."""

_SHARE = 0.1
_FEWEST_DIFFERENT = 10
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # its multiples spread evenly over 64 bits


@dataclass(frozen=True)
class Rule:
    """How a kind of data gets the splits that it lacks."""

    by_position: Callable[[], Indices]
    """The splits that the samples' positions give."""
    kind: Literal["content", "end", "built in"] = "content"
    """The last two kinds always split by position."""
    named: bool = False
    """Whether a sample's place is its name, and not its position."""
    each_class: bool = False
    """Whether every class must be in every split."""
    lengths: np.ndarray | None = None
    """Each sample's, if they differ. `least` and `most` limit a split's sum of them."""
    least: int = 1
    most: float = math.inf
    groups: np.ndarray | None = None
    """For each sample, the hash that decides its split, if that is not always its content's."""


def divide(given: Samples, rule: Rule, classes: Sequence[str] = ()) -> Indices:
    """All three splits, as the current history demands. It also gets their record."""
    past = history.current()
    _check_classes(past.classes, classes)
    if (number := len(past.found)) < len(past.records):
        indices, record = _as_recorded(given, past.records[number])
    else:
        indices, record = _anew(given, rule, past, classes)
    if rule.kind != "built in":
        _report_copies(record)
    past.found.append(record)
    return indices


def _anew(
    given: Samples, rule: Rule, past: History, classes: Sequence[str]
) -> tuple[Indices, Record]:
    sources = _source_records(given, rule, past.source, classes)
    trained = _joined([source.trained for source in sources])
    if past.older_format or rule.kind != "content":
        indices = rule.by_position()
    else:
        indices = _by_content(given, rule, sources, trained)
    for split in (split for split in SPLITS if not len(indices[split])):
        if len(trained):
            raise ValueError(
                f"the initial weights were trained on the samples that {split} needs; "
                "add new data, or give a val and a test split"
            )
        each = " of each class" if rule.each_class else ""
        raise ValueError(f"too few samples for a {split} split; give 3 or more{each}")
    samples = _chosen(given, indices)
    inherited = np.setdiff1d(trained, samples["train"][:, 0])
    own = [split for split in given if split != "train" and rule.kind != "built in"]
    return indices, Record(samples, inherited, _split_by(given, rule, past, indices), tuple(own))


def _source_records(
    given: Samples, rule: Rule, source: Source, classes: Sequence[str]
) -> list[Record]:
    """Those of the initial weights, and what can be presumed beyond them."""
    records = list(source.records)
    if rule.kind == "built in" or len(given) == len(SPLITS):
        return records
    if records:
        if rule.kind == "content":
            records += ancestry.changed_in_place(source, given, rule.named)
        return records
    ancestry.warn_of_lost_splits(source, classes, given.keys())
    if source.split_by == "position" or source.split_by == rule.kind == "end":
        return ancestry.presumed_records(source, classes, _chosen(given, rule.by_position()))
    return []


def _split_by(given: Samples, rule: Rule, past: History, chosen: Indices) -> SplitBy:
    """The way of splitting this data that scores nothing that `chosen` trains on."""

    def is_safe(indices: Indices) -> bool:
        picked = (indices[split] for split in SPLITS if split not in given)
        return not any(np.isin(each, chosen["train"]).any() for each in picked)

    if past.older_format:
        return "position"
    if rule.kind == "end":
        return "end"
    if rule.kind == "built in":
        return "content"
    if past.source.split_by == "position" and is_safe(rule.by_position()):
        return "position"
    return "content" if is_safe(_by_content(given, rule, [], _joined([]))) else "record"


def _by_content(given: Samples, rule: Rule, sources: list[Record], trained: np.ndarray) -> Indices:
    """The lowest tenth of all possible hashes tests, and the highest validates.

    A sample's split thus depends on no other sample. Where that leaves a split too small, it takes
    the next hashes, which more data can only give back to training.
    """
    contents, labels, _ = given["train"].T
    keys = contents if rule.groups is None else rule.groups
    # Where repeats are the data's nature, as in a truth table, it can spare no whole content.
    if len(np.unique(contents)) < min(_FEWEST_DIFFERENT, len(contents) / 2):
        keys, sources, trained = _numbered(contents), [], _joined([])
    different, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    lengths = np.ones(len(first)) if rule.lengths is None else rule.lengths[first]
    classes = labels[first] if rule.each_class else np.zeros(len(first))
    groups = [np.flatnonzero(classes == label) for label in np.unique(classes)]
    missing = [split for split in SPLITS if split not in given]
    priority = {"test": different / 2.0**64, "val": 1 - different / 2.0**64}

    def has_any(hashes: np.ndarray) -> np.ndarray:
        return np.isin(different, keys[np.isin(contents, hashes)])

    free = ~has_any(trained)
    for group in groups:
        if len(group) <= len(missing):
            free[group] = False
        elif free[group].all():  # one is left to train on
            free[group[len(group) // 2]] = False
    for split in missing:  # what the initial weights were scored on keeps its split
        kept = has_any(_joined([source.samples[split][:, 0] for source in sources]))
        for other in missing:
            priority[other][kept] = -1 if other == split else math.inf

    held = {split: np.zeros(len(first), bool) for split in missing}
    for split in missing:
        for group in groups:
            open_ = group[free[group] & np.isfinite(priority[split][group])]
            ranked = open_[priority[split][open_].argsort(kind="stable")]
            before = lengths[ranked].cumsum() - lengths[ranked]
            wanted = (priority[split][ranked] < _SHARE) | (before < rule.least)
            held[split][ranked[wanted & (before < rule.most)]] = True
        free &= ~held[split]

    indices = {split: np.arange(len(rows)) for split, rows in given.items()}
    for split in missing:
        indices[split] = np.flatnonzero(held[split][inverse])
        indices["train"] = np.setdiff1d(indices["train"], indices[split])
    return indices


def _as_recorded(given: Samples, record: Record) -> tuple[Indices, Record]:
    """The recorded samples in their recorded order, wherever they stand now."""
    indices: Indices = {}
    for source, rows in given.items():
        splits = [split for split in SPLITS if _source_of(split, given) == source]
        wanted = np.concatenate([record.samples[split] for split in splits])
        found = _find(wanted, rows)
        if lost := int((found < 0).sum()):
            all_there = np.isin(_numbered(wanted[:, 0]), _numbered(rows[:, 0])).all()
            how = "have another label" if all_there else "are changed or gone"
            raise ValueError(
                f"the data has changed since this run began: {lost:,} of its samples {how}; "
                "put them back, or start a new run with train.init_from"
            )
        ends = np.cumsum([len(record.samples[split]) for split in splits])
        indices |= dict(zip(splits, np.split(found, ends[:-1]), strict=True))
    left_out = sum(map(len, given.values())) - sum(map(len, indices.values()))
    return indices, replace(record, left_out=left_out)


def _find(wanted: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """For each wanted row, the index of one of its own among `rows`, or -1."""
    sought, keys = (_numbered(each[:, 0] * _GOLDEN ^ each[:, 1]) for each in (wanted, rows))
    order = keys.argsort()
    found = order[keys.searchsorted(sought, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[found] == sought, found, -1)


def _numbered(hashes: np.ndarray) -> np.ndarray:
    """Other hashes for the second and further copies of each."""
    order = hashes.argsort(kind="stable")
    earlier = np.empty(len(hashes), np.uint64)
    earlier[order] = np.arange(len(hashes)) - hashes[order].searchsorted(hashes[order])
    return hashes + earlier * _GOLDEN


def _check_classes(before: Sequence[str], now: Sequence[str]) -> None:
    if not before or not now or list(before) == list(now):
        return
    gone = [f"{name!r} is gone" for name in before if name not in now]
    new = [f"{name!r} is new" for name in now if name not in before]
    changes = " and ".join(gone[:2] + new[:2]) or "they have another order"
    raise ValueError(
        f"the classes have changed since this run began: {changes}; "
        "put them back, or start a new run with train.init_from"
    )


def _report_copies(record: Record) -> None:
    contents = {split: rows[:, 0] for split, rows in record.samples.items()}
    for split, others, what in (
        ("val", contents["train"], "are copies of train samples"),
        ("test", contents["train"], "are copies of train samples"),
        ("test", contents["val"], "are copies of val samples"),
        ("val", record.inherited, "were trained on by the initial weights"),
        ("test", record.inherited, "were trained on by the initial weights"),
    ):
        if count := int(np.isin(contents[split], others).sum()):
            warnings.warn(
                f"{count:,} of the {len(contents[split]):,} {split} samples {what}, "
                f"so the {split} scores are too good; remove them from {split}",
                stacklevel=1,
            )


def _source_of(split: str, given: Samples) -> str:
    return split if split in given else "train"


def _chosen(given: Samples, indices: Indices) -> dict[str, np.ndarray]:
    return {split: given[_source_of(split, given)][indices[split]] for split in SPLITS}


def _joined(hashes: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, np.uint64), *hashes])
