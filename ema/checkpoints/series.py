"""The checkpoints to average: one run's in time, or the ingredients of a soup."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from ema.checkpoints import finding, lineage, lora, names, stamps, timing
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.finding import Source
from ema.checks import check_count, some

Reader = Callable[[Path], LazyCheckpoint]

_SHARD = re.compile(r"(consolidated\.|rank[-_]?|shard[-_]?)\d+|\d+-of-\d+")
_VERSION = re.compile(r"-v\d+(?=\.\w+$)")  # what Lightning adds to a name that is taken


@dataclass
class Series:
    """Checkpoints in the order in which they were given or found."""

    checkpoints: list[LazyCheckpoint]
    steps: list[int] | None = None
    times: list[Any] | None = None
    """What orders them. The ingredients of a soup have no order but the given one."""
    why_no_steps: str = "the checkpoints are of different runs"
    notes: list[str] = field(default_factory=list)

    def oldest_first(self) -> list[int]:
        places = range(len(self.checkpoints))
        return sorted(places, key=self.times.__getitem__) if self.times else list(places)

    def only(self, places: Sequence[int]) -> "Series":
        def chosen(values: Any) -> Any:
            return values and [values[place] for place in places]

        parts = {name: chosen(getattr(self, name)) for name in ("checkpoints", "steps", "times")}
        return replace(self, **parts)


def find(sources: list[Source], steps: Sequence[int] | None, reader: Reader) -> Series:
    notes: list[str] = []
    paths = finding.checkpoints(sources, notes)
    if runs := [path for path in paths if len(paths) > 1 and finding.is_run(path)]:
        notes.append(f"Of each of these runs, the newest checkpoint is taken: {some(runs)}.")
    checkpoints = [_newest(p, reader) if p in runs else stamps.opened(reader, p) for p in paths]
    if steps is None:
        with stamps.unchanged(checkpoints):
            return _with_inferred_steps(checkpoints, notes)
    steps = [check_count(step, "a step", least=0) for step in steps]
    series = Series(checkpoints, steps, steps, notes=notes)
    check_pairing(series, steps, "steps", risky=steps == sorted(steps))
    if len(set(steps)) < len(steps):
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


def _newest(run: Path, reader: Reader) -> LazyCheckpoint:
    own = find([run], None, reader)
    if own.times is None and len(own.checkpoints) > 1:
        problem = f"{run} holds several checkpoints, and {own.why_no_steps}"
        raise ValueError(f"{problem}; name one of them, such as {own.checkpoints[-1].path}")
    return own.checkpoints[own.oldest_first()[-1]]


def _with_inferred_steps(checkpoints: list[LazyCheckpoint], notes: list[str]) -> Series:
    _refuse_shards(checkpoints)
    if timing.are_named_as_runs([saved.path for saved in checkpoints]):
        return Series(checkpoints, notes=notes)
    checkpoints = _each_save_once(checkpoints, notes)
    if len(checkpoints) == 1:
        return Series(checkpoints, notes=notes)
    _refuse_two_of_one_step(checkpoints)
    found = timing.infer(checkpoints)
    notes += filter(None, [found.note])
    series = Series(checkpoints, found.steps, found.times, found.why_no_steps, notes)
    if series.times:
        _refuse_a_second_run(series.only(series.oldest_first()).checkpoints)
    return series


def _each_save_once(checkpoints: list[LazyCheckpoint], notes: list[str]) -> list[LazyCheckpoint]:
    kept: list[LazyCheckpoint] = []
    for saved in checkpoints:
        if not any(lineage.are_one_save(saved, other) for other in kept):
            kept.append(saved)
    if again := [saved.path.name for saved in checkpoints if saved not in kept]:
        notes.append(f"Left out, as second saves of one step: {some(again)}.")
    return kept


def _refuse_shards(checkpoints: list[LazyCheckpoint]) -> None:
    seen: dict[str, LazyCheckpoint] = {}
    for saved in checkpoints:
        if lora.pairs(saved.weights):  # a rank in its name is LoRA's
            continue
        if (other := seen.setdefault(_SHARD.sub("", str(saved.path)), saved)) is not saved:
            problem = f"{other.path} and {saved.path} seem to be parts of one checkpoint"
            fix = "give the checkpoints' folders or, if each file is a whole model, {}"
            raise ArgumentError(problem, fix, "steps")


def _refuse_two_of_one_step(checkpoints: list[LazyCheckpoint]) -> None:
    """Ingredients may well end at the same step, but the saves of one run differ in theirs."""
    for one, other in combinations(checkpoints, 2):
        if not names.numbers(one.path.name) and not names.numbers(other.path.name):
            continue
        unversioned = {_VERSION.sub("", str(saved.path)) for saved in (one, other)}
        is_again = len(unversioned) == 1 and timing.is_named_by_count(one.path.name)
        at_once = one.step is not None and (one.epoch, one.step) == (other.epoch, other.step)
        if is_again or (at_once and any(saved.step != one.step for saved in checkpoints)):
            problem = f"{one.path} and {other.path} are of one step, but their weights differ"
            fix = "give one run's checkpoints or, if all are of one run, give {}"
            raise ArgumentError(f"{problem}, as those of two runs do", fix, "steps")


def _refuse_a_second_run(run: list[LazyCheckpoint]) -> None:
    if not (found := lineage.first_of_another_run(run)):
        return
    place, sign = found
    newer = max(run[:place], run[place:], key=lambda part: max(saved.written for saved in part))
    listed = shlex.join(str(saved.path) for saved in newer)
    raise ArgumentError(
        f"{run[place - 1].path} and {run[place].path} are of different runs ({sign})",
        f"give one run's checkpoints, such as {listed} or, if all are of one run, give {{}}",
        "steps",
    )
