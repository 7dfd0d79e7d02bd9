"""Post-hoc averaging: the average of any schedule, from a run's recording or its checkpoints."""

from ema.posthoc.checkpoint_average import CheckpointAverage
from ema.posthoc.checkpoints import soup
from ema.posthoc.intervals import Difference
from ema.posthoc.movement import MAX_ERROR
from ema.posthoc.rebuild import Rebuilt, reconstruct
from ema.posthoc.recorder import Recorder
from ema.posthoc.selection import Selection

__all__ = [
    "MAX_ERROR",
    "CheckpointAverage",
    "Difference",
    "Rebuilt",
    "Recorder",
    "Selection",
    "reconstruct",
    "soup",
]
