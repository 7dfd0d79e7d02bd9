"""Scoring candidate averages, and writing the one that wins."""

import math
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from ema.files import scratch_beside
from ema.posthoc import CheckpointAverage, search
from trainer import console
from trainer.errors import UserError
from trainer.runs.score_command import ScoreCommand

Save = Callable[[CheckpointAverage, Path], list[str]]
"""Writes an average, and returns what there is to say of the output."""


class Judge(Protocol):
    @property
    def metric(self) -> str: ...

    @property
    def direction(self) -> str:
        """Known once a candidate has been scored."""

    def score(self, name: str, average: CheckpointAverage) -> search.Trial: ...

    def deliver(self, table: Mapping[str, search.Trial], name: str) -> list[str]:
        """Writes the winner, and returns what there is to say of it."""


class CommandJudge:
    """Each candidate is written beside the output for the user's command. The best so far stays."""

    def __init__(self, command: ScoreCommand, save: Save, output: Path, scratch: Path) -> None:
        self._command, self._save, self._output, self._scratch = command, save, output, scratch
        self._table: dict[str, search.Trial] = {}
        self._said: list[str] = []
        self._warnings: list[warnings.WarningMessage] = []

    @property
    def metric(self) -> str:
        return self._command.name or "score"

    @property
    def direction(self) -> str:
        return str(self._command.direction)

    def score(self, name: str, average: CheckpointAverage) -> search.Trial:
        candidate, best = self._scratch / "candidate", self._scratch / "best"
        with warnings.catch_warnings(record=True, action="always") as caught:
            said = self._save(average, candidate / self._output.name)
        score = self._command(candidate / self._output.name)
        self._table[name] = search.Trial(score, average.error if average.has_target else math.nan)
        if search.winner(self._table, self.direction) == name:
            shutil.rmtree(best, ignore_errors=True)
            candidate.rename(best)
            self._said, self._warnings = [*average.notes, *said], caught
        shutil.rmtree(candidate, ignore_errors=True)
        return self._table[name]

    def deliver(self, table: Mapping[str, search.Trial], name: str) -> list[str]:
        scores = {str(trial.score) for trial in table.values()}
        if len(scores) == 1 and len(table) > 1:
            raise UserError(
                f"--score printed {scores.pop()} for every candidate; check that it loads the "
                "model from {}, and that the score is what it prints last"
            )
        for warning in self._warnings:
            console.warn(str(warning.message))
        (self._scratch / "best" / self._output.name).replace(self._output)
        return self._said


@contextmanager
def by_command(command: ScoreCommand, save: Save, output: Path) -> Iterator[Judge]:
    with scratch_beside(output) as scratch:
        yield CommandJudge(command, save, output, scratch)


def table_of(table: Mapping[str, search.Trial], judge: Judge, marks: Mapping[str, str]) -> str:
    """A candidate that stands for no schedule has no error to predict."""
    better = f"{judge.metric} ({'lower' if judge.direction == 'min' else 'higher'} is better)"
    columns = {"average": list(table)}
    errors = ["-" if math.isnan(trial.error) else f"{trial.error:.4f}" for trial in table.values()]
    if set(errors) != {"-"}:
        columns["predicted error"] = errors
    columns[better] = [f"{trial.score:.6g}" for trial in table.values()]
    columns[""] = [marks.get(name, "") for name in table]
    return f"\n{console.table(list(columns), [*map(list, zip(*columns.values(), strict=True))])}\n"
