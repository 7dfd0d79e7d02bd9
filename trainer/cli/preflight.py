"""Refusing bad settings before the first job starts, in terms of what the user typed."""

import os
import re
import sys
from pathlib import Path
from typing import Any, ClassVar

from hydra import compose
from hydra.errors import HydraException, MissingConfigException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from trainer import hydra_private
from trainer.cli import folders
from trainer.cli.overrides import parse
from trainer.cli.sources import USER_FOLDER_VARIABLE
from trainer.config import schema
from trainer.config.paths import BUILT_IN
from trainer.errors import UserError, suggest

_EXTRAS = {"joblib": "joblib", "submitit": "slurm", "optuna": "optuna"}
_OPEN_SECTIONS = ("task.", "model.", "optimizer.", "lr_schedule.", "ema.schedule.")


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


def explain(error: Exception, overrides: list[str]) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and (cause := _missing_file(error)):
        return cause
    # Without the header, the groups in a file's defaults list land under the file's own group.
    if misplaced := re.match(
        r"In '((\w+)/.+?)': Could not override '[\w/]+@(\2|_?global)", message
    ):
        return f"{misplaced[1]}.yaml needs the first line: # @package _global_"
    for override in overrides:
        key, _, value = override.partition("=")
        if message.startswith(f"Could not override '{key}'"):
            return f"{key} (set to {value}) is no setting; {_known_key(key)}"
        if message.startswith(f"Ambiguous value for argument '{override}'"):
            return f"{key} is {value}; add -m for a sweep, or write '{key}=[{value}]' for a list"
    detail = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
    message = re.sub(r"'override (?=\w)", "'override /", message)  # as a group's file must say it
    return message.split("\n\n")[0].replace("\n", " ") + detail


def _missing_file(error: MissingConfigException) -> str | None:
    group, _, name = (error.missing_cfg_file or "").rpartition("/")
    for plugin, extra in _EXTRAS.items():
        if group.startswith("hydra/") and name.startswith(plugin):
            return f"{name} needs an extra; run pip install '.[{extra}]' in ema-trainer's folder"
    stem = re.sub(r"(?i)\.ya?ml$", "", name)
    users = os.environ.get(USER_FOLDER_VARIABLE)
    for folder in (Path(users or "conf"), BUILT_IN):
        for file in sorted((folder / group).glob("*")):
            if not re.fullmatch(rf"{re.escape(stem)}((?i:\.ya?ml|\.txt)*)", file.name):
                continue
            if file.name != f"{stem}.yaml":
                return f"Hydra reads only .yaml files; rename {file} to {stem}.yaml"
            if not users and folder.resolve() != BUILT_IN:
                return f"{file} is not among the configs; add --config-dir conf"
    options = ", ".join(error.options or ())
    return options and f"{group} is {name!r}, which does not exist; use one of {options}"


def _known_key(key: str) -> str:
    if key.startswith(_OPEN_SECTIONS):
        return f"see --cfg job, or add it with +{key}=..."
    siblings = [k for k in schema.flatten(schema.DEFAULTS) if k.split(".")[0] == key.split(".")[0]]
    return suggest(key, siblings or [*schema.Config.model_fields, "experiment", "sweep"])
