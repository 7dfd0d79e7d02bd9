"""Checking the settings of every job before the first one starts."""

import sys
from pathlib import Path
from typing import Any, ClassVar

from hydra import compose
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from trainer import hydra_private
from trainer.config import schema
from trainer.errors import UserError, suggest

_EXTRAS = {"joblib": "joblib", "submitit": "slurm", "optuna": "optuna"}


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
        listed = [
            f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()
        ]
        overrides = OverridesParser.create().parse_overrides(
            [*listed, *config.hydra.overrides.task]
        )
        if any(override.is_interval_sweep() for override in overrides):
            return  # a search picks its own values
        for job in hydra_private.sweep_jobs(overrides):
            try:
                _check(compose(hydra["config_name"], job, return_hydra_config=True))
            except (UserError, HydraException) as error:
                sys.exit(f"error: {explain(error, job)}")


def _check(config: DictConfig) -> None:
    with hydra_private.as_current(config):
        schema.from_hydra(config, config.hydra.runtime.choices)


def explain(error: Exception, overrides: list[str]) -> str:
    """Hydra's complaint, in terms of what the user typed."""
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        for plugin, extra in _EXTRAS.items():
            if group.startswith("hydra/") and name.startswith(plugin):
                return (
                    f"{name} needs an extra; run pip install '.[{extra}]' in ema-trainer's folder"
                )
        if error.options:
            return (
                f"{group} is {name!r}, which does not exist; use one of {', '.join(error.options)}"
            )
    for override in overrides:
        key, _, value = override.partition("=")
        if message.startswith(f"Could not override '{key}'"):
            known = schema.flatten(schema.DEFAULTS)
            free = key.startswith(
                ("task.", "model.", "optimizer.", "lr_schedule.", "ema.schedule.")
            )
            names = [k for k in known if k.split(".")[0] == key.split(".")[0]] or [
                *dict.fromkeys(k.split(".")[0] for k in known),
                *("task", "model", "optimizer", "lr_schedule", "experiment", "sweep"),
            ]
            fix = f"see --cfg job, or add it with +{key}=..." if free else suggest(key, names)
            return f"{key} (set to {value}) is no setting; {fix}"
        if message.startswith(f"Ambiguous value for argument '{override}'"):
            return f"{key} is {value}; add -m for a sweep, or write '{key}=[{value}]' for a list"
    cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
    return message.split("\n\n")[0].replace("\n", " ") + cause
