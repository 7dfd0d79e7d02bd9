"""Telling the user what the data holds, and what had to be left out or changed in it."""

import warnings
from collections import Counter
from collections.abc import Sequence

_MOST_LISTED = 12


class Notes:
    def __init__(self, things: str) -> None:
        self._things = things
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, note: str, where: str) -> None:
        self._counts[note] += 1
        self._first.setdefault(note, where)

    def lines(self) -> list[str]:
        return [
            f"{count:,} of the {self._things} {note} (the first is {self._first[note]})"
            for note, count in self._counts.items()
        ]

    def error(self, fix: str) -> ValueError:
        return ValueError("; ".join([*self.lines(), fix]))

    def warn(self) -> None:
        for line in self.lines():
            warnings.warn(line, stacklevel=1)


def listed(names: Sequence[str]) -> str:
    """The first few, quoted."""
    first = ", ".join(map(repr, names[:_MOST_LISTED]))
    return f"{first}, ..." if len(names) > _MOST_LISTED else first
