"""One job, from its settings to its returned metric."""

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainer import console, ranks
from trainer.cli import overrides, sources
from trainer.config.instantiate import locate
from trainer.config.paths import put_last
from trainer.config.schema import Config, from_hydra
from trainer.errors import UserError
from trainer.store.run import Run

LAUNCH_VARIABLE = "EMA_TRAINER_LAUNCH"

# On import, because a launcher's worker names the job's folder before it calls `run`.
OmegaConf.register_new_resolver("launch", lambda: os.environ[LAUNCH_VARIABLE], replace=True)
OmegaConf.register_new_resolver("slug", overrides.slug, replace=True)


class JobFailed(Exception):
    """A job of a sweep failed, and has said why."""


def module_folders() -> list[str]:
    """Where the user's own code may be: here, in --config-dir, or beside it."""
    users = os.environ.get(sources.USER_FOLDER_VARIABLE)
    return [str(Path.cwd()), *([users, str(Path(users).parent)] if users else [])]


def run(composed: DictConfig) -> float:
    hydra = HydraConfig.get()
    choices = {k: v for k, v in hydra.runtime.choices.items() if v and not k.startswith("hydra")}
    origin = {
        "overrides": list(hydra.overrides.task),
        "choices": choices,
        "folders": module_folders(),
    }
    folder = Run(Path(hydra.runtime.output_dir))
    put_last(*module_folders())
    if hydra.mode != RunMode.MULTIRUN:
        try:
            return execute(folder, from_hydra(composed, choices), origin)
        except (UserError, OSError) as error:
            if ranks.IS_MAIN:
                folder.discard_if_unstarted()
            sys.exit(f"error: {error}")  # an exception would make Hydra add a line of its own
    try:
        _check_search_direction(hydra.sweeper, config := from_hydra(composed, choices))
        return execute(folder, config, origin)
    except (UserError, OSError) as error:
        print(f"error: {folder}: {error}", file=sys.stderr)
        raise JobFailed(f"{folder}: {error}") from None
    except Exception as error:
        traceback.print_exc()
        raise JobFailed(f"{folder}: {_describe(error)}") from None


def execute(run: Run, config: Config, origin: dict[str, Any] | None) -> float:
    """Start or go on with a run. `origin` says how it was launched, and is None for `resume`."""
    with console.short_warnings(), run.claimed(config, origin) as finished:
        if finished and not (origin is None and _last_checkpoint_is_damaged(run)):
            console.say(
                f"{run} has finished already; to go on: {run.command('resume')} train.steps=N"
            )
            summary = run.summary()
        else:
            try:
                from trainer.train.lifecycle import train_and_report  # imports torch

                summary = train_and_report(run, config)
            except Exception as error:
                if ranks.IS_MAIN:
                    with contextlib.suppress(OSError):
                        run.record_failure(_describe(error))
                raise
        console.closing(run, summary)
    return summary["metrics"][summary["selected"]]["val"][summary["metric"]]


def _last_checkpoint_is_damaged(run: Run) -> bool:
    from trainer.store.checkpoint import Checkpoints

    return Checkpoints(run).newest_is_damaged()


def _check_search_direction(sweeper: DictConfig, config: Config) -> None:
    """A search that minimises a return would run to its end and report the worst trial."""
    if "direction" in sweeper:
        task = locate("task._target_", config.task["_target_"])
        wanted = {"min": "minimize", "max": "maximize"}.get(getattr(task, "direction", ""))
        if wanted and wanted not in str(sweeper.direction):
            raise UserError(f"this task's metric needs hydra.sweeper.direction={wanted}; add it")


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
