"""Searching a recording with the live model, which ends up holding the winner."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from ema import ranks
from ema.posthoc import candidates, intervals, scoring, search
from ema.posthoc.auto_recorder import HELD, AutoRecorder, Raw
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
    optimizers: Sequence[Any] = ()


def select(recorder: AutoRecorder, judge: Judge) -> Selection:
    """The model holds the raw weights before, and again after an error. Every rank must call it."""
    if judge.direction not in ("min", "max"):
        raise ValueError(f"direction is {judge.direction!r}; use 'min' or 'max'")
    with scoring.evaluation_weights(judge.optimizers):
        steps, raws = recorder.finish()
        try:
            return _Search(recorder, judge, steps, raws).run()
        except BaseException:
            recorder.restore()
            raise


class _Search:
    def __init__(
        self, recorder: AutoRecorder, judge: Judge, steps: list[int], raws: dict[str, Raw]
    ) -> None:
        self._recorder, self._judge, self._raws = recorder, judge, raws
        self._grid = candidates.of_recording(steps)
        self._averages = {name: each for row in self._grid for name, each in row.items()}

    def run(self) -> Selection:
        direction = self._judge.direction
        table = {name: self._trial(name) for name in self._raws}
        rivals = dict.fromkeys([RAW, search.winner(table, direction)])
        # Before the search, so that a fault in `test` costs no time.
        measured = {name: self._measure(name) for name in rivals}
        table = search.explore(list(map(list, self._grid)), self._trial, direction, table)
        if all(math.isnan(trial.score) for trial in table.values()):
            raise ValueError("the score is NaN for all weights; check it on the raw model")
        ours = self._measure(winner := search.winner(table, direction))
        minus = {name: scoring.difference(ours, theirs) for name, theirs in measured.items()}
        rows = {name: trial.details for name, trial in table.items()}
        verdict = "\n".join(self._verdict(winner, rows, minus))
        return Selection(winner, rows[winner].step, minus[RAW], rows, verdict)

    def _trial(self, name: str) -> search.Trial:
        step, length = self._load(name)
        score = scoring.value(ranks.gather(self._judge.score()))
        return search.Trial(score, details=Row(step, length, score))

    def _measure(self, name: str) -> scoring.Score:
        """Leaves these weights in the model."""
        judge = self._judge
        self._load(name)
        if judge.test and self._recorder.has_buffers:
            judge.score()  # it may recompute BatchNorm's statistics
        return ranks.gather((judge.test or judge.itemised or judge.score)())

    def _load(self, name: str) -> tuple[int, float]:
        """Returns their step and their averaging length."""
        recorder, weights = self._recorder, dict[str, Tensor]()
        if raw := self._raws.get(name):
            recorder.load_file(raw.file)
            return raw.step, 0.0

        def rebuild() -> Rebuilt:
            with warnings.catch_warnings(action="ignore"):  # a candidate is scored as it is
                rebuilt = reconstruct(recorder.folder, *self._averages[name])
            weights.update(rebuilt.weights)
            return replace(rebuilt, weights={})

        rebuilt = ranks.on_first(rebuild)
        recorder.load(weights)
        return rebuilt.step, rebuilt.mean_age

    def _verdict(
        self, winner: str, rows: dict[str, Row], minus: dict[str, Difference]
    ) -> Iterator[str]:
        judge, step, last = self._judge, rows[winner].step, rows[RAW].step
        if HELD in rows:
            yield (
                f"No step was recorded here, so this searched the run in {self._recorder.folder}. "
                f"raw is its step {last:,}, and {HELD} is what the model held."
            )
        if len({row.score for row in rows.values()}) == 1:
            same = f"All weights have the same score, {rows[RAW].score:.6g}"
            yield f"{same}, so the raw ones stay; check that it scores the model that was trained."
            return
        if winner in self._raws:
            kept = "what it held" if winner == HELD else f"the raw weights of step {step:,}"
            yield f"No average is better on validation, so the model has {kept}."
            return
        yield f"The model holds {winner}."
        if step < last and len(minus) == 1:
            early = f"It ends at step {step:,} of {last:,}"
            yield f"{early}, so stopping early may be a part of its gain."
        if not judge.test:
            yield "It was chosen on the data that judges it, which overstates its gain."
        data = "test" if judge.test else "validation"
        for name, difference in minus.items():
            theirs = name if name in (RAW, HELD) else f"raw's best step ({rows[name].step:,})"
            yield intervals.sentence(
                winner, theirs, judge.metric, difference, judge.direction, data
            )
