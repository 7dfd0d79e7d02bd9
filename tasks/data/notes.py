"""What had to be left out of the data or changed in it, counted by kind."""

import warnings
from collections import Counter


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
