"""The function that Hydra calls for each job, here or in a launcher's worker."""

import contextlib
import gc
import math
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from trainer.cli import folders, sources
from trainer.config.instantiate import locate
from trainer.config.paths import BUILT_IN, put_last
from trainer.config.schema import Config, Ema, from_hydra
from trainer.errors import Diverged, UserError, describe, masked
from trainer.store.run import Run

_CAPPED = ("warmup", "inverse_power", "ramp", "debiased")  # presets whose decay is a cap

# On import, because a launcher's worker names the job's folder before it calls `main`.
for name, resolver in folders.RESOLVERS.items():
    OmegaConf.register_new_resolver(name, resolver, replace=True)


class JobFailed(Exception):
    """A job of a sweep failed, and has said why."""


def module_folders() -> list[str]:
    """Where the user's own code may be: here, in --config-dir, or beside it."""
    users = os.environ.get(sources.USER_FOLDER_VARIABLE)
    return [str(Path.cwd()), *([users, str(Path(users).parent)] if users else [])]


def main(composed: DictConfig) -> float:
    put_last(*module_folders())  # first, or in a worker a user's tasks.py would replace ours
    hydra = HydraConfig.get()
    run = Run(Path(hydra.runtime.output_dir))
    if hydra.mode == RunMode.MULTIRUN:
        return _in_a_sweep(composed, hydra, run)
    try:
        return _train(composed, hydra, run, sweep=None)
    except (UserError, OSError) as error:
        with contextlib.suppress(OSError):
            run.path.rmdir()  # Hydra made it, and it is empty if the settings were refused
        sys.exit(masked(f"error: {error}"))  # an exception would make Hydra add a line of its own


def _in_a_sweep(composed: DictConfig, hydra: Any, run: Run) -> float:
    worst, failure = _worst_result(hydra.sweeper), None
    try:
        result = _train(composed, hydra, run, Path(hydra.sweep.dir))
    except Exception as error:
        message = str(error) if isinstance(error, UserError | OSError) else None
        print(masked(f"error: {run}: {message or traceback.format_exc()}"), file=sys.stderr)
        # A search goes on after a crash or divergence, but stops at a wrong setting.
        if not (worst and (message is None or isinstance(error, Diverged))):
            failure = f"{run}: {describe(error)}"
        result = math.nan
    gc.collect()  # a run's objects refer to each other, and the next job needs their memory
    if failure:  # outside `except`, or the traceback that Hydra keeps would keep the model alive
        raise JobFailed(failure)
    return worst if worst and (result is None or math.isnan(result)) else result


def _train(composed: DictConfig, hydra: Any, run: Run, sweep: Path | None) -> float:
    from trainer.train import lifecycle  # imports torch

    choices = {k: v for k, v in hydra.runtime.choices.items() if v and not k.startswith("hydra")}
    overrides = folders.as_typed(hydra.overrides.task)
    origin = {"overrides": overrides, "choices": choices, "folders": module_folders()}
    config = from_hydra(composed, choices)
    if sweep:
        _check_search_direction(hydra.sweeper, config)
    chose_decay = _chose_decay(config.ema, overrides)
    config, prepared = lifecycle.count_epochs(run, config)
    return lifecycle.execute(run, config, origin, sweep, chose_decay, prepared)


def _chose_decay(settings: Ema, overrides: list[str]) -> bool:
    """False for a preset's own cap, which suits any run length and need not be reached."""
    if any(re.match(r"\+*ema\.decay\b", override) for override in overrides):
        return True
    presets = (yaml.safe_load((BUILT_IN / f"ema/{name}.yaml").read_bytes()) for name in _CAPPED)
    own = (settings.schedule or {}).get("_target_"), settings.decay
    return own not in ((preset["schedule"]["_target_"], preset["decay"]) for preset in presets)


def _worst_result(sweeper: DictConfig) -> float | None:
    """None if the sweep is no search."""
    if "direction" not in sweeper:
        return None
    return -math.inf if "maximize" in str(sweeper.direction) else math.inf


def _check_search_direction(sweeper: DictConfig, config: Config) -> None:
    """A search that minimises a return would run to its end and report the worst trial."""
    if "direction" in sweeper:
        task = locate("task._target_", config.task["_target_"])
        own = getattr(task, "metric", ""), getattr(task, "direction", "")
        wanted = {"min": "minimize", "max": "maximize"}.get(config.train.selection(*own)[1])
        if wanted and wanted not in str(sweeper.direction):
            raise UserError(f"this task's metric needs hydra.sweeper.direction={wanted}; add it")
