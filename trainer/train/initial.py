"""`train.init_from`: the weights that a new run starts with."""

import pickle
import re
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

import ema
from tasks import Needs, Task
from trainer import console
from trainer.config.schema import Config, Train
from trainer.errors import UserError, blaming
from trainer.store.run import Run
from trainer.train.frozen_base import filled_in
from trainer.train.state import RAW
from trainer.train.weights import Weights, load_into


def load(task: Task, model: nn.Module, config: Config) -> None:
    settings = config.train
    path = Path(str(settings.init_from)).expanduser()
    if (path / "run.json").exists():
        loaded = _load_run(model, run := Run(path), settings)
        console.say(f"Starting from {loaded} of {settings.init_from}")
        if Needs.of(task).trained:  # such a task goes on with what the model knows
            _compare_data(run, config)
        return
    with blaming("train.init_from"):
        try:
            part, found = read_file(path, task, model, settings.init_format)
        except ValueError as error:  # its advice names the library's keyword
            error.args = (re.sub(r" format='(\w+)'", r" train.init_format=\1", str(error)),)
            raise
    wants_raw = settings.init_weights == "raw" or found.weights is None
    if (weights := found.raw if wants_raw else found.weights) is None:
        raise UserError("train.init_weights is raw, but the file has only an average; use averaged")
    with blaming("train.init_from", UserError):
        load_into(part, weights)
    kind = "raw" if wants_raw else "averaged"
    console.say(f"Starting from the {kind} weights of {settings.init_from} ({found.format})")


def read_file(
    path: Path, task: Task, model: nn.Module, layout: str | None = None
) -> tuple[nn.Module, Any]:
    """A file's weights and what they are for: the model, or else the part that an export holds."""
    if path.match("best-*.pt"):  # a run's, which may only name its frozen base
        with suppress(pickle.UnpicklingError, RuntimeError, EOFError):
            stored = torch.load(path, map_location="cpu", weights_only=True)
            if (whole := filled_in(stored, lambda: model)) is not stored:
                return model, SimpleNamespace(
                    weights=None, raw=whole, format="a run's best weights"
                )
    try:
        return model, ema.read_checkpoint(path, model, format=layout)
    except ValueError:
        if not (name := Needs.of(task).averaged_part):
            raise
    return (part := model.get_submodule(name)), ema.read_checkpoint(path, part, format=layout)


def _load_run(model: nn.Module, run: Run, settings: Train) -> str:
    config = run.config()
    shared = {key: getattr(settings, key) for key in ("device", "tf32", "deterministic", "timeout")}
    here = config.train.model_copy(update=shared | {"parallel": "ddp"})  # they hold for the process
    weights = Weights(run, config.model_copy(update={"train": here}))
    name, step, state = weights.read(RAW if settings.init_weights == "raw" else None)
    try:
        load_into(model, state)
    except UserError as error:
        theirs = " ".join(f"{key}={value}" for key, value in config.model.items())
        problem = f"train.init_from is {run}, whose weights do not fit this model"
        raise UserError(f"{problem}; use its kind of data and its model ({theirs})") from error
    return f"{name} at step {step}"


def _compare_data(run: Run, config: Config) -> None:
    theirs = run.config().task
    for key in ("data", "image_size"):
        if key in theirs and key in config.task and theirs[key] != config.task[key]:
            difference = f"task.{key}={theirs[key]}, and this run has {config.task[key]}"
            console.warn(f"{run} was trained with {difference}; give its data settings")
