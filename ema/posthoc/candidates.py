"""The averages that a search may try on a recording or on checkpoints."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ema.posthoc import snapshots
from ema.schedules import Constant, Power, Schedule, Uniform

RAW = "raw"

_WIDTHS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)  # as sigma_rel
_MOST_LENGTHS = 6  # between one checkpoint and the mean of them all


class Candidate(NamedTuple):
    """What `reconstruct` is given."""

    schedule: Schedule
    step: int


def of_recording(steps: Sequence[int]) -> list[dict[str, Candidate]]:
    """For each snapshot, the averages that end there by name, shortest first.

    Only the newest snapshot has raw weights.

    >>> early, late = map(list, of_recording([50, 100]))
    >>> early[0], early[-1], late[0], late[-1]
    ('power-0.01@50', 'mean@50', 'raw', 'mean')
    """
    lengths = {f"power-{width}": Power(width) for width in _WIDTHS} | {"mean": Uniform()}
    *earlier, last = steps
    rows = [{at(name, end): Candidate(s, end) for name, s in lengths.items()} for end in earlier]
    final = {RAW: Constant(0), **lengths}
    return [*rows, {name: Candidate(schedule, last) for name, schedule in final.items()}]


def of_folder(folder: Path) -> list[dict[str, Candidate]]:
    return of_recording(snapshots.steps_in(folder))


def at(name: str, step: int) -> str:
    """The name of weights that end before their run does."""
    return f"{name}@{step}"


def split(name: str) -> tuple[str, int | None]:
    """The inverse of `at`.

    >>> split("mean@50"), split("mean")
    (('mean', 50), ('mean', None))
    """
    match = re.fullmatch(r"(.+)@(\d+)", name)
    return (match[1], int(match[2])) if match else (name, None)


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
