"""The optimizers and their schedules: one for the whole model, or one for each phase of a task."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ema.sharding import local
from tasks import Task
from trainer.config import schema
from trainer.config.instantiate import instantiate, locate, parameter_names
from trainer.errors import UserError, suggest
from trainer.parallel.runtime import Runtime
from trainer.train.groups import Group, for_optimizer

# timm's factory takes parameters or a model. It gets the model only if these options need it.
_NEED_THE_MODEL = ("layer_decay", "filter_bias_and_bn", "param_group_fn", "fallback_list")


@dataclass
class Phase:
    """One optimizer, and the part of the model that it trains."""

    name: str
    """The name of its submodule, which is empty for the whole model."""
    steps: int
    clip: float | None
    forward: Any
    """The module, in its DDP and compile wrappers."""
    without_sync: Callable[[], AbstractContextManager[Any]]
    """Inside it, gradients stay on their rank."""
    optimizer: Any
    lr_schedule: Any
    chooses_fused: bool = False
    """Whether the optimizer's settings say if it is fused."""
    called: bool = False

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Call `forward` and record the call, since DDP syncs gradients only through it."""
        self.called = True
        return self.forward(*inputs, **options)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    @property
    def has_evaluation_weights(self) -> bool:
        """Whether the optimizer trains at other weights than its result, as Schedule-Free does."""
        return all(callable(getattr(self.optimizer, mode, None)) for mode in ("train", "eval"))

    def tagged(self, figures: dict[str, float]) -> dict[str, float]:
        return {f"{self.name}/{k}": v for k, v in figures.items()} if self.name else figures

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        saved, names = self.optimizer.state_dict(), self._names(model)
        by_name = {names[index]: slots for index, slots in saved["state"].items()}
        optimizer = {"state": by_name, "param_groups": saved["param_groups"]}
        return {"optimizer": optimizer, "lr_schedule": self.lr_schedule.state_dict()}

    def load_state_dict(self, model: nn.Module, saved: dict[str, Any], averages: Any) -> None:
        """`averages` is their saved state, for a strategy that keeps it in the optimizer's."""
        index = {name: index for index, name in enumerate(self._names(model))}
        slots = {index[name]: slots for name, slots in saved["optimizer"]["state"].items()}
        with_averages = {} if averages is None else {"ema": averages}
        # The device may have changed to one that cannot fuse. A run that was not fused stays so
        # unless the settings ask for it, because the fused kernel rounds differently.
        fused = {n: group.get("fused") for n, group in enumerate(self.optimizer.param_groups)}
        groups = [
            group | {"fused": fused.get(n)}
            if "fused" in group and (group["fused"] or self.chooses_fused)
            else group
            for n, group in enumerate(saved["optimizer"]["param_groups"])
        ]
        self.optimizer.load_state_dict({"state": slots, "param_groups": groups} | with_averages)
        self.lr_schedule.load_state_dict(saved["lr_schedule"])

    def _names(self, model: nn.Module) -> list[str]:
        names = {parameter: name for name, parameter in model.named_parameters()}
        return [names[parameter] for parameter in self.parameters]


