"""`ema.search`: when a run ends, the best average that its snapshots can give becomes "auto"."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from torch import nn

import ema
from ema.posthoc.search import winner
from ema.schedules import Schedule
from trainer import console
from trainer.config.schema import Config
from trainer.parallel import ranks
from trainer.parallel.sharding import from_main
from trainer.runs import snapshots
from trainer.runs.search import Metrics, raw_trial, save, score_averages
from trainer.runs.weights import Weights
from trainer.train.monitor import Monitor
from trainer.train.signals import StopRequests
from trainer.train.state import AUTO, RAW, load_into


def search(monitor: Monitor, stops: StopRequests, config: Config) -> str | None:
    """Returns the name of the average that won. The raw weights are only in the checkpoint then."""
    state, run = monitor.state, monitor.checkpoints.run
    step, task = state.progress.step, state.task
    # With the facts at hand no task is built, which would need the other ranks.
    fresh_model = cache(partial(Weights(run, config).new_model, state.facts))

    def evaluate(schedule: Schedule) -> tuple[ema.posthoc.Rebuilt, Metrics | None]:
        if stop := state.runtime.highest(max(stops.pending, default=0)):
            stops.honour(stop)
        rebuilt = _load(monitor, fresh_model, schedule)
        return rebuilt, monitor.evaluator.score("val") if rebuilt.reliable else None

    monitor.bar.close()
    schedules = snapshots.candidates(config.ema, step)
    averages = score_averages(schedules, evaluate, task.metric)
    if (found := winner(averages, task.direction)) is None:
        console.warn(
            "no average can be rebuilt from these snapshots; use ema.snapshot_dtype=float32"
        )
        return None
    _load(monitor, fresh_model, schedules[found])
    monitor.add_final(AUTO, averages[found].details["val"])
    # posthoc.json selects as the `posthoc` command does, among the raw weights too.
    table = {RAW: raw_trial(monitor.metrics[RAW]["val"], task.metric)} | averages
    best = winner(table, task.direction) or RAW
    test = monitor.metrics[RAW if best == RAW else AUTO]["test"]
    ranks.on_main(lambda: save(run, task, step, table, best, test))
    return found


def _load(
    monitor: Monitor, fresh_model: Callable[[], nn.Module], schedule: Schedule
) -> ema.posthoc.Rebuilt:
    """Put this average into the model, if it is reliable. Only rank 0 has the snapshots."""
    model, weights = monitor.state.model, {}

    def rebuild() -> ema.posthoc.Rebuilt:
        rebuilt = snapshots.rebuild(monitor.checkpoints.run, schedule, None, fresh_model)
        weights.update(rebuilt.weights)
        return replace(rebuilt, weights={})

    if (rebuilt := ranks.on_main(rebuild)).reliable:
        own = ema.unwrapped_state_dict(model)
        base = {name: own.pop(name) for name in rebuilt.references}  # the model still holds it
        load_into(model, base | from_main(weights, like=own))
        monitor.calibrate()
    return rebuilt
