"""The averages that can be rebuilt from a run's snapshots, and their names."""

import re
import warnings
from collections.abc import Callable, Sequence

from torch import Tensor, nn

import ema
from ema.posthoc import candidates
from ema.posthoc.candidates import RAW, Candidate
from ema.schedules import Schedule
from trainer.config.schema import Ema
from trainer.errors import as_config_error
from trainer.store.run import Run
from trainer.train.averaging import decay_schedule
from trainer.train.frozen_base import resolved


def grid(run: Run) -> list[dict[str, Candidate]]:
    """All that a search may try, with a row for each end."""
    with as_config_error("posthoc"):
        rows = candidates.of_folder(run.path / "snapshots")
    return [{n if n == RAW else f"posthoc-{n}": each for n, each in row.items()} for row in rows]


def asked_for(
    settings: Ema, step: int, decays: Sequence[float], widths: Sequence[float]
) -> dict[str, Candidate]:
    found = {}
    for flag, kind, values in (("--decay", "ema", decays), ("--sigma-rel", "power", widths)):
        for value in sorted(values):
            with as_config_error(flag):
                schedule = _schedule(settings, kind, value)
            found[f"posthoc-{kind}-{value:.12g}"] = Candidate(schedule, step)
    return found


def schedule_named(settings: Ema, name: str) -> Schedule | None:
    """None unless the name, without its step, is like those that a search gives."""
    if name == "posthoc-mean":
        return ema.Uniform()
    match = re.fullmatch(r"posthoc-(ema|power)-(.+)", name)
    return _schedule(settings, match[1], float(match[2])) if match else None


def rebuild(
    run: Run, schedule: Schedule, step: int | None, fresh_model: Callable[[], nn.Module]
) -> ema.posthoc.Rebuilt:
    """Without the frozen base. The model is only asked for if a part of that has changed."""

    def resolve(reference: str) -> Tensor:
        return resolved(reference, dict(fresh_model().named_parameters(remove_duplicate=False)))

    # The callers look at `reliable`, and so need no warning.
    with as_config_error("posthoc"), warnings.catch_warnings(action="ignore"):
        return ema.posthoc.reconstruct(run.path / "snapshots", schedule, step, resolve=resolve)


def _schedule(settings: Ema, kind: str, value: float) -> Schedule:
    if kind == "power":
        return ema.Power(value)
    return decay_schedule(settings, ema.Constant(value).decay)
