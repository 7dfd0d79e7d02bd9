"""From the `optimizer` and `lr_schedule` settings to objects."""

import inspect
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.config.instantiate import instantiate, locate, parameter_names
from trainer.errors import UserError, suggest
from trainer.train.groups import Group, for_optimizer

# timm's factory takes either, and groups a model in its own way, so that must be asked for.
_NEED_THE_MODEL = ("layer_decay", "filter_bias_and_bn", "param_group_fn", "fallback_list")


def build_optimizer(
    settings: dict[str, Any], model: nn.Module, groups: list[Group], may_take_model: bool
) -> Any:
    first = next(iter(parameter_names("optimizer", settings)), None)
    asked = first == "model_or_params" and any(map(settings.get, _NEED_THE_MODEL))
    takes_model = may_take_model and (first == "model" or asked)
    options = sorted({name for group in groups for name in group.options})
    if takes_model and options:
        problem = f"{settings['_target_']} takes the model, and makes its own parameter groups"
        raise UserError(f"{problem}; drop {options[0]} from train.groups")
    argument = model if takes_model else for_optimizer(model, groups)
    facts = {"model": model} if may_take_model else {}
    optimizer = _checked(
        "optimizer", settings, instantiate("optimizer", settings, argument, facts=facts)
    )
    # torch keeps any key in a group, and ignores those that it does not know.
    if unknown := [name for name in options if name not in optimizer.defaults]:
        problem = f"train.groups has {unknown[0]}, which {type(optimizer).__name__} does not take"
        raise UserError(f"{problem}; {suggest(unknown[0], [*optimizer.defaults, 'frozen'])}")
    for group in optimizer.param_groups if takes_model else ():
        if "lr_scale" in group:  # timm leaves its layer decay to its own schedulers
            group["lr"] = group["lr"] * group.pop("lr_scale")
    return optimizer


def build_lr_schedule(settings: dict[str, Any], optimizer: Any, direction: str) -> Any:
    target = locate("lr_schedule._target_", settings["_target_"])
    watches = isinstance(target, type) and issubclass(target, ReduceLROnPlateau)
    facts = {"mode": direction} if watches else {}
    schedule = instantiate("lr_schedule", settings, optimizer, facts=facts)
    if not isinstance(schedule, ReduceLROnPlateau):
        return _checked("lr_schedule", settings, schedule)
    if schedule.mode != direction:
        problem = f"lr_schedule has the mode {schedule.mode}, against the metric's direction"
        raise UserError(f"{problem}; set it to {direction}")
    return Plateau(schedule)


class Plateau:
    """A schedule that moves at evaluations, and not at steps."""

    def __init__(self, scheduler: ReduceLROnPlateau) -> None:
        self.observe = scheduler.step
        self.state_dict, self.load_state_dict = scheduler.state_dict, scheduler.load_state_dict

    def step(self) -> None:
        pass


def _checked(key: str, settings: dict[str, Any], built: Any) -> Any:
    """An optimizer or a scheduler needs torch's methods, but not its base class."""
    kind, role = type(built).__name__, "optimizer" if key == "optimizer" else "scheduler"
    if not (hasattr(built, "step") and hasattr(built, "state_dict")):
        raise UserError(f"{key}: {settings['_target_']} gave a {kind}; give one torch {role}")
    for p in inspect.signature(built.step).parameters.values():
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise UserError(f"{key} is {kind}, whose step() needs {p.name}; use one that does not")
    return built
