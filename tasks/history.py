"""What earlier training fixes of a task's data: its splits, classes and preprocessing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Record:
    """What each split of a dataset holds."""

    samples: Mapping[str, np.ndarray]
    """By split and in order, one row for each sample: hashes of its content, label and place."""
    inherited: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """The hashes of other content, which the run's initial weights were trained on."""
    by_position: bool = False
    """Whether the splits go back to a run that chose them by the samples' positions."""
    given: Sequence[str] = ()
    """Those of val and test that the user made."""
    left_out: int = 0
    """The samples that were added after the run began, and so are in no split."""

    @property
    def trained(self) -> np.ndarray:
        return np.concatenate([self.samples["train"][:, 0], self.inherited])


@dataclass(frozen=True)
class History:
    """What the trainer knows before it builds a task. A new run from scratch knows nothing."""

    records: Sequence[Record] = ()
    """The run's own, in the order in which its task splits datasets."""
    classes: Sequence[str] = ()
    """The run's own class names."""
    older_format: bool = False
    """Whether the run began when splits went by position, and so must go on that way."""
    source_records: Sequence[Record] = ()
    """Those of the run that the initial weights come from."""
    source_sizes: Mapping[str, int] | None = None
    """If that run has none, and split by position: what is known of its splits' sizes."""
    source_had_this_data: bool = False
    """Whether that run's settings name the same data."""
    source_classes: Sequence[str] = ()
    source_given: Sequence[str] = ()
    """For weights without a record: those of val and test that their user made."""
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    """What the weights were trained with, in the terms of timm's data config."""
    found: list[Record] = field(default_factory=list)
    """Gets a record for each dataset that the task splits."""


_CURRENT: ContextVar[History] = ContextVar("history")


@contextmanager
def following(history: History) -> Iterator[None]:
    """Tasks that are built inside it follow this history.

    It is no argument, because a user's subclass would have to pass that on.
    """
    token = _CURRENT.set(history)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def current() -> History:
    return _CURRENT.get(History())
