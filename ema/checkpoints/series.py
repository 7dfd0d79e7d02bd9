"""A run's checkpoints in time: the step of each, or at least their order."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from ema.checkpoints import finding, names
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.finding import Source
from ema.checks import check_count, some

MAX_STEPS = 10_000_000  # a schedule is evaluated at each

_STEP, _EPOCH = r"(global)?(steps?|iters?|iterations?|updates?|ba)", r"e|ep|epochs?"
_NOT_A_STEP = r"seed|fold|run|trial|rank|v|version|\w*(acc|accuracy|loss|score)"
_SHARD = re.compile(r"(consolidated\.|rank[-_]?|shard[-_]?)\d+|\d+-of-\d+")


@dataclass
class Series:
    """Checkpoints in the order in which they were given or found."""

    checkpoints: list[LazyCheckpoint]
    steps: list[int] | None
    times: list[Any] | None
    """What orders them: the steps, or anything else that counts up."""
    why_no_steps: str = ""
    notes: list[str] = field(default_factory=list)

    def oldest_first(self) -> list[int]:
        places = range(len(self.checkpoints))
        return sorted(places, key=self.times.__getitem__) if self.times else list(places)

    def only(self, places: list[int]) -> "Series":
        def chosen(values: Any) -> Any:
            return values and [values[place] for place in places]

        parts = {name: chosen(getattr(self, name)) for name in ("checkpoints", "steps", "times")}
        return replace(self, **parts)


def find(
    sources: Source | Iterable[Source],
    steps: Sequence[int] | None,
    reader: Callable[[Path], LazyCheckpoint],
) -> Series:
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    notes: list[str] = []
    checkpoints = [reader(path) for path in finding.checkpoints(listed, notes)]
    if steps is None:
        _refuse_shards(checkpoints)
        series = _with_inferred_steps(checkpoints)
        if series.times is None:
            _refuse_doubles(checkpoints)
        return replace(series, notes=notes + series.notes)
    steps = [check_count(step, "a step", least=0) for step in steps]
    series = Series(checkpoints, steps, steps, notes=notes)
    check_pairing(series, steps, "steps", risky=steps == sorted(steps))
    if not _all_differ(steps):
        raise ValueError("two of the steps are the same; give each checkpoint its own")
    return series


def check_pairing(series: Series, values: Sequence[Any], what: str, risky: bool) -> None:
    """Values go with the checkpoints in the order given, and a shell sorts 1000 before 500.

    `risky` says that the values look as if they were meant for the numeric order.
    """
    paths = [saved.path for saved in series.checkpoints]
    if len(values) != len(paths):
        problem = f"there are {len(values)} {what} for {len(paths)} checkpoints ({some(paths)})"
        raise ValueError(f"{problem}; give one for each")
    by_alphabet = [str(path) for path in paths] == sorted(map(str, paths))
    if risky and by_alphabet and paths != sorted(paths, key=names.in_numeric_order):
        raise ValueError(
            f"the checkpoints are in alphabetical order ({some(paths, 3)}), so the {what} may not "
            "be in theirs; put the glob in quotes, which gives numeric order"
        )


def _refuse_shards(checkpoints: list[LazyCheckpoint]) -> None:
    seen: dict[str, LazyCheckpoint] = {}
    for saved in checkpoints:
        if (other := seen.setdefault(_SHARD.sub("", str(saved.path)), saved)) is not saved:
            problem = f"{other.path} and {saved.path} seem to be parts of one checkpoint"
            fix = "give the checkpoints' folders or, if each file is a whole model, {}"
            raise ArgumentError(problem, fix, "steps")


def _refuse_doubles(checkpoints: list[LazyCheckpoint]) -> None:
    """Two saves of one step in one folder, as last.ckpt is of the newest."""
    stated = [saved for saved in checkpoints if (saved.epoch, saved.step) != (None, None)]
    if len({(saved.epoch, saved.step) for saved in stated}) == 1:
        return  # these are the results of different runs
    seen: dict[object, LazyCheckpoint] = {}
    for saved in stated:
        other = seen.setdefault((saved.path.parent, saved.epoch, saved.step), saved)
        if other is not saved:
            when = f"epoch {saved.epoch}" if saved.step is None else f"step {saved.step:,}"
            problem = f"{other.path} and {saved.path} are both of {when}"
            raise ArgumentError(problem, "leave one out or, if they differ, give {}", "steps")


def _is_numbered_by_accelerate(path: Path) -> bool:
    """Its automatic names count the saves."""
    named = re.search(r"/checkpoints/checkpoint_\d+$", path.absolute().as_posix())
    return bool(named) and any(path.glob("random_states_*.pkl"))


def _with_inferred_steps(checkpoints: list[LazyCheckpoint]) -> Series:
    """Tries the steps in the files, then those in the names, and then any count that orders."""
    columns = _numbers_in_names([saved.path for saved in checkpoints])
    stated: list[Any] = [saved.step for saved in checkpoints]
    epochs: list[Any] = [saved.epoch for saved in checkpoints]
    if None in epochs:
        epochs = next((c for word, c in columns.items() if re.fullmatch(_EPOCH, word)), epochs)
    if _count_up(stated, epochs):
        return Series(checkpoints, stated, stated)
    named = _steps_in_names(columns, epochs)
    if named and _count_up(named, epochs):
        if max(named) > MAX_STEPS:
            return Series(checkpoints, None, named, "the names' numbers are too large for steps")
        if _is_numbered_by_accelerate(checkpoints[0].path):
            return Series(checkpoints, None, named, "Accelerate's names count the saves")
        note = "The steps are from the names. If those count epochs or saves, give the true ones."
        return Series(checkpoints, named, named, notes=[note])
    if _all_differ(epochs):
        return Series(checkpoints, None, epochs, "the checkpoints count epochs, not steps")
    for steps in filter(None, (stated, named)):
        pairs = list(zip(epochs, steps, strict=True))
        if None not in steps + epochs and _all_differ(pairs):
            return Series(checkpoints, None, pairs, "their count restarts in each epoch")
    why = "no unique step could be inferred for each checkpoint"
    return Series(checkpoints, None, None, why)


def _steps_in_names(columns: dict[str, list[int]], epochs: list[Any]) -> list[int] | None:
    """The numbers that are called steps, or else the only ones that could be."""
    found = [column for word, column in columns.items() if re.fullmatch(_STEP, word)] or [
        column
        for word, column in columns.items()
        if _all_differ(column)
        and not re.fullmatch(f"{_NOT_A_STEP}|{_EPOCH}", word)
        and epochs not in (column, [count - 1 for count in column])
    ]
    return found[0] if len(found) == 1 else None


def _numbers_in_names(paths: list[Path]) -> dict[str, list[int]]:
    """By the word before them, the numbers that every name has and that are not all the same."""
    parts = [path.absolute().parts for path in paths]
    common = Path(os.path.commonpath([path.absolute() for path in paths]))
    shared = min(len(common.parts), len(parts[0]) - 1)
    found = [names.numbers("/".join(own[shared:])) for own in parts]
    columns: dict[str, Any] = {word: [each.get(word) for each in found] for word in found[0]}
    return {word: c for word, c in columns.items() if None not in c and len(set(c)) > 1}


def _count_up(steps: list[Any], epochs: list[Any]) -> bool:
    """Whether they are steps of the run, and do not restart with each epoch."""
    if not _all_differ(steps):
        return False
    by_step = [epoch for _, epoch in sorted(zip(steps, epochs, strict=True))]
    return None in epochs or all(a <= b for a, b in pairwise(by_step))


def _all_differ(counts: list[Any]) -> bool:
    return None not in counts and len(set(counts)) == len(counts)
