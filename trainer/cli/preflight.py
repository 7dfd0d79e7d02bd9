"""Checking the settings of every job before the first one starts."""

import os
import sys
from pathlib import Path
from typing import Any, ClassVar

from hydra import compose
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from trainer import hydra_private
from trainer.cli import folders
from trainer.cli.explain import explain
from trainer.cli.overrides import parse
from trainer.config import schema
from trainer.errors import UserError


class Preflight(Callback):
    """Hydra turns a callback's errors into warnings, so these exit."""

    sweep_folder: ClassVar[Path | None] = None

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        try:
            if config.hydra.runtime.choices.get("sweep"):
                raise UserError(f"sweep={config.hydra.runtime.choices.sweep} needs -m; add it")
            _check(config)
        except UserError as error:
            sys.exit(f"error: {error}")

    def on_multirun_start(self, config: DictConfig, **hydra: Any) -> None:
        Preflight.sweep_folder = Path(config.hydra.sweep.dir)
        params = config.hydra.sweeper.get("params") or {}
        typed = [f"{key}={value}" for key, value in params.items()]
        typed += folders.as_typed(config.hydra.overrides.task)
        overrides = list(map(parse, typed))
        swept = [override.key_or_group for override in overrides if override.is_sweep_override()]
        os.environ[folders.SWEPT] = ",".join(swept)
        if any(override.is_interval_sweep() for override in overrides):
            return  # a search picks its own values
        for job in hydra_private.sweep_jobs(overrides):
            try:
                _check(compose(hydra["config_name"], job, return_hydra_config=True))
            except (UserError, HydraException) as error:
                sys.exit(f"error: {explain(error, job)}")


def _check(config: DictConfig) -> None:
    with hydra_private.as_current(config):
        epochs = schema.from_hydra(config, config.hydra.runtime.choices).train.epochs
    typed = folders.as_typed(config.hydra.overrides.task)
    if epochs and "train.steps" in (parse(override).key_or_group for override in typed):
        fix = "drop it, or add train.epochs=null"
        raise UserError(f"train.epochs is {epochs}, which would replace your train.steps; {fix}")
