"""From settings to objects."""

import inspect
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

import ema
from ema.schedules import Schedule, by_name
from tasks import Context, Task, randomness
from trainer import console, ranks
from trainer.config.instantiate import instantiate, locate
from trainer.config.schema import Config, Ema
from trainer.errors import UserError, blaming
from trainer.train import advice
from trainer.train.runtime import Runtime, batch_norms, find_device
from trainer.train.state import Training

_STRATEGY_OPTIONS = ("every", "start", "dtype", "include", "exclude", "check_finite")
_WITHOUT_DECAY = ("ema.Uniform", "ema.Linear", "ema.Cosine")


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
        raise UserError(
            f"{type(task).__name__} cannot run with train.parallel={runtime.parallel}; "
            f"use {others}one process"
        )
    with blaming("task"):
        facts = task.model_arguments()
    model = instantiate("model", config.model, facts=facts)
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_ is {config.model['_target_']}; it must give an nn.Module")
    return task, model if model.training else model.train()


def set_up(
    task: Task, model: nn.Module, config: Config, runtime: Runtime, acting: Any = nullcontext
) -> None:
    context = Context(
        runtime.device, config.seed, config.train.batch_size, ranks.RANK, ranks.WORLD_SIZE, acting
    )
    with blaming("task"):
        task.setup(model, context)


def build(config: Config, folder: Path, fresh: bool) -> Training:
    """`fresh` is false when a checkpoint will replace the weights."""
    runtime = Runtime(config.train)
    task, model = build_task(config, runtime)
    if fresh and config.train.init_from:
        _load_initial_weights(model, config)
    model = runtime.place(model)
    forward = runtime.wrap(model)
    optimizer = instantiate(
        "optimizer", config.optimizer, [p for p in model.parameters() if p.requires_grad]
    )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UserError(
            f"optimizer is {type(optimizer).__name__}, which needs a closure; use another"
        )
    lr_schedule = instantiate("lr_schedule", config.lr_schedule, optimizer)
    if isinstance(lr_schedule, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise UserError(
            "lr_schedule is ReduceLROnPlateau, which needs a metric; use one that counts steps"
        )
    averages = recorder = None
    if config.ema.strategy:
        averages = _build_averages(config, model, optimizer, runtime)
    if config.ema.snapshot_every:
        recorder = _build_recorder(config.ema, model, folder)
    set_up(
        task,
        model,
        config,
        runtime,
        averages.applied if averages and averages.acts else nullcontext,
    )
    if config.ema.buffers == "recompute":
        _check_recompute(task, model)
    randomness.seed_all(randomness.derive(config.seed, "training", ranks.RANK), runtime.device)
    return Training(
        config, runtime, task, model, forward, optimizer, lr_schedule, averages, recorder
    )


def decay_schedule(settings: Ema, decay: float) -> Schedule:
    """The run's kind of schedule with this decay; a constant if that kind takes no decay."""
    schedule = settings.schedule
    if schedule is None or (settings.decay is None and schedule["_target_"] in _WITHOUT_DECAY):
        return ema.Constant(decay)
    return instantiate("ema.schedule", schedule, decay)


def schedules(config: Config) -> dict[str, Schedule]:
    """The run's averages by name: for `ema.decay`, then `ema.sigma_rel`, then `ema.half_life`."""
    settings, samples = config.ema, config.train.batch_size * config.train.accumulate
    makers = {
        "decay": lambda value: decay_schedule(settings, value),
        "sigma_rel": ema.Power,
        "half_life": lambda value: ema.HalfLife(value / samples),
    }
    named: dict[str, Schedule] = {}
    for key, make in makers.items():
        if (given := getattr(settings, key)) is None:
            continue

        def one(value: Any, key: str = key, make: Any = make) -> Schedule:
            return instantiate(f"ema.{key}", value) if isinstance(value, dict) else make(value)

        with blaming(f"ema.{key}"):
            if isinstance(given, dict) and "_target_" not in given:
                if twice := named.keys() & given.keys():
                    raise ValueError(f"two averages are named {twice.pop()}; rename one")
                named |= by_name({name: one(value) for name, value in given.items()})
            else:
                named |= by_name(
                    [one(value) for value in (given if isinstance(given, list) else [given])]
                )
    if not named and settings.schedule is None:
        raise UserError("ema.decay has no value; set one, such as ema.decay=0.999")
    return named or by_name(instantiate("ema.schedule", settings.schedule))


def _build_averages(
    config: Config, model: nn.Module, optimizer: Any, runtime: Runtime
) -> ema.Average:
    settings, decay = config.ema, schedules(config)
    options = {name: getattr(settings, name) for name in _STRATEGY_OPTIONS} | settings.options
    options["device"] = settings.device and find_device(settings.device, "ema.device")
    if settings.sync_every:
        options["sync_every"] = settings.sync_every
    if settings.buffers == "copy" and settings.strategy not in advice.PARAMETER_STRATEGIES:
        options["buffers"] = "copy"
    advice.check_memory(settings, model, len(decay), options["device"] or runtime.device)
    with blaming("ema"):
        try:
            return ema.create(str(settings.strategy), model, optimizer, decay=decay, **options)
        except TypeError as error:
            odd = [
                name for name in options if f"unexpected keyword argument '{name}'" in str(error)
            ]
            if not odd:
                raise
            fix = "use +ema=rollout" if odd == ["sync_every"] else "drop it"
            raise UserError(f"ema.{odd[0]} is no option of {settings.strategy}; {fix}") from error


def _build_recorder(settings: Ema, model: nn.Module, folder: Path) -> ema.posthoc.Recorder:
    trainable_only = settings.strategy in advice.PARAMETER_STRATEGIES
    options: dict[str, Any] = {"include": settings.include, "exclude": settings.exclude}
    options["device"] = settings.device and find_device(settings.device, "ema.device")
    if settings.buffers == "copy" and not trainable_only:
        options["buffers"] = "copy"
    return ema.posthoc.Recorder(
        model,
        folder / "snapshots",
        settings.snapshot_every or 0,
        dtype=getattr(torch, settings.snapshot_dtype),
        trainable_only=trainable_only,
        **options,
    )


def _load_initial_weights(model: nn.Module, config: Config) -> None:
    with blaming("train.init_from"):
        found = ema.read_checkpoint(Path(str(config.train.init_from)).expanduser(), model)
    wants_raw = config.train.init_weights == "raw" or found.weights is None
    if (weights := found.raw if wants_raw else found.weights) is None:
        raise UserError(
            "train.init_weights is raw, but the file has only averaged weights; use averaged"
        )
    model.load_state_dict(weights)
    kind = "raw" if wants_raw else "averaged"
    console.say(f"Starting from the {kind} weights of {config.train.init_from} ({found.format})")


def _check_recompute(task: Task, model: nn.Module) -> None:
    if batch_norms(model) and type(task).calibration_batches is Task.calibration_batches:
        raise UserError(
            f"ema.buffers is recompute, but {type(task).__name__} has no calibration_batches; "
            "add that method, or use average"
        )
