"""One run, from claiming its folder to its report."""

import math
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer import console
from trainer.config.schema import Config, InEpochs, flatten
from trainer.errors import Diverged, Interrupted, UserError, blaming
from trainer.parallel import ranks
from trainer.parallel.runtime import Runtime, determinism
from trainer.runs import auto, initial
from trainer.store import plots, splits, trackers
from trainer.store.checkpoints import Checkpoints, load_own, load_shared
from trainer.store.claim import Origin, claimed
from trainer.store.loggers import Loggers, Tracker
from trainer.store.run import Run
from trainer.store.tensorboard import VALIDATION_CURVES
from trainer.train import advice, loop
from trainer.train.build import Prepared, build, prepare
from trainer.train.monitor import Monitor
from trainer.train.signals import StopRequests
from trainer.train.state import AUTO, TrainState

_STATUSES = {None: "finished", Interrupted: "interrupted", KeyboardInterrupt: "interrupted"}


def count_epochs(run: Run, config: Config) -> tuple[Config, Prepared | None]:
    """The settings with every length in steps, and the task if that had to be asked."""
    if not isinstance(config, InEpochs):
        return config, None
    with console.short_warnings():
        prepared = prepare(config, run, Runtime(config.train))
    if not (samples := prepared.task.epoch_size()):
        raise UserError(f"{type(prepared.task).__name__} has no epochs; give every length in steps")
    steps_per_epoch = math.ceil(samples / (config.train.batch_size * config.train.accumulate))
    return config.in_steps(steps_per_epoch), prepared


def execute(
    run: Run,
    config: Config,
    origin: Origin,
    sweep: Path | None = None,
    chose_decay: bool = False,
    prepared: Prepared | None = None,
) -> float:
    """Start a run or go on with it, and return the best validation metric.

    Args:
        origin: how it was launched, for run.json; None for the `resume` command.
        sweep: the folder of the sweep that it is a job of.
        chose_decay: whether the user set `ema.decay`, and so expects it to matter.
        prepared: what `count_epochs` built.
    """
    with (
        console.short_warnings(),
        determinism(config.train.deterministic),
        claimed(run, config, origin, keep=bool(sweep)) as finished,
    ):
        checkpoints, stops = Checkpoints(run), StopRequests()
        if finished and (origin is not None or not checkpoints.newest_is_damaged()):
            summary = run.summary()
            longer = f"; to go on: {run.command('resume')} train.steps=N"
            early = summary["step"] < config.train.steps  # then the report says how to go on
            console.say(f"{run} has finished already{'' if early else longer}")
        else:
            tracking = trackers.find(config.loggers)
            latest = checkpoints.latest(resuming=True)
            fresh = latest is None
            load_initial = initial.load if fresh and config.train.init_from else None
            state = build(config, run, fresh, prepared, load_initial)
            log_lengths = _restore(state, run, latest)
            advice.announce(state, run, chose_decay)
            summary = _train(state, checkpoints, tracking, log_lengths, stops)
        _report(run, config, summary, sweep)
        if sweep:
            stops.honour_late()
    return summary["best"]["value"] if summary["best"] else math.nan


def _restore(state: TrainState, run: Run, latest: Path | None) -> dict[str, int]:
    """Returns how long the log files were at the checkpoint."""
    if latest is None:
        if run.rows():
            console.say(f"{run} has no checkpoint, so it starts over")
        ranks.on_main(lambda: shutil.rmtree(run.path / "snapshots", ignore_errors=True))
        return {}
    parameters = dict(state.model.named_parameters(remove_duplicate=False))
    shared = load_shared(latest, parameters, resuming=True)
    state.load(shared, load_own(latest))
    console.say(f"Resuming {run} from step {state.progress.step}")
    return shared["logs"]