def build_phases(
    settings: Mapping[str, schema.Phase],
    shared: schema.Phase,
    direction: str,
    task: Task,
    model: nn.Module,
    groups: list[Group],
    runtime: Runtime,
    may_take_model: bool,
) -> list[Phase]:
    """One phase for each that the task names, or else one for the whole model.

    Args:
        settings: those of single phases, by name.
        shared: the run's optimizer, schedule and clipping, which they are laid over.
        direction: that of the validation metric, which a plateau schedule watches.
        may_take_model: whether an optimizer may be given the model in place of its parameters.
    """
    names = task.needs.phases
    for name in settings.keys() - set(names):
        fix = suggest(name, names) if names else "drop it"
        raise UserError(f"phases.{name} is no phase of {type(task).__name__}; {fix}")
    parts = {name: submodule(task, model, name) for name in names or ("",)}
    trained = {parameter for part in parts.values() for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in trained:
            raise UserError(
                f"{name} is in none of the task's phases; move it into one, or freeze it"
            )
    phases = []
    for name, part in parts.items():
        own, prefix = settings.get(name, schema.Phase()), f"phases.{name}." if name else ""
        if name and not any(parameter.requires_grad for parameter in part.parameters()):
            raise UserError(f"the phase {name} has nothing to train; leave some of it unfrozen")
        forward, without_sync = runtime.wrap(part)
        target = _laid_over(shared.optimizer, own.optimizer)
        optimizer = _build_optimizer(
            f"{prefix}optimizer", target, model, part, groups, may_take_model
        )
        chooses_fused = "fused" in target
        target = _laid_over(shared.lr_schedule, own.lr_schedule)
        lr_schedule = _build_lr_schedule(f"{prefix}lr_schedule", target, optimizer, direction)
        clip = own.clip or shared.clip
        built = forward, without_sync, optimizer, lr_schedule
        phases.append(Phase(name, own.steps, clip, *built, chooses_fused))
        if phases[-1].has_evaluation_weights:
            optimizer.train()
    return phases


def submodule(task: Task, model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        problem = f"{type(task).__name__} needs a model with the submodule {name!r}"
        known = ", ".join(dict(model.named_children())) or "none"
        raise UserError(
            f"{problem}, and this one has {known}; choose a model that suits the task"
        ) from None


def _laid_over(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return shared | own if own.get("_target_") in (None, shared["_target_"]) else own


def _build_optimizer(
    key: str,
    settings: dict[str, Any],
    model: nn.Module,
    part: nn.Module,
    groups: list[Group],
    may_take_model: bool,
) -> Any:
    """For a `part` of the model, or all of it."""
    trained = (parameter for parameter in part.parameters() if parameter.requires_grad)
    is_muon = locate(f"{key}._target_", settings["_target_"]) is torch.optim.Muon
    if is_muon and any(parameter.ndim != 2 for parameter in trained):  # torch's takes only matrices
        settings = settings | {"_target_": "trainer.optim.Muon"}
    first = next(iter(parameter_names(key, settings)), None)
    asked = first == "model_or_params" and any(map(settings.get, _NEED_THE_MODEL))
    takes_model = may_take_model and (first == "model" or asked)
    options = sorted({name for group in groups for name in group.options})
    if takes_model and options:
        problem = f"{settings['_target_']} takes the model, and makes its own parameter groups"
        raise UserError(f"{problem}; drop {options[0]} from train.groups")
    argument = part if takes_model else for_optimizer(model, part, groups)
    facts: dict[str, Any] = {"model": part} if may_take_model else {}
    if _can_fuse(key, settings, part):
        facts["fused"] = True
    optimizer = _checked(key, settings, instantiate(key, settings, argument, facts=facts))
    # torch keeps any key in a group, and ignores those that it does not know.
    if unknown := [name for name in options if name not in optimizer.defaults]:
        problem = f"train.groups has {unknown[0]}, which {type(optimizer).__name__} does not take"
        raise UserError(f"{problem}; {suggest(unknown[0], [*optimizer.defaults, 'frozen'])}")
    for group in optimizer.param_groups:
        if takes_model and "lr_scale" in group:  # timm leaves its layer decay to its own schedulers
            group["lr"] = group["lr"] * group.pop("lr_scale")
    return optimizer


def _can_fuse(key: str, settings: dict[str, Any], part: nn.Module) -> bool:
    """torch's Adam and AdamW, unless the settings choose how they are to be run."""
    plain = locate(f"{key}._target_", settings["_target_"]) in (torch.optim.Adam, torch.optim.AdamW)
    chosen = settings.keys() & {"fused", "foreach", "differentiable", "capturable"}
    trained = (parameter for parameter in part.parameters() if parameter.requires_grad)
    return plain and not chosen and all(map(_suits_fused, trained))


def _suits_fused(parameter: nn.Parameter) -> bool:
    usual = parameter.device.type in ("cpu", "cuda") and parameter.is_floating_point()
    return usual and (is_lazy(parameter) or _is_dense(local(parameter)))


def _is_dense(tensor: torch.Tensor) -> bool:
    """The fused kernel walks straight through memory, so it takes no tensor with gaps."""
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()


def _build_lr_schedule(key: str, settings: dict[str, Any], optimizer: Any, direction: str) -> Any:
    target = locate(f"{key}._target_", settings["_target_"])
    watches = isinstance(target, type) and issubclass(target, ReduceLROnPlateau)
    facts = {"mode": direction} if watches else {}
    schedule = instantiate(key, settings, optimizer, facts=facts)
    if not isinstance(schedule, ReduceLROnPlateau):
        return _checked(key, settings, schedule)
    if schedule.mode != direction:
        problem = f"{key} has the mode {schedule.mode}, against the metric's direction"
        raise UserError(f"{problem}; set it to {direction}")
    return Plateau(schedule)


class Plateau:
    """A schedule that moves at evaluations, and not at steps."""

    def __init__(self, scheduler: ReduceLROnPlateau) -> None:
        self.observe, self.patience = scheduler.step, scheduler.patience
        self.state_dict, self.load_state_dict = scheduler.state_dict, scheduler.load_state_dict

    def step(self) -> None:
        pass


def _checked(key: str, settings: dict[str, Any], built: Any) -> Any:
    """An optimizer or a scheduler needs torch's methods, but not its base class."""
    kind, role = type(built).__name__, "optimizer" if key.endswith("optimizer") else "scheduler"
    if not (hasattr(built, "step") and hasattr(built, "state_dict")):
        raise UserError(f"{key}: {settings['_target_']} gave a {kind}; give one torch {role}")
    for p in inspect.signature(built.step).parameters.values():
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise UserError(f"{key} is {kind}, whose step() needs {p.name}; use one that does not")
    return built
