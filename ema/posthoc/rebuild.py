"""Rebuilding the average of any schedule from a recording."""

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ema.checks import check_count
from ema.posthoc import profiles
from ema.posthoc.snapshots import (
    Recording,
)
from ema.schedules import Decay, as_schedule

MAX_ERROR = 0.1
"""Above this predicted error, rebuilt weights do not stand for their schedule."""


@dataclass(frozen=True)
class Rebuilt:
    weights: dict[str, Tensor]
    """The model's state dict, less any entry that is no tensor."""
    error: float
    """The predicted distance to the true average, over the raw weights' distance to it."""
    step: int
    mean_age: float = math.nan
    """The averaging length: how many steps old the weights in this average are, on average."""

    @property
    def reliable(self) -> bool:
        return self.error <= MAX_ERROR


def reconstruct(
    folder: str | os.PathLike[str], schedule: Decay, step: int | None = None
) -> Rebuilt:
    """The average that `schedule` would have had at `step`, by default the last snapshot's."""
    recording = Recording(Path(folder))
    step = recording.last if step is None else check_count(step, "step", least=1)
    if step > recording.last:
        raise ValueError(f"step is {step}, but the last snapshot is of step {recording.last}")
    target = as_schedule(schedule)
    fit = profiles.fit(recording.bases, target, step, recording.noise())
    weights = recording.combine(fit.coefficients, step)
    rebuilt = Rebuilt(weights, fit.error, step, profiles.mean_age(target, step))
    if not rebuilt.reliable:
        warnings.warn(
            f"{schedule} cannot be rebuilt at step {step} (predicted error {fit.error:.2g}); "
            "take snapshots more often, or track it live",
            stacklevel=2,
        )
    return rebuilt
