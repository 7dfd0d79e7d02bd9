"""The `average` command: choosing an average of checkpoints, writing it, and saying what it is."""

import math
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ema
from ema.checkpoints import ArgumentError
from ema.posthoc import CheckpointAverage, search
from trainer import console
from trainer.errors import Interrupted, UserError, as_config_error
from trainer.runs import run_checkpoints
from trainer.runs.score_command import ScoreCommand

Candidates = dict[str, dict[str, Any]]
"""By name, the keywords of `ema.average_checkpoints` that choose an average."""
Plan = Callable[..., CheckpointAverage]
"""`ema.average_checkpoints` with its sources filled in. It reads no tensor yet."""

_SCHEDULES = {"decay": ema.Constant, "sigma_rel": ema.Power, "half_life": ema.HalfLife}
_FILES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def plan_for(sources: list[str], steps: list[int] | None) -> Plan:
    paths, reader = run_checkpoints.expanded(sources), cache(run_checkpoints.read)
    return partial(ema.average_checkpoints, paths, steps=steps, reader=reader)


def scheduled(values: Mapping[str, list[float]], last: int | None) -> Candidates:
    """The averages for these values of `decay`, `sigma_rel` and `half_life`."""
    found = {}
    for kind, listed in values.items():
        for value in listed:
            name = f"{kind} {value:.12g}"
            if kind == "half_life":
                name = f"half-life {value:.12g} steps"
            with as_config_error(f"--{kind.replace('_', '-')}"):
                found[name] = {"schedule": _SCHEDULES[kind](value), "last": last}
    return found


def unscheduled(
    last: int | None, anneal: str | None, coefficients: list[float] | None = None
) -> Candidates:
    """The one average that needs no steps."""
    name = "the mean"
    if coefficients:
        name = "the blend"
    elif anneal:
        name = f"{anneal} annealing"
    if last:
        name = "the last checkpoint" if last == 1 else f"{name} of the last {last}"
    return {name: {"last": last, "anneal": anneal, "coefficients": coefficients}}


def to_score(plan: Plan, asked: Candidates, last: int | None, anneal: str | None) -> Candidates:
    """The last checkpoint, and either what was asked for or a few lengths."""
    every = plan(last=last)
    run_checkpoints.refuse_damage(every.paths)
    candidates = unscheduled(1, None)
    if asked:
        return candidates | asked
    if every.steps and not anneal and len(every.paths) > 2:
        candidates |= scheduled({"decay": search.decays_for_checkpoints(every.steps)}, last)
    else:
        for count in search.counts_for_checkpoints(len(every.paths)):
            candidates |= unscheduled(count, anneal)
    return candidates | unscheduled(last, anneal)


def best(plan: Plan, candidates: Candidates, command: ScoreCommand, output: Path) -> str:
    """The winner's name. Each candidate is written beside `output`, scored, and deleted."""

    def score(average: CheckpointAverage) -> search.Trial:
        with TemporaryDirectory(".partial", ".", output.parent) as aside:
            path = Path(aside, output.name).absolute()
            with warnings.catch_warnings(action="ignore"):  # the table shows the error
                _save(average, path)
            return search.Trial(command(path), average.error)

    def progress(done: int, name: str, trial: search.Trial) -> None:
        console.say(f"{done}/{len(candidates)}  {name}: {trial.score:.6g}")

    output.parent.mkdir(parents=True, exist_ok=True)
    # All are planned first, so that a refusal comes before any score.
    planned = {name: plan(**keywords) for name, keywords in candidates.items()}
    table = search.search(planned, score, progress)
    if all(math.isnan(trial.score or 0) for trial in table.values()):
        raise UserError("--score printed nan for every candidate; check the command")
    winner = str(search.winner(table, str(command.direction)))
    rows = [
        [name, f"{trial.error:.4f}", f"{trial.score:.6g}", "<- selected" if name == winner else ""]
        for name, trial in table.items()
    ]
    better = f"score ({'lower' if command.direction == 'min' else 'higher'} is better)"
    console.say(f"\n{console.table(['average', 'predicted error', better, ''], rows)}\n")
    return winner


def write(plan: Plan, name: str, keywords: Mapping[str, Any], output: Path) -> None:
    average = plan(**keywords)
    _print_coefficients(average)
    run_checkpoints.refuse_damage(average.paths)
    opening = _save(average, output)
    cause = "" if "schedule" in keywords else " (from rounding alone)"
    console.say(f"Predicted error: {average.error:.4f}{cause}")
    console.say(f"Wrote {name} to {output}")
    if opening:
        console.say(f"Open it with {opening.format(output)}")


@contextmanager
def as_a_command() -> Iterator[None]:
    """Errors name the command's flags, and SIGTERM unwinds, so that no partial output stays."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(number)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except ArgumentError as error:
        raise UserError(error.message(f"--{error.argument}")) from None
    except ValueError as error:
        raise UserError(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _save(average: CheckpointAverage, path: Path) -> str | None:
    """If it writes a library's folder, returns how to open that."""
    run = run_checkpoints.run_of(average.paths[-1])
    if run and path.suffix not in _FILES:
        return _export(average, run, path)
    with console.ProgressBar(0, unit="weight", scaled=True) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        average.save(path, progress)
    return None


def _export(average: CheckpointAverage, folder: Path, path: Path) -> str:
    """A library's folder is written by that library, so this builds the run's model."""
    from trainer.runs.export import write_folder  # here, as these take long to import
    from trainer.runs.weights import Weights
    from trainer.store.run import Run

    run = Run(folder)
    weights = Weights(run, run.config())
    state = weights.exported(weights.read("raw")[2] | average.weights)
    return write_folder(weights, state, path.resolve(), dtype=None, merge=False, origin={})


def _print_coefficients(average: CheckpointAverage) -> None:
    steps = [f"{step:,}" for step in average.steps or []] or ["unknown"] * len(average.paths)
    columns = map(str, average.paths), steps, (f"{value:.4f}" for value in average.coefficients)
    rows = [[*row, ""] for row in zip(*columns, strict=True)]
    console.say(f"{console.table(['checkpoint', 'step', 'coefficient', ''], rows)}\n")
    for note in average.notes:
        console.say(note)
