"""A run from its first step or last checkpoint to its report."""

import shutil
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from trainer import console, ranks
from trainer.config.schema import Config
from trainer.errors import Interrupted, UserError, blaming
from trainer.store import checkpoint, plots
from trainer.store.logs import Logs
from trainer.store.run import Run
from trainer.train import advice, build, loop
from trainer.train.journal import Journal
from trainer.train.signals import StopRequests
from trainer.train.state import Training


def train_and_report(run: Run, config: Config) -> dict[str, Any]:
    """Returns the summary."""
    checkpoints = checkpoint.Checkpoints(run)
    latest = checkpoints.latest(set_aside=True)
    training = build.build(config, run.path, fresh=latest is None)
    lengths = _restore(training, run, latest)
    origin, step = ranks.on_main(run.origin), training.tally.step
    _announce(training, run, origin)
    with ExitStack() as stack:
        stops = stack.enter_context(StopRequests())
        logs = stack.enter_context(closing(Logs(run, training.names, step, lengths)))
        journal = Journal(training, checkpoints, logs)
        stack.callback(journal.progress.close)
        batches = training.task.batches()
        stack.callback(getattr(batches, "close", lambda: None))  # ends loader workers
        try:
            journal.write_summary("running")
            ranks.on_main(lambda: run.save_config(config))
            if not step:
                logs.describe(config, origin["choices"], _nominal_decays(config))
            loop.train(training, journal, batches, stops)
            if training.recorder:
                training.recorder.snapshot()
            ranks.on_main(lambda: plots.draw_run(run, training.task.metric, journal.leader()))
            return journal.write_summary(
                "finished", selected=journal.leader(), metrics=journal.metrics
            )
        except Interrupted:
            journal.progress.close()
            with suppress(OSError):
                journal.write_summary("interrupted")
            console.say(
                f"Stopped after step {journal.saved_step}. To go on: {run.command('resume')}"
            )
            raise
        except OSError as error:
            raise UserError(
                f"{error}. {_kept(journal)} Once that is fixed: {run.command('resume')}"
            ) from error
        except UserError as error:
            raise UserError(f"{error}. {_kept(journal)}") from error


def _kept(journal: Journal) -> str:
    step = journal.saved_step
    return f"The checkpoint of step {step} is intact." if step else "There is no checkpoint yet."


def _restore(training: Training, run: Run, latest: Path | None) -> dict[str, int]:
    """Returns how long the log files were at the checkpoint."""
    if latest is None:
        if run.rows():
            console.say(f"{run} has no checkpoint, so it starts over")
        ranks.on_main(lambda: shutil.rmtree(run.path / "snapshots", ignore_errors=True))
        return {}
    parameters = dict(training.model.named_parameters(remove_duplicate=False))
    shared = checkpoint.load_shared(latest, parameters)
    training.load(shared, checkpoint.load_own(latest))
    console.say(f"Resuming {run} from step {training.tally.step}")
    return shared["logs"]


def _announce(training: Training, run: Run, origin: dict[str, Any]) -> None:
    config, runtime = training.config, training.runtime
    where = f"{ranks.WORLD_SIZE} {runtime.device.type} ranks ({runtime.parallel})"
    where = where if runtime.parallel else str(runtime.device)
    console.say(f"Training for {config.train.steps:,} steps on {where}: {run}")
    if training.averages:
        chosen = any(
            override.lstrip("+").startswith("ema.decay=") for override in origin["overrides"]
        )
        with blaming("ema.schedule"):
            advice.describe(config, build.schedules(config), training.averages.acts, chosen)
    if training.recorder:
        advice.describe_snapshots(config, training.model, run.path, training.tally.step)


def _nominal_decays(config: Config) -> dict[str, float]:
    """Each average's cap or, if it has none, its last decay."""
    schedules = build.schedules(config) if config.ema.strategy else {}
    return {name: getattr(s, "decay", s(config.train.steps)) for name, s in schedules.items()}
