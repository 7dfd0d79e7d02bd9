"""Scoring a grid of rebuilt averages."""

from typing import Any

import ema
from ema.schedules import Schedule, encode
from trainer import console
from trainer.analysis import search_plot
from trainer.config.schema import Config
from trainer.errors import blaming
from trainer.store import plots
from trainer.store.metrics import select
from trainer.store.run import Run
from trainer.train.weights import Weights

_WIDTHS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_DECAYS = tuple(round(1 - rate / 10**power, 9) for power in range(1, 8) for rate in (1, 0.3))


def search(run: Run, config: Config, decays: list[float], widths: list[float]) -> None:
    weights = Weights(run, config)
    rebuilt, task = weights.rebuild(ema.Constant(0)), weights.evaluator.task
    step, (raw_step, raw) = rebuilt.step, weights.newest_raw(rebuilt)
    if raw_step != step:
        problem = f"the last snapshot is of step {step}, so the averages end there"
        console.warn(f"{problem}; the raw weights are of step {raw_step}")
    if not decays and not widths:
        decays, widths = [d for d in _DECAYS if 1 / (1 - d) <= step], list(_WIDTHS)
    schedules = {}
    for flag, kind, values in (("--decay", "ema", decays), ("--sigma-rel", "power", widths)):
        for name in (f"posthoc-{kind}-{value:.12g}" for value in sorted(values)):
            with blaming(flag):
                schedules[name] = weights.schedule_named(name)

    exact = ema.posthoc.Rebuilt(raw, error=0.0, step=raw_step, mean_age=0.0)
    rows = [_row("raw", ema.Constant(0), exact, weights.score(raw, "val"))]
    bar = console.ProgressBar(len(schedules), unit="average")
    for done, (name, schedule) in enumerate(schedules.items(), start=1):
        rebuilt = weights.rebuild(schedule, step)
        scores = weights.score(weights.finished(rebuilt.weights), "val")
        rows.append(_row(name, schedule, rebuilt, scores))
        bar.update()
        bar.note(done, f"{name}: val {task.metric} {console.number(scores['val'][task.metric])}")
    bar.close()

    eligible = {row["weights"]: row["val"][task.metric] for row in rows if row["reliable"]}
    winner = select(eligible, task.direction)
    state = raw
    if winner in schedules:
        state = weights.finished(weights.rebuild(schedules[winner], step).weights)
    test = weights.score(state, "test")["test"]
    _print(rows, winner, test, raw_step if winner == "raw" else step)
    if active := run.active_average():
        console.say(
            f"Training read {active}. These are other averages of the weights that it led to, and "
            "do not tell which decay would train best; that takes a run for each."
        )
    results = {"version": 1, "step": step, "metric": task.metric, "selected": winner, "test": test}
    try:
        run.write_json("posthoc.json", results | {"results": rows})
        search_plot.log(run, rows)
        metrics = plots.panel_metrics(test, task.metric, task.metric_baselines)
        search_plot.draw(run, rows, metrics, winner)
    except OSError as error:
        console.warn(f"the table is not saved in {run} ({error.strerror})")
        return
    console.say(f"Plot:    {run}/posthoc.png")
    console.say(f"Export:  {run.command('export')} --weights posthoc -o model.safetensors")


def _row(name: str, schedule: Schedule, rebuilt: Any, scores: dict[str, Any]) -> dict[str, Any]:
    fit = {"length": rebuilt.mean_age, "error": rebuilt.error, "reliable": rebuilt.reliable}
    return {"weights": name, "schedule": encode(schedule), **fit, **scores}


def _print(rows: list[dict[str, Any]], winner: str, test: dict[str, float], step: int) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        note = "<- selected" * (row["weights"] == winner)
        note = note if row["reliable"] else "cannot be rebuilt"
        fit = f"{row['length']:,.0f}", f"{row['error']:.4f}"
        return [row["weights"], *fit, *map(console.number, row["val"].values()), note]

    header = ["weights", "length", "predicted error", *(f"val {name}" for name in test), ""]
    scores = ", ".join(f"{name} {console.number(value)}" for name, value in test.items())
    console.say(f"\n{console.table(header, list(map(cells, rows)))}\n")
    console.say(f"{winner} at step {step} on test: {scores}")
