"""What a run prints before it trains: its data, its averages, and warnings about them."""

import math
import shutil
from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

import ema
from ema.schedules import Schedule
from trainer import console
from trainer.config.schema import Train
from trainer.errors import as_config_error
from trainer.parallel import ranks
from trainer.store.run import Run
from trainer.train import groups
from trainer.train.averaging import Averaging
from trainer.train.optimizers import Phase, Plateau
from trainer.train.state import TrainState

_RAMPS = (ema.Warmup, ema.InversePower, ema.Ramp, ema.Debiased)
_MOST_INITIAL_SHARE, _LEAST_RAMP_HORIZON = 0.01, 10


def announce(state: TrainState, run: Run, chose_decay: bool) -> None:
    """`chose_decay`: whether the user set `ema.decay`, and so expects it to matter."""
    settings, averaging, runtime = state.settings, state.averaging, state.runtime
    length, where = f"{settings.steps:,} steps", str(runtime.device)
    if settings.epochs:
        length += f" ({console.counted(settings.epochs, 'epoch')})"
    if runtime.parallel:
        where = f"{ranks.WORLD_SIZE} {runtime.device.type} ranks ({runtime.parallel})"
    console.say(f"Training for {length} on {where}: {run}")
    if settings.parallel == "fsdp" and not runtime.parallel:
        console.warn(
            "train.parallel is fsdp, but one process shards nothing; start it with torchrun"
        )
    if data := state.task.data_summary():
        console.say(f"Data: {data}")
    _check_evaluations(settings, state.phases)
    for line in groups.describe(state.groups):
        console.say(line)
    if averaging.averages:
        with as_config_error("ema.schedule"):
            describe(averaging, settings.steps, averaging.averages.acts, chose_decay)
    if state.active:
        console.say(f"Training reads {state.active}, so another decay for it needs another run")
    if averaging.recorder:
        stored = [p for name, p in state.model.named_parameters() if name not in state.base.names]
        _check_disk(averaging.recorder, stored, settings.steps - state.progress.step, run.path)


def _check_disk(
    recorder: ema.posthoc.Recorder, parameters: list[nn.Parameter], steps: int, folder: Path
) -> None:
    count = math.ceil(steps / recorder.snapshot_every)
    if thinned := count > (room := recorder.room() or count):
        count = room
    model_bytes = 4 * sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))
    needed = count * recorder.snapshot_bytes + 2 * model_bytes  # and the first and newest weights
    snapshots = console.counted(count, "snapshot")
    snapshots = f"at most {snapshots}" if thinned else snapshots
    console.say(f"posthoc: {snapshots} will take about {console.size(needed)} of disk")
    if needed > (free := shutil.disk_usage(folder).free):
        console.warn(f"only {console.size(free)} of disk is free; raise ema.snapshot_every")


def _check_evaluations(settings: Train, phases: list[Phase]) -> None:
    plateaus = [p.lr_schedule for p in phases if isinstance(p.lr_schedule, Plateau)]
    waits = {"train.patience": settings.patience} if settings.patience else {}
    if plateaus:
        waits["lr_schedule.patience"] = 1 + max(plateau.patience for plateau in plateaus)
    for key, wait in waits.items():
        if (wait + 1) * settings.eval_every >= settings.steps:
            count = math.ceil(settings.steps / settings.eval_every)
            problem = f"{key} can never run out, since the run evaluates only {count} times"
            console.warn(f"{problem}; lower train.eval_every")


def describe(averaging: Averaging, steps: int, first_acts: bool, chose_decay: bool) -> None:
    """Say what each average is, and warn of those that cannot be what was meant."""
    settings, schedules = averaging.settings, averaging.schedules
    steps = int(steps / averaging.steps_per_update + 1e-6)
    unit = "steps" if averaging.steps_per_update == 1 else "updates"
    if (updates := steps - settings.start) < settings.every:
        key, value = ("start", settings.start) if updates < 1 else ("every", settings.every)
        console.warn(f"ema.{key} is {value}, so nothing is averaged in {steps} {unit}; lower it")
        return
    for index, (name, schedule) in enumerate(schedules.items()):
        acting = first_acts and index == 0
        synced = acting and (settings.sync_every or math.inf) <= steps
        final, share = schedule(updates), 0.0 if synced else initial_share(schedule, updates)
        span = f"horizon {horizon(final):,.0f} {unit}"
        if synced and final == 1:
            span = f"synced every {settings.sync_every} {unit}"
        if isinstance(
            schedule, ema.HalfLife
        ):  # ema.half_life counts samples, and the name does not
            span += f", half-life {schedule.steps:,.6g} {unit}"
        label = f"{name} (acts)" if acting else name
        console.say(f"{label}: final decay {final:.6g}, {span}, initial weights {share:.2%}")
        if share > _MOST_INITIAL_SHARE:
            problem = f"will still be {share:.1%} initial weights after {updates:,} updates"
            console.warn(f"{name} {problem}; {', or '.join(_ways_to_forget(schedule, updates))}")
        if isinstance(schedule, _RAMPS) and not acting:
            _check_ramp(name, schedule, updates, cap_matters=chose_decay or len(schedules) > 1)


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
    # Ramp and Debiased never reach their cap, so half of its horizon counts as near enough.
    goal = cap if isinstance(schedule, ema.Warmup | ema.InversePower) else 1 - 2 * (1 - cap)
    if final >= goal or cap == 1:
        return
    if horizon(final) < _LEAST_RAMP_HORIZON:
        keys = vars(schedule).keys() & {"offset", "warmups", "inv_gamma"}
        fixes = [*(f"lower ema.schedule.{key}" for key in keys), "train longer"]
        console.warn(
            f"{name} never gets going: its decay is only {final:.3g} at the end, so it is nearly "
            f"the raw weights; {', or '.join(fixes)}"
        )
    elif cap_matters:
        reached = bisect_left(range(10**15), goal - 1e-15, lo=updates, key=schedule)
        console.warn(
            f"{name} {'reaches' if goal == cap else 'nears'} its cap only at step {reached:,}, so "
            f"higher decays give the same curve; use decays below {final:.5g}, or train longer"
        )
