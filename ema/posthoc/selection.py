"""Searching a recording with the live model, which ends up holding the winner."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from ema import ranks
from ema.posthoc import candidates, intervals, scoring, search
from ema.posthoc.auto_recorder import AutoRecorder
from ema.posthoc.candidates import RAW
from ema.posthoc.intervals import Difference
from ema.posthoc.rebuild import Rebuilt, reconstruct
from ema.posthoc.scoring import Part


class Row(NamedTuple):
    """One candidate: where it ends, its averaging length in steps, and its score."""

    step: int
    length: float
    score: float


@dataclass(frozen=True)
class Selection:
    """What `Auto.select` found. Printing it gives the table and the verdict.

    Example::

        result = auto.select(validation_losses, test=test_losses)
        print(result.name, result.step, result.minus_raw.low, result.minus_raw.high)
    """

    name: str
    """The winner, such as "power-0.1", "mean@800" for an average that ends early, or "raw"."""
    step: int
    """The step at which it ends."""
    minus_raw: Difference
    """Its score minus the last raw weights', as `mean`, `low` and `high`."""
    table: Mapping[str, Row]
    """Each candidate's `step`, `length` and validation `score`, by name."""
    verdict: str
    """Whether the gain is real, in words."""

    def __str__(self) -> str:
        width = max(map(len, [*self.table, "weights"]))
        lines = [f"{'weights':{width}} {'ends at':>10} {'length':>10} {'score':>12}"]
        for name, row in sorted(self.table.items(), key=lambda item: item[1][:2]):
            line = f"{name:{width}} {row.step:10,} {row.length:10,.0f} {row.score:12.6g}"
            lines.append(f"{line}  <- selected" if name == self.name else line)
        return "\n".join([*lines, "", self.verdict])


@dataclass
class Judge:
    """Scores whatever the model holds."""

    score: Callable[[], Part]
    """On validation."""
    direction: str
    metric: str = "score"
    test: Callable[[], Part] | None = None
    itemised: Callable[[], Part] | None = None
    """For the verdict, the validation score with its samples, if `score` saves itself that work."""


def select(recorder: AutoRecorder, judge: Judge) -> Selection:
    """The model holds the raw weights before, and again after an error. Every rank must call it."""
    if judge.direction not in ("min", "max"):
        raise ValueError(f"direction is {judge.direction!r}; use 'min' or 'max'")
    steps = recorder.finish()
    try:
        return _Search(recorder, judge, steps).run()
    except BaseException:
        recorder.restore()
        raise


class _Search:
    def __init__(self, recorder: AutoRecorder, judge: Judge, steps: list[int]) -> None:
        self._recorder, self._judge, self._last = recorder, judge, steps[-1]
        self._grid = candidates.of_recording(steps)
        self._averages = {name: each for row in self._grid for name, each in row.items()}
        self._best_raw = recorder.best_raw_step()

    def run(self) -> Selection:
        judge, raws = self._judge, [RAW]
        if self._best_raw not in (None, self._last):
            raws.append(candidates.at(RAW, self._best_raw or 0))
        table = {name: self._trial(name) for name in raws}
        best_raw = search.winner(table, judge.direction)
        # Before the search, so that a fault in `test` costs no time.
        measured = {name: self._measure(name) for name in dict.fromkeys([RAW, best_raw])}
        table = search.explore(list(map(list, self._grid)), self._trial, judge.direction, table)
        if all(math.isnan(trial.score) for trial in table.values()):
            raise ValueError("the score is NaN for all weights; check it on the raw model")
        winner = search.winner(table, judge.direction)
        measured[winner] = self._measure(winner)
        minus = {name: scoring.difference(measured[winner], measured[name]) for name in measured}
        rows = {name: trial.details for name, trial in table.items()}
        verdict = self._verdict(winner, rows, minus, best_raw)
        return Selection(winner, rows[winner].step, minus[RAW], rows, verdict)

    def _trial(self, name: str) -> search.Trial:
        step, length = self._load(name)
        score = scoring.value(scoring.gathered(self._judge.score()))
        return search.Trial(score, details=Row(step, length, score))

    def _measure(self, name: str) -> scoring.Score:
        """Leaves these weights in the model."""
        judge = self._judge
        self._load(name)
        if judge.test and self._recorder.has_buffers:
            judge.score()  # it may recompute BatchNorm's statistics
        return scoring.gathered((judge.test or judge.itemised or judge.score)())

    def _load(self, name: str) -> tuple[int, float]:
        """Returns their step and their averaging length."""
        recorder, weights = self._recorder, dict[str, Tensor]()
        if name == RAW:
            recorder.restore()
            return self._last, 0.0
        if name not in self._averages:
            recorder.load_best_raw()
            return self._best_raw or 0, 0.0

        def rebuild() -> Rebuilt:
            with warnings.catch_warnings(action="ignore"):  # a candidate is scored as it is
                rebuilt = reconstruct(recorder.folder, *self._averages[name])
            weights.update(rebuilt.weights)
            return replace(rebuilt, weights={})

        rebuilt = ranks.on_first(rebuild)
        recorder.load(weights)
        return rebuilt.step, rebuilt.mean_age

    def _verdict(
        self, winner: str, rows: dict[str, Row], minus: dict[str, Difference], best_raw: str
    ) -> str:
        judge, step = self._judge, rows[winner].step
        if len(rows) > 1 and len({row.score for row in rows.values()}) == 1:
            same = f"All weights have the same score, {rows[RAW].score:.6g}"
            return f"{same}, so the raw ones stay; check that it scores the model that was trained."
        if winner == best_raw:
            kept = f"the model holds the raw weights of step {step:,}"
            return f"No average is better on validation, so {kept}."
        lines = [f"The model holds {winner}."]
        if step < self._last and self._best_raw is None:
            early = f"It ends at step {step:,} of {self._last:,}"
            lines.append(f"{early}, so stopping early may be a part of its gain.")
        if not judge.test:
            lines.append("It was chosen on the data that judges it, which overstates its gain.")
        data = "test" if judge.test else "validation"
        for name in dict.fromkeys([RAW, best_raw]):
            theirs = RAW if name == RAW else f"raw's best step ({rows[name].step:,})"
            lines.append(
                intervals.sentence(winner, theirs, judge.metric, minus[name], judge.direction, data)
            )
        return "\n".join(lines)
