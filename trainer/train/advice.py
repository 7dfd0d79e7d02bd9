"""What the data and the averages are, said before any time is spent on them."""

import math
import shutil
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

import ema
from ema.schedules import Schedule
from ema.sharding import local
from trainer import console
from trainer.config.schema import Config, Ema
from trainer.errors import UserError, blaming
from trainer.parallel import ranks
from trainer.store.run import Run
from trainer.train import groups
from trainer.train.optimizers import Plateau
from trainer.train.state import TrainState

_RAMPS = (ema.Warmup, ema.InversePower, ema.Ramp, ema.Debiased)
_MOST_INITIAL_SHARE, _LEAST_RAMP_HORIZON = 0.01, 10


def announce(state: TrainState, run: Run, chose_decay: bool) -> None:
    steps, device, mode = state.config.train.steps, state.runtime.device, state.runtime.parallel
    where = f"{ranks.WORLD_SIZE} {device.type} ranks ({mode})" if mode else device
    epochs = (
        f" ({count:g} epoch{'s' * (count != 1)})" if (count := state.config.train.epochs) else ""
    )
    console.say(f"Training for {steps:,} steps{epochs} on {where}: {run}")
    if state.config.train.parallel == "fsdp" and not mode:
        console.warn(
            "train.parallel is fsdp, but one process shards nothing; start it with torchrun"
        )
    if data := state.task.data_summary():
        console.say(f"Data: {data}")
    _check_evaluations(state)
    for line in groups.describe(state.groups):
        console.say(line)
    if state.averages:
        with blaming("ema.schedule"):
            acts, interval = state.averages.acts, state.steps_per_update
            describe(state.config, state.schedules, acts, chose_decay, interval)
    if state.active:
        console.say(f"Training reads {state.active}, so another decay for it needs another run")
    if recorder := state.recorder:
        count = math.ceil((steps - state.progress.step) / recorder.snapshot_every)
        stored = (p for name, p in state.model.named_parameters() if name not in state.base.names)
        model = sum(p.numel() for p in stored if not nn.parameter.is_lazy(p))
        needed = count * recorder.snapshot_bytes + 2 * 4 * model  # and the first and newest weights
        console.say(
            f"posthoc: {count} snapshot{'s' * (count != 1)} will take about {size(needed)} of disk"
        )
        if needed > (free := shutil.disk_usage(run.path).free):
            console.warn(f"only {size(free)} of disk is free; raise ema.snapshot_every")


def _check_evaluations(state: TrainState) -> None:
    settings = state.config.train
    plateaus = [p.lr_schedule for p in state.phases if isinstance(p.lr_schedule, Plateau)]
    waits = {"train.patience": settings.patience} if settings.patience else {}
    if plateaus:
        waits["lr_schedule.patience"] = 1 + max(plateau.patience for plateau in plateaus)
    for key, wait in waits.items():
        if (wait + 1) * settings.eval_every >= settings.steps:
            count = math.ceil(settings.steps / settings.eval_every)
            problem = f"{key} can never run out, since the run evaluates only {count} times"
            console.warn(f"{problem}; lower train.eval_every")


def describe(
    config: Config, schedules: Mapping[str, Schedule], acts: bool, chosen: bool, interval: float = 1
) -> None:
    """Say what each average is, and warn of those that cannot be what was meant.

    Args:
        acts: whether the first acts.
        chosen: whether the user picked the decays, and so expects them to matter.
        interval: the steps for each update.
    """
    settings, steps = config.ema, int(config.train.steps / interval + 1e-6)
    unit = "steps" if interval == 1 else "updates"
    if (updates := steps - settings.start) < settings.every:
        key, value = ("start", settings.start) if updates < 1 else ("every", settings.every)
        console.warn(f"ema.{key} is {value}, so nothing is averaged in {steps} {unit}; lower it")
        return
    for index, (name, schedule) in enumerate(schedules.items()):
        acting = acts and index == 0
        synced = acting and (settings.sync_every or math.inf) <= steps
        final, share = schedule(updates), 0.0 if synced else initial_share(schedule, updates)
        span = f"horizon {horizon(final):,.0f}"
        span = f"synced every {settings.sync_every}" if synced and final == 1 else span
        figures = f"final decay {final:.6g}, {span} {unit}, initial weights {share:.2%}"
        console.say(f"{name}{' (acts)' * acting}: {figures}")
        if share > _MOST_INITIAL_SHARE:
            problem = f"will still be {share:.1%} initial weights after {updates:,} updates"
            console.warn(f"{name} {problem}; {', or '.join(_ways_to_forget(schedule, updates))}")
        if isinstance(schedule, _RAMPS) and not acting:
            _check_ramp(name, schedule, updates, cap_matters=chosen or len(schedules) > 1)


def horizon(decay: float) -> float:
    return 1 / (1 - decay) if decay < 1 else math.inf


def initial_share(schedule: Schedule, updates: int) -> float:
    share = 1.0
    for n in range(1, updates + 1):
        if (share := share * schedule(n)) < 1e-9:
            break
    return share


def _ways_to_forget(schedule: Schedule, updates: int) -> Iterator[str]:
    """The changes that would really bring this average's share of the initial weights down."""
    if isinstance(schedule, ema.HalfLife):
        yield "shorten its half-life"
    elif isinstance(schedule, (ema.Constant, *_RAMPS)):
        rate = float(f"{1.05 * (1 - _MOST_INITIAL_SHARE ** (1 / updates)):.2g}")  # rounded up
        yield f"lower its decay to {max(0, 1 - rate):.12g}"
    else:
        yield "give its schedule lower decays"
    if schedule(updates) < 1:
        yield "train longer"


def _check_ramp(name: str, schedule: Any, updates: int, cap_matters: bool) -> None:
    final, cap = schedule(updates), schedule.decay
    # Ramp and Debiased only approach their cap; with half its horizon they have felt it.
    goal = cap if isinstance(schedule, ema.Warmup | ema.InversePower) else 1 - 2 * (1 - cap)
    if final >= goal or cap == 1:
        return
    if horizon(final) < _LEAST_RAMP_HORIZON:
        keys = vars(schedule).keys() & {"offset", "warmups", "inv_gamma"}
        console.warn(
            f"{name} never gets going: its decay is only {final:.3g} at the end, so it is nearly "
            f"the raw weights; {''.join(f'lower ema.schedule.{k}, or ' for k in keys)}train longer"
        )
    elif cap_matters:
        reached = bisect_left(range(10**15), goal - 1e-15, lo=updates, key=schedule)
        console.warn(
            f"{name} {'reaches' if goal == cap else 'nears'} its cap only at step {reached:,}, so "
            f"higher decays give the same curve; use decays below {final:.5g}, or train longer"
        )


def check_memory(settings: Ema, tracked: list[Any], averages: int, device: torch.device) -> None:
    if settings.include or settings.exclude:
        return  # then it is not clear
    elements = sum(local(p).numel() for p in tracked if not nn.parameter.is_lazy(p))
    needed = elements * getattr(torch, settings.dtype or "float32").itemsize * averages
    if needed > (capacity := _capacity(device)):
        raise UserError(
            f"ema: {averages} averages need {size(needed)}, and {device} has {size(capacity)}; "
            "track fewer, or set ema.dtype=bfloat16 or ema.device=cpu"
        )


def _capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [psutil.virtual_memory().total]
    # psutil reports the host's memory, also inside a container that is given less.
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
