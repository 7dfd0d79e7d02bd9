"""A run's averages and its snapshot recorder, built from the `ema` settings."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import ema
from ema.schedules import Schedule, by_name
from ema.sharding import local
from tasks import Task
from trainer import console
from trainer.config import secrets
from trainer.config.instantiate import instantiate
from trainer.config.schema import Ema
from trainer.errors import UserError, as_config_error
from trainer.parallel.runtime import find_device
from trainer.train.frozen_base import FrozenBase
from trainer.train.optimizers import Phase, submodule

_COMMON_OPTIONS = ("every", "start", "dtype", "include", "exclude", "check_finite")
_WITHOUT_DECAY = ("ema.Uniform", "ema.Linear", "ema.Cosine")


@dataclass
class Averaging:
    """Everything that follows the live weights. A run without `ema.strategy` has none of it."""

    settings: Ema
    schedules: dict[str, Schedule] = field(default_factory=dict)
    """Each average's decay schedule, by its name."""
    averages: ema.Average | None = None
    recorder: ema.posthoc.Recorder | None = None
    reference: ema.Average | None = None
    """The weights of step 0, in an average that is never updated."""
    steps_per_update: float = 1
    """Below 1 if the averages follow an optimizer that takes several steps in its turn."""

    @property
    def stateful(self) -> dict[str, Any]:
        """The parts that a checkpoint holds, by their keys there."""
        parts = {"ema": self.averages, "recorder": self.recorder, "reference": self.reference}
        return {key: part for key, part in parts.items() if part is not None}

    def applied(self, name: str | None = None) -> AbstractContextManager[None]:
        if self.averages is None:
            return nullcontext()
        if self.settings.swap_in_place:
            return self.averages.applied(name, in_place=True)
        return self.averages.applied(name)  # a user's strategy may lack that option

    def switch_if_due(self, step: int) -> None:
        """Switch EMA: training goes on from the first average."""
        every = self.settings.switch_every
        if self.averages and every and step and step % every == 0:
            self.averages.copy_to()


def build_averaging(
    settings: Ema,
    task: Task,
    model: nn.Module,
    phases: list[Phase],
    device: torch.device,
    samples_per_step: int,
    fresh: bool,
) -> Averaging:
    """The averages of the task's `averaged_part`. `device` is the model's."""
    if not settings.strategy:
        return Averaging(settings)
    needs = task.needs
    part = submodule(task, model, needs.averaged_part)
    # The phase whose optimizer a strategy may follow.
    owners = (phase for phase in phases if f"{needs.averaged_part}.".startswith(f"{phase.name}."))
    phase = next(owners, phases[-1])
    schedules = build_schedules(settings, samples_per_step * needs.steps_per_update, fresh)
    averages = _create(settings, schedules, part, phase.optimizer, device)
    if not isinstance(averages, ema.OptimizerEMA):
        return Averaging(settings, schedules, averages, steps_per_update=needs.steps_per_update)
    if problem := _why_not_one_optimizer(task, part, phase, phases):
        raise UserError(
            f"ema.strategy is {settings.strategy}, which follows each step of one optimizer, "
            f"but {problem}; use ema.strategy=parameter_list"
        )
    return Averaging(settings, schedules, averages, steps_per_update=1 / phase.steps)


def build_recorder(
    averaging: Averaging, model: nn.Module, base: FrozenBase, folder: Path
) -> ema.posthoc.Recorder | None:
    settings = averaging.settings
    if averaging.averages is None or not settings.snapshot_every:
        return None
    return ema.posthoc.Recorder(
        model,
        folder,
        settings.snapshot_every,
        limit=settings.snapshot_limit,
        dtype=getattr(torch, settings.snapshot_dtype),
        like=averaging.averages,
        refer=base.reference if base.names else None,
        device=_own_device(settings),
    )


def decay_schedule(settings: Ema, decay: float) -> Schedule:
    """The run's kind of schedule with this decay; a constant if that kind takes no decay."""
    schedule = settings.schedule
    if schedule is None or (settings.decay is None and schedule["_target_"] in _WITHOUT_DECAY):
        return ema.Constant(decay)
    return instantiate("ema.schedule", schedule, decay)


