"""Post-hoc averaging: record a run once, then rebuild the average of any schedule from it."""

from ema.posthoc.rebuild import MAX_ERROR, Rebuilt, reconstruct
from ema.posthoc.recorder import Recorder

__all__ = ["MAX_ERROR", "Rebuilt", "Recorder", "reconstruct"]
