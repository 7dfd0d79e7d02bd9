"""From the `ema` settings to schedules, averages and the snapshot recorder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import ema
from ema.schedules import Schedule, by_name
from trainer.config import secrets
from trainer.config.instantiate import instantiate
from trainer.config.schema import Config, Ema
from trainer.errors import UserError, blaming
from trainer.parallel.runtime import find_device
from trainer.train import advice
from trainer.train.optimizers import Phase, submodule
from trainer.train.state import TrainState

_COMMON_OPTIONS = ("every", "start", "dtype", "include", "exclude", "check_finite")
_WITHOUT_DECAY = ("ema.Uniform", "ema.Linear", "ema.Cosine")


def decay_schedule(settings: Ema, decay: float) -> Schedule:
    """The run's kind of schedule with this decay; a constant if that kind takes no decay."""
    schedule = settings.schedule
    if schedule is None or (settings.decay is None and schedule["_target_"] in _WITHOUT_DECAY):
        return ema.Constant(decay)
    return instantiate("ema.schedule", schedule, decay)


def build_schedules(
    config: Config, fresh: bool = True, steps_per_update: int = 1
) -> dict[str, Schedule]:
    """The run's averages by name: for `ema.decay`, then `ema.sigma_rel`, then `ema.half_life`."""
    settings = config.ema
    samples = config.train.batch_size * config.train.accumulate * steps_per_update
    makers: dict[str, Callable[[float], Schedule]] = {
        "decay": lambda value: decay_schedule(settings, value),
        "sigma_rel": ema.Power,
        "half_life": lambda value: ema.HalfLife(value / samples),
    }
    named: dict[str, Schedule] = {}
    for key, make in makers.items():
        if (given := getattr(settings, key)) is not None:
            with blaming(f"ema.{key}"):
                more = by_name(_each(f"ema.{key}", given, make))
                # A saved run may have kept only the later of the two, and must go on that way.
                if fresh and (twice := named.keys() & more.keys()):
                    raise ValueError(f"two averages are named {min(twice)}; rename one")
            named |= more
    if not named and settings.schedule is None:
        raise UserError("ema.decay has no value; set one, such as ema.decay=0.999")
    with blaming("ema.schedule"):
        return named or by_name(instantiate("ema.schedule", settings.schedule or {}))


def _each(key: str, given: Any, make: Callable[[float], Schedule]) -> Any:
    """The same value, list or dict, with schedules in it."""
    if isinstance(given, list):
        return [_each(key, value, make) for value in given]
    if not isinstance(given, dict):
        return make(given)
    if "_target_" in given:
        return instantiate(key, given)
    return {name: _each(key, value, make) for name, value in given.items()}


def attach_averages(state: TrainState, folder: Path, fresh: bool) -> None:
    settings, task, part = state.config.ema, state.task, state.needs.averaged_part
    model = submodule(task, state.model, part)
    # The optimizer that a strategy may follow.
    phase = next((p for p in state.phases if f"{part}.".startswith(f"{p.name}.")), state.phases[-1])
    state.schedules = build_schedules(state.config, fresh, state.needs.steps_per_update)
    state.steps_per_update = state.needs.steps_per_update
    device = find_device(settings.device, "ema.device") if settings.device else None
    if settings.dtype == "float64" and (device or state.runtime.device).type == "mps":
        raise UserError("ema.dtype is float64, which MPS lacks; add ema.device=cpu, or drop it")
    strategy = str(settings.strategy)
    with blaming("ema"):
        abilities = ema.capabilities(strategy)
    options = {name: getattr(settings, name) for name in _COMMON_OPTIONS}
    options |= secrets.revealed(settings.options, "ema.options")
    options |= {"device": device, "decay": state.schedules}
    if settings.sync_every:
        options["sync_every"] = settings.sync_every
    if settings.buffers == "copy" and not abilities.trainable_only:  # else they are copied anyway
        options["buffers"] = "copy"
    if abilities.options is not None and (odd := sorted(options.keys() - abilities.options)):
        fix = "use +ema=rollout" if odd == ["sync_every"] else "drop it"
        raise UserError(f"ema.{odd[0]} is no option of {strategy}; {fix}")
    # Every strategy tracks at least what is trained.
    everything = abilities.trainable_only is False
    tracked = [p for p in model.parameters() if everything or p.requires_grad]
    advice.check_memory(settings, tracked, len(state.schedules), device or state.runtime.device)
    with blaming("ema", ValueError, TypeError, OSError, ImportError):
        state.averages = ema.create(strategy, model, phase.optimizer, **options)
    if not hasattr(state.averages, "applied"):
        raise UserError(f"ema.strategy is {strategy}, which must give an ema.Average")
    if isinstance(state.averages, ema.OptimizerEMA):
        _check_following(state, phase, model)
        state.steps_per_update = 1 / phase.steps
    if every := settings.snapshot_every:
        dtype = getattr(torch, settings.snapshot_dtype)
        state.recorder = ema.posthoc.Recorder(
            state.model,
            folder / "snapshots",
            every,
            dtype=dtype,
            like=state.averages,
            refer=state.base.reference if state.base.names else None,
            device=device,
        )


def _check_following(state: TrainState, phase: Phase, averaged: torch.nn.Module) -> None:
    """Such an average updates at each step of one optimizer, and holds that one's parameters."""
    name, others = type(state.task).__name__, [p for p in state.phases if p is not phase]
    unfollowed = {parameter for other in others for parameter in other.parameters}
    if (unfollowed - set(phase.parameters)) & set(averaged.parameters()):
        problem = f"{name} has several, and no averaged_part within one"
    elif state.steps_per_update > 1:
        problem = "this task updates its averages less often"
    else:
        return
    strategy = (
        f"ema.strategy is {state.config.ema.strategy}, which follows each step of one optimizer"
    )
    raise UserError(f"{strategy}, but {problem}; use ema.strategy=parameter_list")