def build_schedules(
    settings: Ema, samples_per_update: int, fresh: bool = True
) -> dict[str, Schedule]:
    """The run's averages by name: for `ema.decay`, then `ema.sigma_rel`, then `ema.half_life`."""
    makers: dict[str, Callable[[float], Schedule]] = {
        "decay": lambda value: decay_schedule(settings, value),
        "sigma_rel": ema.Power,
        # The setting counts samples. The schedule, and so the average's name, counts updates.
        "half_life": lambda samples: ema.HalfLife(samples / samples_per_update),
    }
    named: dict[str, Schedule] = {}
    for key, make in makers.items():
        if (given := getattr(settings, key)) is not None:
            with as_config_error(f"ema.{key}"):
                more = by_name(_as_schedules(f"ema.{key}", given, make))
                # An older run kept the later of two with one name, and must resume that way.
                if fresh and (twice := named.keys() & more.keys()):
                    raise ValueError(f"two averages are named {min(twice)}; rename one")
            named |= more
    if not named and settings.schedule is None:
        raise UserError("ema.decay has no value; set one, such as ema.decay=0.999")
    with as_config_error("ema.schedule"):
        return named or by_name(instantiate("ema.schedule", settings.schedule or {}))


def _as_schedules(key: str, given: Any, make: Callable[[float], Schedule]) -> Any:
    """The same value, list or dict, with schedules in it."""
    if isinstance(given, list):
        return [_as_schedules(key, value, make) for value in given]
    if not isinstance(given, dict):
        return make(given)
    if "_target_" in given:
        return instantiate(key, given)
    return {name: _as_schedules(key, value, make) for name, value in given.items()}


def _create(
    settings: Ema,
    schedules: dict[str, Schedule],
    model: nn.Module,
    optimizer: Any,
    model_device: torch.device,
) -> ema.Average:
    device = _own_device(settings)
    if settings.dtype == "float64" and (device or model_device).type == "mps":
        raise UserError("ema.dtype is float64, which MPS lacks; add ema.device=cpu, or drop it")
    strategy = str(settings.strategy)
    with as_config_error("ema"):
        abilities = ema.capabilities(strategy)
    options = {name: getattr(settings, name) for name in _COMMON_OPTIONS}
    options |= secrets.revealed(settings.options, "ema.options")
    options |= {"device": device, "decay": schedules}
    if settings.sync_every:
        options["sync_every"] = settings.sync_every
    if settings.buffers == "copy" and not abilities.trainable_only:  # else they are copied anyway
        options["buffers"] = "copy"
    if abilities.options is not None and (unknown := sorted(options.keys() - abilities.options)):
        fix = "use +ema=rollout" if unknown == ["sync_every"] else "drop it"
        raise UserError(f"ema.{unknown[0]} is no option of {strategy}; {fix}")
    # Every strategy tracks at least what is trained.
    tracks_frozen = abilities.trainable_only is False
    tracked = [p for p in model.parameters() if tracks_frozen or p.requires_grad]
    _check_memory(settings, tracked, len(schedules), device or model_device)
    with as_config_error("ema", ValueError, TypeError, OSError, ImportError):
        averages = ema.create(strategy, model, optimizer, **options)
    if not hasattr(averages, "applied"):
        raise UserError(f"ema.strategy is {strategy}, which must give an ema.Average")
    return averages


def _own_device(settings: Ema) -> torch.device | None:
    return find_device(settings.device, "ema.device") if settings.device else None


def _why_not_one_optimizer(
    task: Task, averaged: nn.Module, phase: Phase, phases: list[Phase]
) -> str | None:
    """What keeps an average from updating at each step of this phase's optimizer."""
    trained = {parameter for each in phases for parameter in each.parameters}
    if (trained - set(phase.parameters)) & set(averaged.parameters()):
        return f"{type(task).__name__} has several, and no averaged_part within one"
    if task.needs.steps_per_update > 1:
        return "this task updates its averages less often"
    return None


def _check_memory(settings: Ema, tracked: list[Any], count: int, device: torch.device) -> None:
    if settings.include or settings.exclude:
        return  # only the library knows what these leave
    elements = sum(local(p).numel() for p in tracked if not nn.parameter.is_lazy(p))
    needed = elements * getattr(torch, settings.dtype or "float32").itemsize * count
    if needed > (capacity := _capacity(device)):
        raise UserError(
            f"ema: {count} averages need {console.size(needed)}, and {device} has "
            f"{console.size(capacity)}; track fewer, or set ema.dtype=bfloat16 or ema.device=cpu"
        )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [psutil.virtual_memory().total]
    # psutil reports the host's memory, also inside a container that is given less.
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
