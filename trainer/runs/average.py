"""The `average` command: choosing an average of checkpoints, writing it, and saying what it is."""

import itertools
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import ema
from ema.checkpoints import ArgumentError
from ema.posthoc import CheckpointAverage, candidates, search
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


def plan_for(sources: list[str], **keywords: Any) -> Plan:
    reader = cache(run_checkpoints.read)
    return partial(ema.average_checkpoints, sources, reader=reader, **keywords)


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


def last_weights(every: CheckpointAverage) -> Candidates:
    if every.snapshot_steps:
        return {"the last weights": {"schedule": ema.Constant(0)}}
    return unscheduled(1, None)


def grid_for(every: CheckpointAverage, anneal: str | None) -> list[Candidates]:
    """For each end, oldest first, the averages from the raw weights to the plain mean."""
    if every.snapshot_steps:
        rows = candidates.of_recording(every.snapshot_steps)
        return [{n: {"schedule": c.schedule, "until": c.step} for n, c in r.items()} for r in rows]
    return [_ending_at(every, n, anneal) for n in range(1, len(every.paths) + 1)]


def _ending_at(every: CheckpointAverage, count: int, anneal: str | None) -> Candidates:
    """The averages of the first `count` checkpoints."""
    row, end = unscheduled(1, None), every.paths[count - 1]
    if every.steps and not anneal and count > 2:
        row |= scheduled({"decay": candidates.decays_for_checkpoints(every.steps[:count])}, count)
    else:
        for last in candidates.counts_for_checkpoints(count):
            row |= unscheduled(last, anneal)
    if count > 1:
        row |= {name: k | {"last": count} for name, k in unscheduled(None, anneal).items()}
    if count < len(every.paths):
        place = f"step {every.steps[count - 1]}" if every.steps else str(end)
        first, *others = row
        names = {first: place} | {name: f"{name} until {place}" for name in others}
        row = {names[name]: keywords for name, keywords in row.items()}
    return {name: keywords | {"until": end} for name, keywords in row.items()}


def write_best(plan: Plan, grid: list[Candidates], judge: Judge, output: Path, asked: bool) -> None:
    """The last row starts with the last weights. If the user `asked` for it, all of it is tried."""
    keywords = {name: each for row in grid for name, each in row.items()}
    names, done = list(map(list, grid)), itertools.count(1)
    total = len(keywords) if asked else search.size(names, {})

    def planned(name: str) -> CheckpointAverage:
        with warnings.catch_warnings(action="ignore"):  # only the winner's matter
            average = plan(**keywords[name])
        return average if asked else average.without_target()

    def score(name: str) -> search.Trial:
        trial = judge.score(name, planned(name))
        console.say(f"{next(done)}/{total}  {name}: {trial.score:.6g}")
        return trial

    for name in names[-1] if asked else names[-1][-1:]:  # so that a refusal comes before any score
        planned(name).check()
    table = {name: score(name) for name in (names[-1] if asked else names[-1][:1])}
    if not asked:
        table = search.explore(names, score, judge.direction, table)
    winner = search.winner(table, judge.direction)
    chosen = plan(**keywords[winner]) if asked else planned(winner)
    said = judge.deliver(table, winner)
    in_order = {name: table[name] for name in keywords if name in table}
    console.say(judges.table_of(in_order, judge, {winner: "<- selected"}))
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
