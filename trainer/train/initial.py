"""`train.init_from`: the weights that a new run starts with."""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

import ema
from tasks import Task
from trainer import console
from trainer.config.schema import Train
from trainer.errors import UserError, blaming
from trainer.store.checkpoints import load_file
from trainer.store.run import Run
from trainer.train.frozen_base import filled_in
from trainer.train.state import RAW
from trainer.train.weights import Weights, load_into


def load(task: Task, model: nn.Module, settings: Train) -> None:
    path = Path(str(settings.init_from)).expanduser()
    if (path / "run.json").exists():
        console.say(
            f"Starting from {_load_run(model, Run(path), settings)} of {settings.init_from}"
        )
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
    if path.match("checkpoints/best-*.pt") and path.resolve().parent.with_name("run.json").exists():
        own = filled_in(load_file(path), lambda: model)  # it may only name a frozen base
        return model, SimpleNamespace(weights=None, raw=own, format="a run's best weights")
    try:
        return model, ema.read_checkpoint(path, model, format=layout)
    except ValueError:
        if not (name := type(task).averaged_part):
            raise
    return (part := model.get_submodule(name)), ema.read_checkpoint(path, part, format=layout)


def _load_run(model: nn.Module, run: Run, settings: Train) -> str:
    config = run.config()
    here = config.train.model_copy(update={"device": settings.device, "parallel": "ddp"})
    weights = Weights(run, config.model_copy(update={"train": here}))
    name, step, state = weights.read(RAW if settings.init_weights == "raw" else None)
    try:
        load_into(model, state)
    except UserError as error:
        theirs = " ".join(f"{key}={value}" for key, value in config.model.items())
        problem = f"train.init_from is {run}, whose weights do not fit this model"
        raise UserError(f"{problem}; use its kind of data and its model ({theirs})") from error
    return f"{name} at step {step}"
