"""One run, from claiming its folder to its report."""

import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tasks import Task
from trainer import console
from trainer.config.schema import Config, InEpochs, flatten
from trainer.errors import Diverged, Interrupted, UserError, as_config_error
from trainer.parallel import ranks
from trainer.parallel.runtime import Runtime, determinism
from trainer.runs import auto, initial
from trainer.store import plots, provenance, splits, trackers
from trainer.store.checkpoints import Checkpoints, load_own, load_shared
from trainer.store.claim import Origin, claimed
from trainer.store.loggers import Loggers
from trainer.store.run import Run
from trainer.store.trackers import Tracker
from trainer.train import advice, ending, loop, report
from trainer.train.build import Prepared, build, prepare
from trainer.train.monitor import Monitor
from trainer.train.signals import StopRequests
from trainer.train.state import AUTO, TrainState
from trainer.train.step import FirstBatchFailed

_STATUSES = {None: "finished", Interrupted: "interrupted", KeyboardInterrupt: "interrupted"}


def count_epochs(run: Run, config: Config) -> tuple[Config, Prepared | None]:
    """The settings with every length in steps, and the task if it was built to count them."""
    if not isinstance(config, InEpochs):
        return config, None
    with console.short_warnings():
        prepared = prepare(config, run, Runtime(config.train))
    if not (samples := prepared.task.epoch_size()):
        raise UserError(f"{type(prepared.task).__name__} has no epochs; give every length in steps")
    steps_per_epoch = math.ceil(samples / config.train.samples_per_step)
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
            report.finished_already(run, summary, config.train.steps)
        else:
            tracking = trackers.find(config.loggers)
            latest = checkpoints.latest(resuming=True)
            fresh = latest is None
            load_initial = initial.load if fresh and config.train.init_from else None
            state = build(config, run, fresh, prepared, load_initial)
            log_lengths = _restore(state, run, latest)
            advice.announce(state, run, chose_decay)
            summary = _train(config, state, checkpoints, tracking, log_lengths, stops)
        report.show(run, summary, config.train, config.ema.search, sweep)
        if sweep:
            stops.honour_in_sweep()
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
    config: Config,
    state: TrainState,
    checkpoints: Checkpoints,
    tracking: list[Tracker],
    lengths: dict[str, int],
    stops: StopRequests,
) -> dict[str, Any]:
    """Returns the summary."""
    run, task = checkpoints.run, state.task
    with stops, ExitStack() as stack:
        ranks.on_main(lambda: run.save_config(config))
        if not state.progress.step:
            ranks.on_main(lambda: provenance.add_packages(run))
        part, metadata = state.needs.averaged_part, task.export_metadata()
        ranks.on_main(lambda: run.save_model_card(state.facts, part, metadata))
        ranks.on_main(lambda: splits.save(run, state.records))
        settings = _logged_settings(config, state, run)
        loggers = Loggers(run, settings, tracking, state.progress.step, lengths)
        stack.push(lambda failure, *_: loggers.close(_STATUSES.get(failure, "failed")))
        monitor = Monitor(state, config.checkpoint, checkpoints, loggers)
        stack.enter_context(_naming_last_checkpoint(monitor, run))
        stack.enter_context(monitor.bar)
        batches = task.batches()
        stack.callback(getattr(batches, "close", lambda: None))  # ends loader workers

        monitor.write_summary("running")
        try:
            loop.train(state, monitor, _reporting_bad_data(batches), stops)
        except FirstBatchFailed as error:
            raise _unsuitable_model(config, task, error) from error.__cause__
        if state.averaging.recorder:
            state.averaging.recorder.snapshot()
        found = auto.search(monitor, stops, config) if config.ema.search else None
        results = ending.results(monitor, found)
        ranks.on_main(lambda: plots.draw_run(run, task.metric, task.metric_baselines, results))
        return monitor.write_summary("finished", **results)


def _reporting_bad_data(batches: Iterator[Any]) -> Iterator[Any]:
    """Some faults of the data show only when it is put into batches."""
    with as_config_error("task", ValueError):
        yield from batches


def _unsuitable_model(config: Config, task: Task, error: FirstBatchFailed) -> UserError:
    fix = "choose a model that suits this task and its data"
    if "image_size" in config.task:
        fix += ", or set task.image_size"
    return UserError(
        f"the model {config.model['_target_']} fails on the first batch of the task "
        f"{type(task).__name__}: {error}; {fix}"
    )


def _logged_settings(config: Config, state: TrainState, run: Run) -> dict[str, dict[str, Any]]:
    """The settings that the loggers show for raw and for each average."""
    shared = run.origin()["choices"] | flatten(config.plain())
    shared = {key: value for key, value in shared.items() if key not in ("ema.decay", "loggers")}
    names, averaging = [*state.names, AUTO] if config.ema.search else state.names, state.averaging
    settings = {name: shared | {"ema.weights": name} for name in names}
    updates = max(1, int(config.train.steps / averaging.steps_per_update))
    for name in settings.keys() & averaging.schedules.keys():
        schedule = averaging.schedules[name]
        # Its cap or, if it has none, its last decay.
        settings[name]["ema.decay"] = getattr(schedule, "decay", schedule(updates))
    return settings


@contextmanager
def _naming_last_checkpoint(monitor: Monitor, run: Run) -> Iterator[None]:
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
