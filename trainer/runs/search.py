"""Searching a run's snapshots for the best average: the `posthoc` command, and its record."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ema
from ema.posthoc import candidates, intervals, search
from ema.posthoc.candidates import Candidate
from ema.posthoc.search import Trial
from ema.schedules import encode
from tasks import Task
from trainer import console
from trainer.config.schema import Config
from trainer.runs import snapshots
from trainer.runs.weights import State, Weights
from trainer.store import search_plot
from trainer.store.run import Run
from trainer.train import gains
from trainer.train.evaluation import plain
from trainer.train.state import AUTO, RAW

VERSION = 2  # of posthoc.json

Metrics = dict[str, float]
Table = dict[str, Trial]
"""A trial's `details` have its `schedule`, `step`, averaging `length` and `val` metrics."""
Evaluate = Callable[[Candidate], tuple[ema.posthoc.Rebuilt, Metrics]]


def posthoc(run: Run, config: Config, decays: list[float], widths: list[float]) -> None:
    weights = Weights(run, config)
    newest, task = weights.rebuild(ema.Constant(0)), weights.evaluator.task
    step, (raw_step, raw) = newest.step, weights.newest_raw(newest)
    if raw_step != step:
        problem = f"the last snapshot is of step {step}, so the averages end there"
        console.warn(f"{problem}; the raw weights are of step {raw_step}")

    def evaluate(candidate: Candidate) -> tuple[ema.posthoc.Rebuilt, Metrics]:
        rebuilt = weights.rebuild(*candidate)
        return rebuilt, weights.score(weights.finished(rebuilt.weights), "val")["val"]

    asked = snapshots.asked_for(config.ema, step, decays, widths)
    evaluated = {RAW: (raw_step, raw)} | ({} if asked else _best_evaluated(weights, raw_step))
    table = {
        name: evaluated_trial(end, weights.score(state, "val")["val"], task.metric)
        for name, (end, state) in evaluated.items()
    }
    grid = [asked] if asked else snapshots.grid(run)
    table = explore(grid, evaluate, task, table, exhaustive=bool(asked))
    if (best := search.winner(table, task.direction)) in evaluated:
        state = evaluated[best][1]
    else:
        candidate = next(row[best] for row in grid if best in row)
        state = weights.finished(weights.rebuild(*candidate).weights)
    test = weights.measure(state, "test")
    minus_raw = gains.differences(test, test if best == RAW else weights.measure(raw, "test"), task)
    _print(table, best, test)
    if best != RAW:
        difference = gains.from_json(minus_raw[task.metric])
        console.say(intervals.sentence(best, RAW, task.metric, difference, task.direction))
    else:
        console.say("No average beat the raw weights on validation.")
    if active := run.active_average():
        console.say(
            f"Training read {active}. These are other averages of the weights that it led to, and "
            "do not tell which decay would train best; that takes a run for each."
        )
    try:
        save(run, task, step, table, best, plain(test), minus_raw)
    except OSError as error:
        console.warn(f"the table is not saved in {run} ({error.strerror})")
        return
    console.say(f"Plot:    {run}/posthoc.png")
    console.say(f"Export:  {run.command('export')} --weights posthoc -o model.safetensors")


def _best_evaluated(weights: Weights, last: int) -> dict[str, tuple[int, State]]:
    """Raw's best weights and the best of all, with their steps, as far as the run has kept them."""
    summary, found = weights.run.summary(), {}
    bests = filter(None, (summary.get("best"), *summary.get("best_of", {}).values()))
    searched = AUTO if weights.config.ema.search else None  # this search finds that again
    kept = {best["weights"]: best for best in bests if best["weights"] != searched}
    table = {name: Trial(best["value"]) for name, best in kept.items()}
    leader = search.ranked(table, summary.get("direction", "min"))[:1]
    for name in (name for name in kept if name in (RAW, *leader)):
        end, file = kept[name]["step"], weights.run.path / "checkpoints" / kept[name]["file"]
        if file.exists() and (name, end) != (RAW, last):
            found[candidates.at(name, end)] = weights.read(f"best:{name}")[1:]
    return found


def explore(
    grid: Sequence[Mapping[str, Candidate]],
    evaluate: Evaluate,
    task: Task,
    known: Table,
    exhaustive: bool = False,
) -> Table:
    """`evaluate` rebuilds an average, and gives its validation metrics."""
    every, names = {n: each for row in grid for n, each in row.items()}, list(map(list, grid))
    done = list(known)

    def score(name: str) -> Trial:
        rebuilt, val = evaluate(every[name])
        done.append(name)
        bar.update()
        bar.note(len(done), f"{name}: val {task.metric} {console.number(val[task.metric])}")
        details: dict[str, Any] = {"schedule": encode(every[name].schedule), "step": rebuilt.step}
        details |= {"length": rebuilt.mean_age, "val": val}
        return Trial(val[task.metric], rebuilt.error, details)

    total = len(known) + len(every) if exhaustive else search.size(names, known)
    with console.ProgressBar(total, len(known), unit="candidate") as bar:
        if exhaustive:
            return known | {name: score(name) for name in every}
        return search.explore(names, score, task.direction, known)


def evaluated_trial(step: int, val: Metrics, metric: str) -> Trial:
    """Of weights that the run had, and that need not be rebuilt."""
    return Trial(val[metric], details={"schedule": None, "step": step, "length": None, "val": val})


def save(
    run: Run,
    task: Task,
    step: int,
    table: Table,
    best: str,
    test: Metrics,
    minus_raw: gains.Differences,
) -> None:
    """Writes posthoc.json, its picture and its curves for TensorBoard."""
    rows = [_row(name, trial) for name, trial in table.items()]
    results = {"version": VERSION, "step": step, "metric": task.metric, "selected": best}
    run.write_json(
        "posthoc.json", results | {"test": test, "minus_raw": minus_raw, "results": rows}
    )
    search_plot.log(run, rows, best)
    search_plot.draw(run, rows, task.metric, task.direction, best)


def _row(name: str, trial: Trial) -> dict[str, Any]:
    fit = {"error": trial.error, "reliable": trial.error <= ema.posthoc.MAX_ERROR}
    return {"weights": name, **trial.details, **fit}


def _print(table: Table, best: str, test: Mapping[str, float]) -> None:
    rows = []
    order = sorted(table.items(), key=lambda i: (i[1].details["step"], i[1].details["length"] or 0))
    for name, trial in order:
        details, notes = trial.details, ["<- selected"] if name == best else []
        if trial.error > ema.posthoc.MAX_ERROR:
            notes.append("approximate")
        fit = ["-", "-"]
        if details["length"] is not None:
            fit = [f"{details['length']:,.0f}", f"{trial.error:.4f}"]
        scores = map(console.number, details["val"].values())
        rows.append([name, str(details["step"]), *fit, *scores, ", ".join(notes)])
    header = ["weights", "step", "length", "predicted error", *(f"val {name}" for name in test), ""]
    on_test = ", ".join(f"{name} {console.number(value)}" for name, value in test.items())
    console.say(f"\n{console.table(header, rows)}\n")
    console.say(
        f"{candidates.split(best)[0]} at step {table[best].details['step']} on test: {on_test}"
    )
