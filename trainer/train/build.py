"""From settings to objects."""

import inspect
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from torch import nn

import ema
from tasks import Context, Task, randomness
from trainer import console, ranks
from trainer.config.instantiate import instantiate, locate
from trainer.config.schema import Config
from trainer.errors import UserError, blaming
from trainer.train.averaging import attach_averages
from trainer.train.runtime import Runtime, batch_norms
from trainer.train.state import TrainState


def build_task(config: Config, runtime: Runtime) -> tuple[Task, nn.Module]:
    """The task, which still needs its `setup`, and the model on the CPU, alike on every rank."""
    for module in config.imports:
        locate("imports", module)
    randomness.seed_all(config.seed, runtime.device)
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
    with blaming("task"):
        facts = task.model_arguments()
    model = instantiate("model", config.model, facts=facts)
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_ is {config.model['_target_']}; it must give an nn.Module")
    return task, model if model.training else model.train()


def set_up(task: Task, model: nn.Module, config: Config, device: Any, acting: Any) -> None:
    batch, rank, world = config.train.batch_size, ranks.RANK, ranks.WORLD_SIZE
    with blaming("task"):
        task.setup(model, Context(device, config.seed, batch, rank, world, acting))


def build(config: Config, folder: Path, fresh: bool) -> TrainState:
    """`fresh` is false when a checkpoint will replace the weights."""
    runtime = Runtime(config.train)
    task, model = build_task(config, runtime)
    if fresh and config.train.init_from:
        _load_initial_weights(model, config)
    model = runtime.place(model)
    forward = runtime.wrap(model)
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = _build_stepper("optimizer", config.optimizer, trainable, "optimizer")
    lr_schedule = _build_stepper("lr_schedule", config.lr_schedule, optimizer, "scheduler")
    state = TrainState(config, runtime, task, model, forward, optimizer, lr_schedule)
    if config.ema.strategy:
        attach_averages(state, folder, fresh)
    acting = state.applied if state.averages and state.averages.acts else nullcontext
    set_up(task, model, config, runtime.device, acting)
    uncalibrated = type(task).calibration_batches is Task.calibration_batches
    if config.ema.buffers == "recompute" and uncalibrated and batch_norms(model):
        problem = f"ema.buffers is recompute, but {type(task).__name__} has no calibration_batches"
        raise UserError(f"{problem}; add that method, or use average")
    randomness.seed_all(randomness.derive(config.seed, "training", ranks.RANK), runtime.device)
    return state


def _build_stepper(key: str, settings: dict[str, Any], argument: Any, role: str) -> Any:
    """An optimizer or a scheduler. It needs torch's methods, but not its base class."""
    kind = type(built := instantiate(key, settings, argument)).__name__
    if not (hasattr(built, "step") and hasattr(built, "state_dict")):
        raise UserError(f"{key}: {settings['_target_']} gave a {kind}; give one torch {role}")
    for p in inspect.signature(built.step).parameters.values():
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise UserError(f"{key} is {kind}, whose step() needs {p.name}; use one that does not")
    return built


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
