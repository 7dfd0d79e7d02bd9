"""The checkpoints to average: one run's in time, or the ingredients of a soup."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ema.checkpoints import finding, lineage, lora, names, stamps, timing
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.finding import Source
from ema.checks import check_count, some

Reader = Callable[[Path], LazyCheckpoint]

_SHARD = re.compile(r"(consolidated\.|rank[-_]?|shard[-_]?)\d+|\d+-of-\d+")


@dataclass
class Series:
    """Checkpoints in the order in which they were given or found."""

    checkpoints: list[LazyCheckpoint]
    steps: list[int] | None = None
    times: list[Any] | None = None
    """What orders them. The ingredients of a soup have no order but the given one."""
    why_no_steps: str = "the checkpoints are of different runs"
    notes: list[str] = field(default_factory=list)
    whole: list[LazyCheckpoint] = field(default_factory=list)
    """All that there were, before `only` chose some."""

    def __post_init__(self) -> None:
        self.whole = self.whole or self.checkpoints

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
        notes.append(
            f"Of each of these runs, the final or newest checkpoint is taken: {some(runs)}."
        )
    checkpoints = [_newest(p, reader) if p in runs else stamps.opened(reader, p) for p in paths]
    if steps is None:
        _refuse_shards(checkpoints)
        if len(sources) == 1:
            finding.refuse_several_kinds(sources[0], paths)
    with stamps.unchanged(checkpoints):
        if steps is None or len(steps) != len(checkpoints):
            checkpoints = _each_save_once(checkpoints, notes)
        if steps is None:
            is_soup = runs or len(checkpoints) < 2 or timing.are_named_as_runs(checkpoints)
            return Series(checkpoints, notes=notes) if is_soup else _of_one_run(checkpoints, notes)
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
    if final := finding.final_of(run):
        return stamps.opened(reader, final)
    own = find([run], None, reader)
    if own.times or len(own.checkpoints) == 1:
        return own.checkpoints[own.oldest_first()[-1]]
    example = own.checkpoints[-1].path
    if last := finding.called("last", example.parent):
        return stamps.opened(reader, last)
    problem = f"{run} holds several checkpoints, in no known order"
    raise ValueError(f"{problem}; name one of them, such as {example}")


def _of_one_run(checkpoints: list[LazyCheckpoint], notes: list[str]) -> Series:
    """If they prove to be of several, they are a soup, unless their names pass for one run's."""
    found = timing.infer(checkpoints)
    series = Series(checkpoints, found.steps, found.times, found.why_no_steps, notes)
    problem = _two_of_one_step(checkpoints)
    if series.times and not problem:
        problem = _a_second_run(series.only(series.oldest_first()).checkpoints)
    if not problem:
        notes += filter(None, [found.note])
        return series
    paths = [saved.path for saved in checkpoints]
    # A rate in a name may be that of the step, so the records must bear the names out.
    are_named_apart = len({timing.settings_in(path.name) for path in paths}) == len(paths)
    is_a_sweep = are_named_apart and lineage.is_each_of_its_own_run(checkpoints)
    if timing.count_saves(paths) and not is_a_sweep:
        known = f" ({' '.join(map(str, found.steps))})" if found.steps else ""
        problem += f"; name one run's checkpoints{_one_run_as_an_example(series)}"
        raise ArgumentError(problem, f"or, to average them all, give {{}}{known}", "steps")
    return Series(checkpoints, notes=notes)


def _each_save_once(checkpoints: list[LazyCheckpoint], notes: list[str]) -> list[LazyCheckpoint]:
    kept, again, by_time = [], [], defaultdict[object, list[LazyCheckpoint]](list)
    own_names = timing.own_names_of([saved.path for saved in checkpoints])
    originals = [
        saved
        for saved, name in zip(checkpoints, own_names, strict=True)
        if not finding.is_named_as_a_copy(name)
    ]
    for saved, name in zip(checkpoints, own_names, strict=True):
        time = ("epoch", saved.epoch) if saved.step is None else ("step", saved.step)
        twins = by_time[time]
        if time[1] is None:  # then only a name such as `final` suggests a second save
            twins = [] if saved in originals else originals
        if any(lineage.are_equal(saved, other) for other in twins):
            again.append(name)
        else:
            kept.append(saved)
            by_time[time].append(saved)
    if again:
        notes.append(f"Left out, as second saves of one step: {some(again)}.")
    return kept


def _refuse_shards(checkpoints: list[LazyCheckpoint]) -> None:
    seen: dict[str, LazyCheckpoint] = {}
    for saved in checkpoints:
        other = seen.setdefault(_SHARD.sub("", str(saved.path)), saved)
        if other is not saved and not lora.pairs(saved.weights):  # whose `rank` is no process
            problem = f"{other.path} and {saved.path} seem to be parts of one checkpoint"
            fix = "give the checkpoints' folders or, if each file is a whole model, {}"
            raise ArgumentError(problem, fix, "steps")


def _two_of_one_step(checkpoints: list[LazyCheckpoint]) -> str | None:
    """Ingredients may well end at the same step, but the saves of one run differ in theirs."""
    end_together = len({saved.step for saved in checkpoints}) == 1
    seen: dict[object, LazyCheckpoint] = {}
    for saved in checkpoints:
        keys: list[object] = []
        if saved.step is not None and not end_together:
            keys.append((saved.epoch, saved.step))
        if timing.is_named_by_count(saved.path.name):
            keys.append(names.unversioned(saved.path))
        for key in keys:
            if (other := seen.setdefault(key, saved)) is not saved:
                problem = f"{other.path} and {saved.path} are of one step, but their weights differ"
                return f"{problem}, as those of two runs do"
    return None


def _a_second_run(run: list[LazyCheckpoint]) -> str | None:
    if not (found := lineage.first_of_another_run(run)):
        return None
    place, sign = found
    return f"{run[place - 1].path} and {run[place].path} seem to be of different runs ({sign})"


def _one_run_as_an_example(series: Series) -> str:
    if series.times:
        mixed = series.only(series.oldest_first()).checkpoints
    elif all(saved.step is not None for saved in series.checkpoints):
        mixed = sorted(series.checkpoints, key=lambda saved: saved.step or 0)
    else:
        return ""
    paths = [str(saved.path) for saved in lineage.newest_run(mixed)]
    return f", such as {shlex.join(paths)}" if len(paths) > 1 else ""
