"""What one optimizer trains: the whole model, or each of the submodules that a task names."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn

from tasks import Needs, Task
from trainer.config import schema
from trainer.errors import UserError, suggest
from trainer.parallel.runtime import Runtime
from trainer.train.groups import Group
from trainer.train.optimization import build_lr_schedule, build_optimizer


@dataclass
class Phase:
    name: str
    """Its submodule's, which is empty for the whole model."""
    steps: int
    clip: float | None
    forward: Any
    """The module, in its DDP and compile wrappers."""
    without_sync: Callable[[], AbstractContextManager[Any]]
    """Inside it, gradients stay on their rank."""
    optimizer: Any
    lr_schedule: Any
    called: bool = False

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Call `forward`, and note that: under DDP nothing else shares the gradients."""
        self.called = True
        return self.forward(*inputs, **options)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def tagged(self, figures: dict[str, float]) -> dict[str, float]:
        return {f"{self.name}/{k}": v for k, v in figures.items()} if self.name else figures

    def state_dict(self, model: nn.Module) -> dict[str, Any]:
        saved, names = self.optimizer.state_dict(), self._names(model)
        by_name = {names[index]: slots for index, slots in saved["state"].items()}
        optimizer = {"state": by_name, "param_groups": saved["param_groups"]}
        return {"optimizer": optimizer, "lr_schedule": self.lr_schedule.state_dict()}

    def load_state_dict(self, model: nn.Module, saved: dict[str, Any], averages: Any) -> None:
        """The `averages` go along for a strategy that travels in the optimizer's state."""
        index = {name: index for index, name in enumerate(self._names(model))}
        slots = {index[name]: slots for name, slots in saved["optimizer"]["state"].items()}
        travelling = {} if averages is None else {"ema": averages}
        # Whether it is fused goes with the device, which may have changed.
        fused = {n: group.get("fused") for n, group in enumerate(self.optimizer.param_groups)}
        groups = [
            group | {"fused": fused.get(n)} if "fused" in group else group
            for n, group in enumerate(saved["optimizer"]["param_groups"])
        ]
        self.optimizer.load_state_dict({"state": slots, "param_groups": groups} | travelling)
        self.lr_schedule.load_state_dict(saved["lr_schedule"])

    def _names(self, model: nn.Module) -> list[str]:
        names = {parameter: name for name, parameter in model.named_parameters()}
        return [names[parameter] for parameter in self.parameters]


def build_phases(
    config: schema.Config,
    task: Task,
    model: nn.Module,
    groups: list[Group],
    runtime: Runtime,
    may_take_model: bool,
) -> list[Phase]:
    names = Needs.of(task).phases
    for name in config.phases.keys() - set(names):
        fix = suggest(name, names) if names else "drop it"
        raise UserError(f"phases.{name} is no phase of {type(task).__name__}; {fix}")
    parts = {name: submodule(task, model, name) for name in names or ("",)}
    trained = {parameter for part in parts.values() for parameter in part.parameters()}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in trained:
            raise UserError(
                f"{name} is in none of the task's phases; move it into one, or freeze it"
            )
    _, direction = config.train.selection(task.metric, task.direction)
    phases = []
    for name, part in parts.items():
        own, prefix = config.phases.get(name, schema.Phase()), name and f"phases.{name}."
        if name and not any(parameter.requires_grad for parameter in part.parameters()):
            raise UserError(f"the phase {name} has nothing to train; leave some of it unfrozen")
        wrapped = runtime.wrap(part)
        settings = _laid_over(config.optimizer, own.optimizer)
        optimizer = build_optimizer(
            f"{prefix}optimizer", settings, model, part, groups, may_take_model
        )
        settings = _laid_over(config.lr_schedule, own.lr_schedule)
        lr_schedule = build_lr_schedule(f"{prefix}lr_schedule", settings, optimizer, direction)
        clip = own.clip or config.train.clip
        phases.append(Phase(name, own.steps, clip, *wrapped, optimizer, lr_schedule))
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
