"""What averaging gained on test: differences to the raw weights, paired over the samples."""

import math
from collections.abc import Mapping
from typing import Any

from ema.posthoc import intervals
from ema.posthoc.intervals import Difference
from tasks import Task

Scores = Mapping[str, float]
"""What `Evaluator.measure` gives, which may know their samples."""
Differences = dict[str, dict[str, float]]
"""By metric, the `mean`, `low` and `high` of a difference."""


def samples_of(score: float) -> intervals.Samples:
    return [group.numpy() for group in getattr(score, "samples", ())]


def differences(ours: Scores, theirs: Scores, task: Task) -> Differences:
    """A yardstick such as `frechet_floor` does not depend on the weights, and is left out."""
    names = [n for n in ours if n in theirs and n not in task.metric_baselines.values()]
    pairs = {name: (ours[name], theirs[name]) for name in names}
    return {
        name: intervals.paired(a - b, samples_of(a), samples_of(b))._asdict()
        for name, (a, b) in pairs.items()
    }


def from_json(saved: Mapping[str, Any]) -> Difference:
    """JSON has null where a number is not finite."""
    return Difference(**{key: math.nan if v is None else v for key, v in saved.items()})
