"""From a run's settings to its task, model, optimizers and averages."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tasks import Context, Task, randomness
from tasks.history import History, Record, following
from trainer import console
from trainer.config import secrets
from trainer.config.instantiate import instantiate, locate
from trainer.config.schema import Config, Phase
from trainer.errors import UserError, as_config_error
from trainer.parallel import activations, blocks, meta, ranks
from trainer.parallel.runtime import Runtime, batch_norms
from trainer.store.run import Run
from trainer.train import data_history, groups, needs
from trainer.train.averaging import build_averaging, build_recorder
from trainer.train.frozen_base import FrozenBase
from trainer.train.optimizers import build_phases
from trainer.train.state import TrainState

Creator = Callable[[Callable[[], nn.Module]], nn.Module]
Loader = Callable[[Task, dict[str, Any], nn.Module, Config], None]


class Built(NamedTuple):
    model: nn.Module
    groups: list[groups.Group]
    base: FrozenBase


class Prepared(NamedTuple):
    """A task for training, and which samples are in each of its splits."""

    task: Task
    records: list[Record]


def build(
    config: Config,
    run: Run,
    fresh: bool,
    prepared: Prepared | None = None,
    load_initial: Loader | None = None,
) -> TrainState:
    """Everything that training needs. `fresh` is false if a checkpoint will replace the weights."""
    train, runtime = config.train, Runtime(config.train)
    task, records = prepared or prepare(config, run, runtime)
    facts = facts_of(task)

    create = _creator(runtime.parallel, train.build_on_meta, config.model["_target_"])
    model, found, base = build_model(config, run, facts, create)
    if runtime.parallel == "fsdp":  # sharding sends rank 0's weights to the others
        base.follow_main()
        if load_initial:
            ranks.on_main(partial(load_initial, task, facts, model, config))
        # Only rank 0 may have drawn weights, and the task's `setup` may draw too.
        randomness.set_states(ranks.on_main(randomness.get_states))
    elif load_initial:
        load_initial(task, facts, model, config)
    if fresh:
        runtime.check_precision(model)
    if train.blocks:
        blocks.find(model, train.blocks)  # so that one process notices a wrong glob too
    if train.activation_checkpointing:
        activations.checkpoint_blocks(model, train.blocks)
    model = runtime.place(model)

    shared = Phase(optimizer=config.optimizer, lr_schedule=config.lr_schedule, clip=train.clip)
    _, direction = train.selection(task.metric, task.direction)
    phases = build_phases(
        config.phases, shared, direction, task, model, found, runtime, run.version > 1
    )
    samples = train.samples_per_step
    averaging = build_averaging(config.ema, task, model, phases, runtime.device, samples, fresh)
    averaging.recorder = build_recorder(averaging, model, base, run.path / "snapshots")
    if task.needs.reference:
        averaging.reference = needs.frozen_copy(model)

    state = TrainState(train, runtime, task, model, phases, averaging, facts, records, found, base)
    fields = needs.context_fields(task, model, averaging, state.acting)
    set_up(task, model, config, run, runtime.device, **fields)
    if config.ema.buffers == "recompute" and batch_norms(model):
        _check_calibration(task, "ema.buffers is recompute", "use average")
    if state.has_evaluation_weights and any(norm.training for norm in batch_norms(model)):
        reason = "the optimizer's evaluation weights need BatchNorm statistics of their own"
        _check_calibration(task, reason, "use another optimizer")
    randomness.seed_all(randomness.derive(config.seed, "training", ranks.RANK), runtime.device)
    return state


def prepare(config: Config, run: Run, runtime: Runtime) -> Prepared:
    history = data_history.for_training(run, config.task, config.train.init_from)
    task = build_task(config, run, runtime, history)
    data_history.check_for_training(history)
    return Prepared(task, history.found)


def build_task(config: Config, run: Run, runtime: Runtime, history: History) -> Task:
    """The task, before its `set_up`. This also sets the seed from which the model is drawn."""
    prepare_process(config, run, runtime.device)
    built: list[Any] = []
    facts = {"published_crop": _preprocesses_as_published(config, run)}
    with following(history):
        # Rank 0 goes first, so that it downloads and the others find the files.
        ranks.on_main(lambda: built.append(instantiate("task", config.task, facts=facts)))
        task = built[0] if built else instantiate("task", config.task, facts=facts)
    if not isinstance(task, Task):
        raise UserError(f"task._target_ is {config.task['_target_']}; subclass tasks.Task")
    starts_trained = bool(config.train.init_from or config.pretrained)
    needs.check(task, runtime.parallel, bool(config.ema.strategy), starts_trained)
    return task


def _preprocesses_as_published(config: Config, run: Run) -> bool:
    return config.pretrained and run.version > 1  # version 1 did not


def prepare_process(config: Config, run: Run, device: torch.device) -> None:
    origin = run.read_json("run.json")
    secrets.check_unchanged(config.plain(), origin.get("id", ""), origin.get("environment", {}))
    for module in config.imports:
        locate("imports", module)
    randomness.seed_all(config.seed, device)


def facts_of(task: Task) -> dict[str, Any]:
    with as_config_error("task"):
        return task.model_arguments()


def build_model(
    config: Config, run: Run, facts: dict[str, Any], create: Creator = operator.call
) -> Built:
    """The model on the CPU. `create` calls the builder, and may do so on the meta device."""
    base = FrozenBase()
    facts = facts | {"mark_reloadable": base.mark}
    with following(History(unchecked=run.unchecked)):
        model = create(partial(_instantiate_model, config.model, facts))
    found = groups.find(model, config.train.groups)
    groups.freeze(model, found)
    groups.set_modes(model, found, run.older_format)
    base.find_in(model)
    return Built(model, found, base)


def _instantiate_model(settings: dict[str, Any], facts: dict[str, Any]) -> nn.Module:
    model = instantiate("model", settings, facts=facts)
    if not isinstance(model, nn.Module):
        raise UserError(f"model._target_ is {settings['_target_']}; it must give an nn.Module")
    return model


def _creator(parallel: str | None, on_meta: bool | None, builder: str) -> Creator:
    """Whether all ranks build a whole model, or only rank 0 does."""
    if parallel != "fsdp":
        return ranks.on_each
    if on_meta is None:
        on_meta = meta.is_declared(locate("model._target_", builder))
        if not on_meta:
            fix = "if its builder allows it, train.build_on_meta=true saves that memory"
            console.say(f"Each rank builds the whole model; {fix}")
    return meta.build_with_values_on_main if on_meta else ranks.on_each


def set_up(
    task: Task, model: nn.Module, config: Config, run: Run, device: Any, **more: Any
) -> None:
    """`more` are the context's fields that come from averages."""
    pretrained = _preprocesses_as_published(config, run)
    share = config.train.batch_size, ranks.RANK, ranks.WORLD_SIZE
    with as_config_error("task"):
        task.setup(model, Context(device, config.seed, *share, pretrained=pretrained, **more))
    if phases := task.needs.phases:
        task.phase = phases[-1]  # as after a step
    if config.train.metric or config.train.direction:
        chosen: Any = config.train.selection(task.metric, task.direction)
        task.metric, task.direction = chosen


def _check_calibration(task: Task, reason: str, way_out: str) -> None:
    try:
        task.calibration_batches(1)
    except NotImplementedError:
        problem = f"{reason}, but {type(task).__name__} has no calibration_batches"
        raise UserError(f"{problem}; add that method, or {way_out}") from None
