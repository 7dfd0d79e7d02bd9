"""The `average` command: choosing an average of checkpoints, writing it, and saying what it is."""

import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import ema
from ema.checkpoints import ArgumentError
from ema.posthoc import CheckpointAverage, search
from trainer import console
from trainer.errors import Interrupted, UserError, as_config_error
from trainer.runs import judges, run_checkpoints
from trainer.runs.judges import Judge
from trainer.store import outputs
from trainer.store.run import Run

Candidates = dict[str, dict[str, Any]]
"""By name, the keywords of `ema.average_checkpoints` that choose an average."""
Plan = Callable[..., CheckpointAverage]
"""`ema.average_checkpoints` with its sources filled in. It reads no tensor yet."""

_SCHEDULES = {"decay": ema.Constant, "sigma_rel": ema.Power, "half_life": ema.HalfLife}
_UNSCORED = "The model has not been run. Evaluate it before you use it, or let --score choose."


def plan_for(sources: list[str], steps: list[int] | None, weights: str | None) -> Plan:
    reader = cache(run_checkpoints.read)
    return partial(ema.average_checkpoints, sources, steps=steps, weights=weights, reader=reader)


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


def to_score(
    every: CheckpointAverage, asked: Candidates, last: int | None, anneal: str | None
) -> Candidates:
    """The last checkpoint, and either what was asked for or a few lengths."""
    if every.has_target and every.steps:  # only of snapshots is the plain mean a schedule
        decays = {"decay": search.decays_for_recording(every.steps[-1])}
        raw: Candidates = {"the last weights": {"schedule": ema.Constant(0)}}
        return raw | (asked or scheduled(decays, last) | unscheduled(last, anneal))
    candidates = unscheduled(1, None)
    if asked:
        return candidates | asked
    if every.steps and not anneal and len(every.paths) > 2:
        candidates |= scheduled({"decay": search.decays_for_checkpoints(every.steps)}, last)
    else:
        for count in search.counts_for_checkpoints(len(every.paths)):
            candidates |= unscheduled(count, anneal)
    return candidates | unscheduled(last, anneal)


def write_best(plan: Plan, candidates: Candidates, judge: Judge, output: Path) -> None:
    def progress(done: int, name: str, trial: search.Trial) -> None:
        console.say(f"{done}/{len(candidates)}  {name}: {trial.score:.6g}")

    def planned(name: str) -> CheckpointAverage:
        with warnings.catch_warnings(action="ignore"):  # only the winner's matter
            return plan(**candidates[name])

    # So that a refusal comes before any score. None is kept, as one of snapshots holds its weights.
    for name in candidates:
        planned(name).check()
    names = {name: name for name in candidates}
    table = search.search(names, lambda name: judge.score(name, planned(name)), progress)
    winner = str(search.winner(table, judge.direction))
    chosen = plan(**candidates[winner])
    said = judge.deliver(table, winner)
    console.say(judges.table_of(table, judge, {winner: "<- selected"}))
    _print_coefficients(chosen)
    console.say("\n".join([*said, f"Wrote {winner} to {output}"]))


def write(average: CheckpointAverage, name: str, output: Path) -> None:
    _print_coefficients(average)
    run_checkpoints.refuse_damage(average.paths)
    said = save(average, output, output)
    for note in average.notes:
        console.say(note)
    if average.has_target:
        console.say(f"Predicted error: {average.error:.4f}, as a distance from the true average")
    console.say("\n".join([f"Wrote {name} to {output}", *said, _UNSCORED]))


def save(average: CheckpointAverage, path: Path, final: Path) -> list[str]:
    """If it writes a library's folder, returns how to open that once it is at `final`."""
    run = run_checkpoints.run_of(average.paths[-1])
    if run and path.suffix not in outputs.FILES:
        return _export(average, Run(run), path, final)
    with console.ProgressBar(0, unit="weight", scaled=True) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        average.save(path, progress)
    return []


@contextmanager
def as_a_command() -> Iterator[None]:
    """Errors name the command's flags, and signals unwind, so that no partial output stays."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup, SIGHUP is ignored, and must stay so.
    ending = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in ending:
        signal.signal(number, stop)
    try:
        yield
    except ArgumentError as error:
        raise UserError(error.message(f"--{error.argument}")) from None
    except ValueError as error:
        raise UserError(str(error)) from None
    finally:
        for number in ending:
            signal.signal(number, signal.SIG_DFL)


def _export(average: CheckpointAverage, run: Run, path: Path, final: Path) -> list[str]:
    """A library's folder is written by that library, so this builds the run's model."""
    from trainer.runs import export  # here, as these take long to import
    from trainer.runs.weights import Weights

    weights = Weights(run, run.config())
    state = weights.exported(weights.read("raw")[2] | average.weights)
    return export.write(weights, state, path, {}, final)


def _print_coefficients(average: CheckpointAverage) -> None:
    columns = {"ingredient" if average.is_soup else "checkpoint": list(map(str, average.paths))}
    if not average.is_soup:
        unknown = ["unknown"] * len(average.paths)
        columns["step"] = [f"{step:,}" for step in average.steps or []] or unknown
    columns["coefficient"] = [f"{value:.4f}" for value in average.coefficients]
    rows = [[*row, ""] for row in zip(*columns.values(), strict=True)]
    console.say(f"{console.table([*columns, ''], rows)}\n")