def _train(
    state: TrainState,
    checkpoints: Checkpoints,
    tracking: list[Tracker],
    lengths: dict[str, int],
    stops: StopRequests,
) -> dict[str, Any]:
    """Returns the summary."""
    run, task = checkpoints.run, state.task
    with stops, ExitStack() as stack:
        ranks.on_main(lambda: run.save_config(state.config))
        part, metadata = state.needs.averaged_part, task.export_metadata()
        ranks.on_main(lambda: run.save_model_card(state.facts, part, metadata))
        ranks.on_main(lambda: splits.save(run, state.records))
        loggers = Loggers(run, _settings(state, run), tracking, state.progress.step, lengths)
        stack.push(lambda failure, *_: loggers.close(_STATUSES.get(failure, "failed")))
        monitor = Monitor(state, checkpoints, loggers)
        stack.enter_context(_saying_what_is_kept(monitor, run))
        stack.enter_context(monitor.bar)
        batches = task.batches()
        stack.callback(getattr(batches, "close", lambda: None))  # ends loader workers

        monitor.write_summary("running")
        loop.train(state, monitor, _blamed(batches), stops)
        if state.recorder:
            state.recorder.snapshot()
        monitor.score_best()
        found = {AUTO: auto.search(monitor, stops)} if state.config.ema.search else {}
        delivered = monitor.delivered()
        ranks.on_main(lambda: plots.draw_run(run, task.metric, task.metric_baselines, delivered))
        last = {"selected": monitor.leader(), "metrics": monitor.metrics}
        return monitor.write_summary("finished", delivered=delivered, **last, **found)


def _blamed(batches: Iterator[Any]) -> Iterator[Any]:
    """Some faults of the data show only when it is put into batches."""
    with blaming("task", ValueError):
        yield from batches


def _settings(state: TrainState, run: Run) -> dict[str, dict[str, Any]]:
    """For the loggers, by weights. An average's decay is its cap or, if it has none, its last."""
    shared = run.origin()["choices"] | flatten(state.config.plain())
    last = max(1, int(state.config.train.steps / state.steps_per_update))
    shared = {key: value for key, value in shared.items() if key not in ("ema.decay", "loggers")}
    decays = {
        name: {"ema.decay": getattr(s, "decay", s(last))} for name, s in state.schedules.items()
    }
    names = state.names + [AUTO] * state.config.ema.search
    return {name: shared | {"ema.weights": name} | decays.get(name, {}) for name in names}


def _report(run: Run, config: Config, summary: dict[str, Any], sweep: Path | None) -> None:
    console.say(f"\n{_table(summary)}\n")
    if (best := summary["best"]) and (run.path / "checkpoints" / best["file"]).exists():
        score = f"val {summary['metric']} {console.number(best['value'])}"
        console.say(
            f"export gives {best['weights']} at step {best['step']}, the best, with {score}"
        )
    if winner := summary.get(AUTO):
        console.say(f"auto is {winner}, the best of the averages in {run}/posthoc.png")
    if summary["step"] < config.train.steps:
        waited = f"train.patience={config.train.patience} evaluations without a new best"
        console.say(f"Stopped early at step {summary['step']}, after {waited}")
        console.say(f"To go on: {run.command('resume')} train.patience=N")
    if summary["skipped"]:
        console.say(f"Steps skipped for a non-finite loss or gradient: {summary['skipped']}")
    logs = "outputs" if Path(str(run)).parts[:1] == ("outputs",) else str(run)
    # From a sweep's own folder, TensorBoard names each run by what varies.
    console.say(f"Run:     {run}\nCurves:  tensorboard --logdir {shlex.quote(str(sweep or logs))}")
    console.say(f"         then open {VALIDATION_CURVES}")
    for picture in sorted((run.path / summary["selected"]).glob("*.png")):
        console.say(f"Picture: {run}/{summary['selected']}/{picture.name}, of the last step")
    if (run.path / "snapshots").exists() and not config.ema.search:
        console.say(f"Decays:  {run.command('posthoc')}")


def _table(summary: dict[str, Any]) -> str:
    """The last step's weights, and the best ones if they are earlier."""
    metrics, step = summary["metrics"], summary["step"]
    rows = [{"weights": name, "step": step, **scores} for name, scores in metrics.items()]
    best = summary.get("delivered") or summary["best"] or {}  # older runs did not score it on test
    same = (row for row in rows if best.get("step") == step and row["weights"] == best["weights"])
    if not (selected := next(same, None)) and "test" in best:
        rows.append(selected := best)
    return console.metrics_table(rows, selected)


@contextmanager
def _saying_what_is_kept(monitor: Monitor, run: Run) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        with suppress(OSError):
            monitor.write_summary("interrupted")
        console.say(f"Stopped after step {monitor.saved_step}. To go on: {run.command('resume')}")
        raise
    except (UserError, OSError) as error:
        kept = f"The checkpoint of step {monitor.saved_step} is intact."
        if isinstance(error, OSError):
            kept += f" Once that is fixed: {run.command('resume')}"
        kept = kept if monitor.saved_step else "There is no checkpoint yet."
        kind = Diverged if isinstance(error, Diverged) else UserError
        raise kind(f"{error}. {kept}") from error
