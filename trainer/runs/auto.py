"""`ema.search`: when a run ends, the best weights that it can give become "auto"."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from torch import nn

import ema
from ema.posthoc import candidates
from ema.posthoc.candidates import Candidate
from ema.posthoc.search import winner
from trainer import console
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.parallel.sharding import from_main
from trainer.runs import snapshots
from trainer.runs.search import Metrics, evaluated_trial, explore, save
from trainer.runs.weights import Weights
from trainer.store.metrics import figures
from trainer.train import gains
from trainer.train.monitor import Monitor
from trainer.train.signals import StopRequests
from trainer.train.state import AUTO, RAW, load_into


def search(monitor: Monitor, stops: StopRequests, config: Config) -> str:
    """Returns the name of the weights that won. The raw weights are only in the checkpoint then."""
    state, run = monitor.state, monitor.checkpoints.run
    step, task = state.progress.step, state.task
    # With the facts at hand no task is built, which would need the other ranks.
    fresh_model = cache(partial(Weights(run, config).new_model, state.facts))

    def evaluate(candidate: Candidate) -> tuple[ema.posthoc.Rebuilt, Metrics]:
        if stop := state.runtime.highest(max(stops.pending, default=0)):
            stops.honour(stop)
        return _load(monitor, fresh_model, candidate), monitor.evaluator.score("val")

    monitor.bar.close()
    logged = {(r["weights"], r["step"]): r for r in ranks.on_main(run.rows) if r["split"] == "val"}
    kept, table = {}, {}
    # These come first, so that no tie goes to the last raw weights, which may have no file.
    for best in filter(None, (state.progress.best, state.progress.best_of.get(RAW))):
        name, end = best["weights"], best["step"]
        val = figures(logged.get((name, end), {task.metric: best["value"]}))
        label = RAW if (name, end) == (RAW, step) else candidates.at(name, end)
        kept[label], table[label] = best, evaluated_trial(end, val, task.metric)
    table[RAW] = evaluated_trial(step, monitor.metrics[RAW]["val"], task.metric)
    grid = ranks.on_main(lambda: snapshots.grid(run))
    table = explore(grid, evaluate, task, table)
    while (found := winner(table, task.direction)) in kept:
        try:
            monitor.load_best(kept[found])
            break
        except UserError as error:
            console.warn(f"{error}, so {found} cannot win")
            del kept[found], table[found]
    else:
        _load(monitor, fresh_model, next(row[found] for row in grid if found in row))
    monitor.add_final(AUTO, table[found].details["val"])
    minus_raw = gains.differences(monitor.tested[AUTO], monitor.tested[RAW], task)
    test = monitor.metrics[AUTO]["test"]
    ranks.on_main(lambda: save(run, task, step, table, found, test, minus_raw))
    return found


def _load(
    monitor: Monitor, fresh_model: Callable[[], nn.Module], candidate: Candidate
) -> ema.posthoc.Rebuilt:
    """Put this average into the model. Only rank 0 has the snapshots."""
    model, weights = monitor.state.model, {}

    def rebuild() -> ema.posthoc.Rebuilt:
        rebuilt = snapshots.rebuild(monitor.checkpoints.run, *candidate, fresh_model)
        weights.update(rebuilt.weights)
        return replace(rebuilt, weights={})

    rebuilt = ranks.on_main(rebuild)
    own = ema.unwrapped_state_dict(model)
    base = {name: own.pop(name) for name in rebuilt.references}  # the model still holds it
    load_into(model, base | from_main(weights, like=own))
    monitor.calibrate()
    return rebuilt
