"""The averages that are rebuilt from a run's snapshots, and the record of a search among them."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

import ema
from ema.schedules import Schedule, encode
from tasks import Task
from trainer.config.schema import Ema
from trainer.errors import blaming
from trainer.store import plots, search_plot
from trainer.store.run import Run
from trainer.train.averaging import decay_schedule
from trainer.train.frozen_base import resolved

Row = dict[str, Any]
NAME = re.compile(r"posthoc-(ema|power)-(.+)")

_WIDTHS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_DECAYS = tuple(round(1 - rate / 10**power, 9) for power in range(1, 8) for rate in (1, 0.3))


def schedules(
    settings: Ema, step: int, decays: Sequence[float] = (), widths: Sequence[float] = ()
) -> dict[str, Schedule]:
    """By name. Without values, a grid of every length that fits into the run."""
    if not decays and not widths:
        decays, widths = [decay for decay in _DECAYS if 1 / (1 - decay) <= step], _WIDTHS
    found = {}
    for flag, kind, values in (("--decay", "ema", decays), ("--sigma-rel", "power", widths)):
        for value in sorted(values):
            with blaming(flag):
                found[f"posthoc-{kind}-{value:.12g}"] = schedule(settings, kind, value)
    return found


def schedule(settings: Ema, kind: str, value: float) -> Schedule:
    if kind == "power":
        return ema.Power(value)
    return decay_schedule(settings, ema.Constant(value).decay)


def rebuild(
    run: Run, schedule: Schedule, step: int | None, fresh_model: Callable[[], nn.Module]
) -> ema.posthoc.Rebuilt:
    """Without the frozen base. The model is only asked for if a part of that has changed."""

    def resolve(reference: str) -> Tensor:
        return resolved(reference, dict(fresh_model().named_parameters(remove_duplicate=False)))

    with blaming("posthoc"), warnings.catch_warnings(action="ignore"):  # `reliable` tells
        return ema.posthoc.reconstruct(run.path / "snapshots", schedule, step, resolve=resolve)


def row(name: str, schedule: Schedule, rebuilt: ema.posthoc.Rebuilt, val: dict[str, float]) -> Row:
    fit = {"length": rebuilt.mean_age, "error": rebuilt.error, "reliable": rebuilt.reliable}
    return {"weights": name, "schedule": encode(schedule), **fit, "val": val}


def raw_row(step: int, val: dict[str, float]) -> Row:
    return row("raw", ema.Constant(0), ema.posthoc.Rebuilt({}, 0.0, step, mean_age=0.0), val)


def save(
    run: Run, task: Task, step: int, rows: list[Row], winner: str, test: dict[str, float]
) -> None:
    results = {"version": 1, "step": step, "metric": task.metric, "selected": winner, "test": test}
    run.write_json("posthoc.json", results | {"results": rows})
    search_plot.log(run, rows)
    metrics = plots.panel_metrics(test, task.metric, task.metric_baselines)
    search_plot.draw(run, rows, metrics, winner)
