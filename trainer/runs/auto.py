"""`ema.search`: when a run ends, the best average that its snapshots can give becomes "auto"."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from torch import nn

import ema
from ema.schedules import Schedule
from trainer import console
from trainer.config.schema import Config
from trainer.parallel import ranks
from trainer.parallel.sharding import from_main
from trainer.runs import grid
from trainer.runs.weights import Weights
from trainer.store.metrics import select
from trainer.train.monitor import Monitor
from trainer.train.signals import StopRequests
from trainer.train.state import AUTO, RAW, load_into


def search(monitor: Monitor, stops: StopRequests, config: Config) -> str | None:
    """Returns the name of the average that won. The raw weights are only in the checkpoint then."""
    state, run = monitor.state, monitor.checkpoints.run
    step, task = state.progress.step, state.task
    schedules = grid.schedules(config.ema, step)
    rows, scores = [grid.raw_row(step, monitor.metrics[RAW]["val"])], {}
    monitor.bar.close()
    # With the facts at hand no task is built, which would need the other ranks.
    fresh_model = cache(partial(Weights(run, config).new_model, state.facts))
    with console.ProgressBar(len(schedules), unit="average") as bar:
        for done, (name, schedule) in enumerate(schedules.items(), start=1):
            if stop := state.runtime.highest(max(stops.pending, default=0)):
                stops.honour(stop)
            if (rebuilt := _load(monitor, fresh_model, schedule)).reliable:
                rows.append(grid.row(name, schedule, rebuilt, monitor.evaluator.score("val")))
                scores[name] = rows[-1]["val"][task.metric]
                bar.note(done, f"{name}: val {task.metric} {console.number(scores[name])}")
            else:
                bar.note(done, f"{name}: cannot be rebuilt")
            bar.update()
    if not scores:
        console.warn(
            "no average can be rebuilt from these snapshots; use ema.snapshot_dtype=float32"
        )
        return None
    winner = select(scores, task.direction)
    _load(monitor, fresh_model, schedules[winner])
    monitor.add_final(AUTO, next(row["val"] for row in rows if row["weights"] == winner))
    pair = {RAW: RAW, winner: AUTO}
    best = select(
        {k: monitor.metrics[v]["val"][task.metric] for k, v in pair.items()}, task.direction
    )
    test = monitor.metrics[pair[best]]["test"]
    ranks.on_main(lambda: grid.save(run, task, step, rows, best, test))
    return winner


def _load(
    monitor: Monitor, fresh_model: Callable[[], nn.Module], schedule: Schedule
) -> ema.posthoc.Rebuilt:
    """Put this average into the model, if it is reliable. Only rank 0 has the snapshots."""
    model, weights = monitor.state.model, {}

    def rebuild() -> ema.posthoc.Rebuilt:
        rebuilt = grid.rebuild(monitor.checkpoints.run, schedule, None, fresh_model)
        weights.update(rebuilt.weights)
        return replace(rebuilt, weights={})

    if (rebuilt := ranks.on_main(rebuild)).reliable:
        own = ema.unwrapped_state_dict(model)
        base = {name: own.pop(name) for name in rebuilt.references}  # the model still holds it
        load_into(model, base | from_main(weights, like=own))
        monitor.calibrate()
    return rebuilt
