"""`train.init_from`: the weights that a new run starts with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ema.checkpoints import UndecidedError
from tasks import DatasetTask, Task
from trainer import console
from trainer.config.schema import Config, Train
from trainer.errors import UserError, as_config_error
from trainer.runs import head, weight_files
from trainer.runs.weights import State, Weights
from trainer.store import metadata
from trainer.store.run import Run
from trainer.train import data_history
from trainer.train.state import load_into


def load(task: Task, facts: dict[str, Any], model: nn.Module, config: Config) -> None:
    """Put the initial weights into the model. None of the source's code is imported or run."""
    settings, classes = config.train, facts.get("num_classes", 0)
    path = Path(str(settings.init_from)).expanduser()
    run = data_history.source_run(path)
    if run and path.is_dir():
        part, (state, said) = model, _from_run(run, model, settings)
    else:
        part, state, said = _from_file(path, task, model, settings, classes)
    theirs = (metadata.of_run(run) if run else metadata.read(path)).get("label_names") or ()
    state, new_head = head.fitted(state, part, classes, theirs, _class_names(task))
    try:
        load_into(part, state)
    except UserError as error:
        if not run:
            raise UserError(f"train.init_from: {error}") from error
        built = " ".join(f"{key}={value}" for key, value in run.config().model.items())
        problem = f"train.init_from is {run}, whose weights do not fit this model"
        raise UserError(f"{problem}; use its kind of data and its model ({built})") from error
    console.say(f"Starting from {said}")
    if new_head:
        console.say(new_head)
    if run and task.needs.trained:  # such a task needs the data that the model knows
        _compare_data(run, config.task)


def _from_file(
    path: Path, task: Task, model: nn.Module, settings: Train, classes: int
) -> tuple[nn.Module, State, str]:
    if path.match("checkpoints/step-*"):
        fix = f"give its run, {path.parents[1]}, and train.init_weights=last or raw"
        raise UserError(f"train.init_from is {path}, which is a checkpoint; {fix}")
    with as_config_error("train.init_from"):
        try:
            part, found = weight_files.read(path, task, model, settings.init_format, classes)
        except UndecidedError as error:
            raise ValueError(f"{path}: {error.message('train.init_format={}')}") from None
        except ValueError:
            if hasattr(model, "peft_config") and (path / "config.json").is_file():
                fix = f"to put new adapters on it, use model.name={path}"
                raise ValueError(f"{path} is a whole model, which has no adapters; {fix}") from None
            raise
    wants_raw = settings.init_weights == "raw" or found.weights is None
    if (weights := found.raw if wants_raw else found.weights) is None:
        raise UserError("train.init_weights is raw, but the file has only an average; use averaged")
    if {"weights", "step"} <= (carried := metadata.read(path)).keys():  # an export
        return part, weights, f"{carried['weights']} at step {carried['step']} in {path}"
    if data_history.source_run(path):
        return part, weights, str(path)
    kind = "raw" if wants_raw else "averaged"
    return part, weights, f"the {kind} weights of {settings.init_from} ({found.format})"


def _class_names(task: Task) -> list[str]:
    """As torchvision's datasets have them. `export_metadata` may only be asked after `setup`."""
    train = task.splits["train"] if isinstance(task, DatasetTask) else None
    return list(map(str, getattr(getattr(train, "dataset", train), "classes", None) or ()))


def _from_run(run: Run, model: nn.Module, settings: Train) -> tuple[State, str]:
    choice = None if settings.init_weights == "averaged" else settings.init_weights
    name, step, state = Weights(run, run.config(), stand_in=model).read(choice)
    return state, f"{name} at step {step} of {settings.init_from}"


def _compare_data(run: Run, ours: Mapping[str, Any]) -> None:
    theirs = run.config().task
    for key in ("data", "image_size"):
        if key in theirs and ours.get(key) not in (None, theirs[key]):
            difference = f"task.{key}={theirs[key]}, and this run has {ours[key]}"
            console.warn(f"{run} was trained with {difference}; give its data settings")
