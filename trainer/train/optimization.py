"""From the `optimizer` and `lr_schedule` settings to objects."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.config.instantiate import instantiate, locate, parameter_names
from trainer.errors import UserError, suggest
from trainer.train.groups import Group, for_optimizer

# timm's factory takes either, and groups a model in its own way, so that must be asked for.
_NEED_THE_MODEL = ("layer_decay", "filter_bias_and_bn", "param_group_fn", "fallback_list")


def build_optimizer(
    key: str,
    settings: dict[str, Any],
    model: nn.Module,
    part: nn.Module,
    groups: list[Group],
    may_take_model: bool,
) -> Any:
    """For a `part` of the model, or all of it."""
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
    for group in optimizer.param_groups if takes_model else ():
        if "lr_scale" in group:  # timm leaves its layer decay to its own schedulers
            group["lr"] = group["lr"] * group.pop("lr_scale")
    return optimizer


def _can_fuse(key: str, settings: dict[str, Any], part: nn.Module) -> bool:
    """torch's Adam and AdamW on a GPU, unless the settings choose how they are to be run."""
    plain = locate(f"{key}._target_", settings["_target_"]) in (torch.optim.Adam, torch.optim.AdamW)
    chosen = settings.keys() & {"fused", "foreach", "differentiable", "capturable"}
    trained = (parameter for parameter in part.parameters() if parameter.requires_grad)
    return plain and not chosen and all(map(_suits_fused, trained))


def _suits_fused(parameter: nn.Parameter) -> bool:
    return parameter.device.type == "cuda" and parameter.is_floating_point()


def build_lr_schedule(key: str, settings: dict[str, Any], optimizer: Any, direction: str) -> Any:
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
