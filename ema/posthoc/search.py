"""Choosing among averages: candidates and a score give a table and a winner."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product, takewhile
from typing import Any

BUDGET = 30
"""The most evaluations that a search takes, with those that it was given."""

_COARSE_ENDS = (1, 1 / 2, 1 / 4, 3 / 4, 1 / 8)  # as shares of the run

Grid = Sequence[Sequence[str]]
"""Candidates' names: a row for each end, oldest first, from the shortest average to the longest."""


@dataclass(frozen=True)
class Trial:
    """How one candidate did."""

    score: float
    error: float = 0.0
    """The predicted error of its weights, or NaN if they stand for no schedule."""
    details: Any = None
    """Whatever else the caller wants in the table."""


def explore(
    grid: Grid, score: Callable[[str], Trial], direction: str, known: Mapping[str, Trial]
) -> dict[str, Trial]:
    """Search where an average ends and how long it is, and return the trials by name.

    A coarse grid comes first, and then the neighbours of the best, far and near, until it has none
    left. The `known` trials stand first, and so win a tie.

    >>> grid = [[f"{end} {length}" for length in range(10)] for end in range(30)]
    >>> def score(name):
    ...     end, length = map(int, name.split())
    ...     return Trial(abs(end - 11) + abs(length - 7))
    >>> table = explore(grid, score, "min", known={})
    >>> winner(table, "min")
    '11 7'
    """
    places = {name: (end, n) for end, row in enumerate(grid) for n, name in enumerate(row)}
    table = dict(known)
    while len(table) < BUDGET:
        order = [name for name in ranked(table, direction) if name in places]
        # A known one may be a lone peak, so the best of the others is looked at too.
        leaders = [*takewhile(known.__contains__, order), *[n for n in order if n not in known][:1]]
        near = (name for leader in leaders for name in _around(grid, *places[leader]))
        if (name := next((n for n in chain(_coarse(grid), near) if n not in table), None)) is None:
            break
        table[name] = score(name)
    return table


def size(grid: Grid, known: Mapping[str, Trial]) -> int:
    """The most trials that `explore` can end with."""
    return min(BUDGET, len({*known, *chain(*grid)}))


def _coarse(grid: Grid) -> Iterator[str]:
    for share in _COARSE_ENDS:
        row = grid[math.ceil(share * len(grid)) - 1]
        yield from (row[len(row) // 2], row[min(1, len(row) - 1)], row[-1])


def _around(grid: Grid, end: int, length: int) -> Iterator[str]:
    far = max(1, len(grid) // 10)
    moves = [(0, -2), (0, 2), (-far, 0), (far, 0), (0, -1), (0, 1), (-1, 0), (1, 0)]
    for later, longer in [*moves, *product((-1, 1), repeat=2)]:
        row = grid[min(max(end + later, 0), len(grid) - 1)]
        alike = round(length * (len(row) - 1) / max(len(grid[end]) - 1, 1))  # rows differ in size
        yield row[min(max(alike + longer, 0), len(row) - 1)]


def winner(table: Mapping[str, Trial], direction: str) -> str:
    """The best for "min" or "max". NaN is worst, and the first wins a tie.

    >>> winner({"a": Trial(math.nan), "b": Trial(2.0), "c": Trial(2.0)}, "min")
    'b'
    """
    return ranked(table, direction)[0]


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
    if math.isnan(trial.score):
        return math.inf
    return trial.score if direction == "min" else -trial.score
