"""From settings to objects."""

import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ema
from tasks import Context, Task, randomness
from trainer import console, ranks
from trainer.config.instantiate import instantiate, locate
from trainer.config.schema import Config
from trainer.errors import UserError, blaming
from trainer.store.run import Run
from trainer.train import groups
from trainer.train.averaging import attach_averages
from trainer.train.frozen_base import FrozenBase
from trainer.train.optimization import build_lr_schedule, build_optimizer
from trainer.train.runtime import Runtime, batch_norms
from trainer.train.state import TrainState


def build_task(config: Config, runtime: Runtime) -> Task:
    """The task, which still needs its `set_up`. It seeds what `build_model` then draws."""
    prepare_process(config, runtime.device)
    built: list[Any] = []
    # Rank 0 goes first, so that it downloads and the others find the files.
    ranks.on_main(lambda: built.append(instantiate("task", config.task)))
    task = built[0] if built else instantiate("task", config.task)
    if not isinstance(task, Task):
        raise UserError(f"task._target_ is {config.task['_target_']}; subclass tasks.Task")
    if runtime.parallel and runtime.parallel not in task.parallel_modes:
        others = "".join(f"train.parallel={mode}, or " for mode in task.parallel_modes)
        problem = f"{type(task).__name__} cannot run with train.parallel={runtime.parallel}"
        raise UserError(f"{problem}; use {others}one process")
    return task


def prepare_process(config: Config, device: torch.device) -> None:
    for module in config.imports:
        locate("imports", module)
    randomness.seed_all(config.seed, device)


def facts_of(task: Task) -> dict[str, Any]:
    with blaming("task"):
        return task.model_arguments()


def build_model(config: Config, facts: dict[str, Any]) -> tuple[nn.Module, list[groups.Group]]:
    """The model on the CPU, alike on every rank, and the groups of its parameters."""
    model = instantiate("model", config.model, facts=facts)
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_ is {config.model['_target_']}; it must give an nn.Module")
    found = groups.find(model if model.training else model.train(), config.train.groups)
    groups.freeze(model, found)
    return model, found


def set_up(
    task: Task, model: nn.Module, config: Config, run: Run, device: Any, acting: Any
) -> None:
    settings = config.model
    # As timm, torchvision and transformers ask for them. Version 1 ignored their normalisation.
    asked = settings.get("pretrained") or settings.get("weights")
    pretrained = run.version > 1 and bool(asked or settings["_target_"].endswith("from_pretrained"))
    batch, rank, world = config.train.batch_size, ranks.RANK, ranks.WORLD_SIZE
    with blaming("task"):
        task.setup(model, Context(device, config.seed, batch, rank, world, acting, pretrained))
    if config.train.metric or config.train.direction:
        chosen: Any = config.train.selection(task.metric, task.direction)
        task.metric, task.direction = chosen


def build(config: Config, run: Run, fresh: bool, task: Task | None = None) -> TrainState:
    """`fresh` is false when a checkpoint will replace the weights. `task` is from `build_task`."""
    runtime = Runtime(config.train)
    task = build_task(config, runtime) if task is None else task
    model, found = build_model(config, facts := facts_of(task))
    base = FrozenBase(model)
    if fresh and config.train.init_from:
        _load_initial_weights(model, config)
    model = runtime.place(model)
    forward = runtime.wrap(model)
    optimizer = build_optimizer(config.optimizer, model, found, may_take_model=run.version > 1)
    _, direction = config.train.selection(task.metric, task.direction)
    lr_schedule = build_lr_schedule(config.lr_schedule, optimizer, direction)
    state = TrainState(
        config, runtime, task, model, forward, optimizer, lr_schedule, facts, found, base
    )
    if config.ema.strategy:
        attach_averages(state, run.path, fresh)
    acting = state.applied if state.averages and state.averages.acts else nullcontext
    set_up(task, model, config, run, runtime.device, acting)
    uncalibrated = type(task).calibration_batches is Task.calibration_batches
    if config.ema.buffers == "recompute" and uncalibrated and batch_norms(model):
        problem = f"ema.buffers is recompute, but {type(task).__name__} has no calibration_batches"
        raise UserError(f"{problem}; add that method, or use average")
    randomness.seed_all(randomness.derive(config.seed, "training", ranks.RANK), runtime.device)
    return state


def _load_initial_weights(model: nn.Module, config: Config) -> None:
    path = Path(str(config.train.init_from)).expanduser()
    with blaming("train.init_from"):
        try:
            found = ema.read_checkpoint(path, model, format=config.train.init_format)
        except ValueError as error:  # its advice names the library's keyword
            error.args = (re.sub(r" format='(\w+)'", r" train.init_format=\1", str(error)),)
            raise
    wants_raw = config.train.init_weights == "raw" or found.weights is None
    if (weights := found.raw if wants_raw else found.weights) is None:
        raise UserError("train.init_weights is raw, but the file has only an average; use averaged")
    model.load_state_dict(weights)
    kind = "raw" if wants_raw else "averaged"
    console.say(f"Starting from the {kind} weights of {config.train.init_from} ({found.format})")
