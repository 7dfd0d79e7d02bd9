"""What earlier training fixes of a task's data: its splits, classes and preprocessing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

SPLITS = ("train", "val", "test")

SplitBy = Literal["content", "position", "end", "record"]
"""How to find a run's automatic splits again without its record: from the samples' hashes, from
their positions as releases before 0.4 did, as the end of a text, or not at all."""


@dataclass(frozen=True)
class Record:
    """What each split of a dataset holds."""

    samples: Mapping[str, np.ndarray]
    """By split and in order, one row for each sample: hashes of its content, label and place."""
    inherited: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """The hashes of other content, which the run's initial weights were trained on."""
    split_by: SplitBy = "content"
    given: Sequence[str] = ()
    """Those of val and test that the user made."""
    left_out: int = 0
    """The samples that were added after the run began, and so are in no split."""

    @property
    def trained(self) -> np.ndarray:
        return np.concatenate([self.samples["train"][:, 0], self.inherited])


@dataclass(frozen=True)
class Source:
    """What is known of the data that a run's initial weights were trained on."""

    records: Sequence[Record] = ()
    """Those of their run. An export has none, and only the summary below."""
    split_by: SplitBy = "content"
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Of the splits, as far as they are known."""
    given: Sequence[str] = ()
    """Those of val and test that the user made."""
    classes: Sequence[str] = ()
    same_settings: bool = False
    """Whether their run's settings name the same data as this run's."""


@dataclass(frozen=True)
class History:
    """What the trainer knows before it builds a task. A new run from scratch knows nothing."""

    records: Sequence[Record] = ()
    """The run's own, in the order in which its task splits datasets."""
    classes: Sequence[str] = ()
    """The run's own class names."""
    older_format: bool = False
    """Whether the run began when splits went by position, and so must go on that way."""
    unchecked: bool = False
    """Whether it began before chats, labels and models were checked, and must go on as it was."""
    older_chat_hashes: bool = False
    """Whether a run that its initial weights come from knew a chat by all the keys of its turns."""
    templates: Mapping[str, str | None] = field(default_factory=dict)
    """The marked chat templates that the run began with."""
    source: Source = Source()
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
