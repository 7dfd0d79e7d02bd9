"""Refusing to train for longer under a learning rate that was planned for the run's old length."""

import warnings
from collections.abc import Collection
from typing import Any

import torch

from trainer.config.instantiate import instantiate
from trainer.config.schema import Config, flatten
from trainer.errors import UserError

_PEEK = 10  # steps; a schedule with restarts is at 0 for one


def check(before: Config, steps: int, typed: Collection[str]) -> None:
    """`steps` is the new length. The user confirms a schedule by typing one of its keys again."""
    if steps <= (old := before.train.steps):
        return
    schedules = {"lr_schedule": before.lr_schedule}
    for name, phase in before.phases.items():
        shared = before.lr_schedule if "_target_" not in phase.lr_schedule else {}
        if phase.lr_schedule:
            schedules[f"phases.{name}.lr_schedule"] = shared | phase.lr_schedule
    for prefix, settings in schedules.items():
        own = flatten(settings, f"{prefix}.")
        if own.keys() & typed:
            continue
        for key, value in own.items():
            if value == old and key.endswith(("steps", "T_max", "total_iters")):
                raise UserError(
                    f"{key} is {old}, and a run of {steps} steps would have had other learning "
                    f"rates; add {key}={old} to go on at the final rate, or start a new run"
                )
        if _has_run_out(prefix, settings, old):
            problem = f"{prefix} has fallen to a learning rate of 0 by step {old}"
            raise UserError(f"{problem}, so more steps would change nothing; start a new run")


def _has_run_out(key: str, settings: dict[str, Any], step: int) -> bool:
    """Runs the schedule on a stand-in, since its length may be the sum of several settings."""
    if settings["_target_"].startswith("trainer.lr.constant"):
        return False
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1.0, momentum=0.9), []
    try:
        with warnings.catch_warnings(action="ignore"):
            schedule = instantiate(key, settings, optimizer)
            for done in range(1, step + _PEEK):
                schedule.step()
                if done >= step:
                    rates.append(optimizer.param_groups[0]["lr"])
    except Exception:  # it needs the real optimizer, or a metric
        return False
    return not any(rates)
