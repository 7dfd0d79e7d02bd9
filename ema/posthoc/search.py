"""Choosing among averages: candidates and a score give a table and a winner."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

Candidate = TypeVar("Candidate")

WIDTHS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
"""The `sigma_rel` of the power averages to try on a recording."""

_DECAYS = tuple(round(1 - rate / 10**power, 9) for power in range(1, 8) for rate in (1, 0.3))
_MOST_LENGTHS = 6  # each average of checkpoints is written to disk and scored from there


@dataclass(frozen=True)
class Trial:
    """How one candidate did."""

    score: float | None
    """None if it was not scored."""
    error: float = 0.0
    """The predicted error of its weights, or NaN if they stand for no schedule."""
    eligible: bool = True
    """Whether it may win."""
    details: Any = None
    """Whatever else the caller wants in the table."""


def search(
    candidates: Mapping[str, Candidate],
    score: Callable[[Candidate], Trial],
    progress: Callable[[int, str, Trial], object] | None = None,
) -> dict[str, Trial]:
    """The table of trials by name. `progress` hears of each, with the number that are done."""
    table = {}
    for name, candidate in candidates.items():
        table[name] = score(candidate)
        if progress:
            progress(len(table), name, table[name])
    return table


def winner(table: Mapping[str, Trial], direction: str) -> str | None:
    """The best of those that may win, for "min" or "max". NaN is worst, and the first wins a tie.

    >>> table = {"a": Trial(math.nan), "b": Trial(2.0), "c": Trial(1.0, eligible=False)}
    >>> winner(table, "min")
    'b'
    """
    may_win = {name: t for name, t in table.items() if t.eligible and t.score is not None}
    return next(iter(ranked(may_win, direction)), None)


def ranked(table: Mapping[str, Trial], direction: str) -> list[str]:
    """The best first."""
    return sorted(table, key=lambda name: _cost(table[name], direction))


def greedy(
    alone: Mapping[str, Trial], score: Callable[[list[str]], Trial], direction: str
) -> list[str]:
    """The ingredients of a greedy soup (Wortsman et al., arXiv 2203.05482), from their own trials.

    Each is added, best first, and stays if the score improves.

    >>> values = {"a": 9.0, "b": -2.0, "c": 1.0}
    >>> def score(names):
    ...     return Trial(abs(sum(values[name] for name in names) / len(names)))
    >>> greedy({name: score([name]) for name in values}, score, "min")
    ['c', 'b']
    """
    first, *others = ranked(alone, direction)
    kept, best = [first], _cost(alone[first], direction)
    for name in others:
        if (cost := _cost(score([*kept, name]), direction)) < best:
            kept, best = [*kept, name], cost
    return kept


def _cost(trial: Trial, direction: str) -> float:
    if trial.score is None or math.isnan(trial.score):
        return math.inf
    return trial.score if direction == "min" else -trial.score


def decays_for_recording(steps: int) -> list[float]:
    """Two for each power of ten, up to an averaging length of the whole run.

    >>> decays_for_recording(200)
    [0.9, 0.97, 0.99]
    """
    return [decay for decay in _DECAYS if 1 / (1 - decay) <= steps]


def decays_for_checkpoints(steps: Sequence[int]) -> list[float]:
    """With averaging lengths from the spacing of the checkpoints to half of their span."""
    gaps, span = len(steps) - 1, steps[-1] - steps[0]
    rates = [float(f"{gaps / (span * length):.2g}") for length in _lengths(1, len(steps) / 2)]
    return [round(1 - rate, 12) for rate in rates]


def counts_for_checkpoints(count: int) -> list[int]:
    """How many of the newest to average, where a decay cannot be used."""
    return [round(length) for length in _lengths(2, count * 0.75)]


def _lengths(shortest: float, longest: float) -> list[float]:
    """Each is twice the one before, or more if there would be too many."""
    factor = max(2, (longest / shortest) ** (1 / (_MOST_LENGTHS - 1)))
    lengths = (shortest * factor**power for power in range(_MOST_LENGTHS))
    return [length for length in lengths if length < longest + 1e-6]
