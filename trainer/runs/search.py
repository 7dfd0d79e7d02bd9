"""Searching a run's snapshots for the best average: the `posthoc` command, and its record."""

from collections.abc import Callable, Mapping
from typing import Any

import ema
from ema.posthoc.search import Trial, search, winner
from ema.schedules import Schedule, encode
from tasks import Task
from trainer import console
from trainer.config.schema import Config
from trainer.runs import snapshots
from trainer.runs.weights import Weights
from trainer.store import plots, search_plot
from trainer.store.run import Run
from trainer.train.state import RAW

Metrics = dict[str, float]
Table = dict[str, Trial]
"""A trial's `details` have its `schedule`, its averaging `length` and its `val` metrics."""


def posthoc(run: Run, config: Config, decays: list[float], widths: list[float]) -> None:
    weights = Weights(run, config)
    newest, task = weights.rebuild(ema.Constant(0)), weights.evaluator.task
    step, (raw_step, raw) = newest.step, weights.newest_raw(newest)
    if raw_step != step:
        problem = f"the last snapshot is of step {step}, so the averages end there"
        console.warn(f"{problem}; the raw weights are of step {raw_step}")

    def evaluate(schedule: Schedule) -> tuple[ema.posthoc.Rebuilt, Metrics]:
        rebuilt = weights.rebuild(schedule, step)
        return rebuilt, weights.score(weights.finished(rebuilt.weights), "val")["val"]

    schedules = snapshots.candidates(config.ema, step, decays, widths)
    table = {RAW: raw_trial(weights.score(raw, "val")["val"], task.metric)}
    table |= score_averages(schedules, evaluate, task.metric)
    best, state = winner(table, task.direction) or RAW, raw
    if best != RAW:
        state = weights.finished(weights.rebuild(schedules[best], step).weights)
    test = weights.score(state, "test")["test"]
    _print(table, best, test, raw_step if best == RAW else step)
    if active := run.active_average():
        console.say(
            f"Training read {active}. These are other averages of the weights that it led to, and "
            "do not tell which decay would train best; that takes a run for each."
        )
    try:
        save(run, task, step, table, best, test)
    except OSError as error:
        console.warn(f"the table is not saved in {run} ({error.strerror})")
        return
    console.say(f"Plot:    {run}/posthoc.png")
    console.say(f"Export:  {run.command('export')} --weights posthoc -o model.safetensors")


def score_averages(
    schedules: Mapping[str, Schedule],
    evaluate: Callable[[Schedule], tuple[ema.posthoc.Rebuilt, Metrics | None]],
    metric: str,
) -> Table:
    """`evaluate` rebuilds an average, and gives its validation metrics unless it skips it."""

    def score(schedule: Schedule) -> Trial:
        rebuilt, val = evaluate(schedule)
        details = {"schedule": encode(schedule), "length": rebuilt.mean_age, "val": val}
        return Trial(val[metric] if val else None, rebuilt.error, rebuilt.reliable, details)

    def progress(done: int, name: str, trial: Trial) -> None:
        bar.update()
        if trial.score is None:
            bar.note(done, f"{name}: cannot be rebuilt")
        else:
            bar.note(done, f"{name}: val {metric} {console.number(trial.score)}")

    with console.ProgressBar(len(schedules), unit="average") as bar:
        return search(schedules, score, progress)


def raw_trial(val: Metrics, metric: str) -> Trial:
    details = {"schedule": encode(ema.Constant(0)), "length": 0.0, "val": val}
    return Trial(val[metric], details=details)


def save(run: Run, task: Task, step: int, table: Table, best: str, test: Metrics) -> None:
    """Writes posthoc.json, its picture and its curves for TensorBoard."""
    rows = [_row(name, trial) for name, trial in table.items() if trial.score is not None]
    results = {"version": 1, "step": step, "metric": task.metric, "selected": best, "test": test}
    run.write_json("posthoc.json", results | {"results": rows})
    search_plot.log(run, rows)
    metrics = plots.panel_metrics(test, task.metric, task.metric_baselines)
    search_plot.draw(run, rows, metrics, best)


def _row(name: str, trial: Trial) -> dict[str, Any]:
    details = trial.details
    fit = {"length": details["length"], "error": trial.error, "reliable": trial.eligible}
    return {"weights": name, "schedule": details["schedule"], **fit, "val": details["val"]}


def _print(table: Table, best: str, test: Metrics, step: int) -> None:
    rows = []
    for name, trial in table.items():
        note = "<- selected" if name == best else ""
        if not trial.eligible:
            note = "cannot be rebuilt"
        fit = f"{trial.details['length']:,.0f}", f"{trial.error:.4f}"
        rows.append([name, *fit, *map(console.number, trial.details["val"].values()), note])
    header = ["weights", "length", "predicted error", *(f"val {name}" for name in test), ""]
    scores = ", ".join(f"{name} {console.number(value)}" for name, value in test.items())
    console.say(f"\n{console.table(header, rows)}\n")
    console.say(f"{best} at step {step} on test: {scores}")
