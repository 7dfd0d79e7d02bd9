"""Which metric a Lightning run selects by, and which average that is a metric of."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

KEY = "ema_selected_by"  # in a checkpoint


def choosers(trainer: Any, path: object = None) -> list[ModelCheckpoint | EarlyStopping]:
    """The callbacks that go by a metric. One that keeps the checkpoint at `path` comes first."""
    savers = [each for each in trainer.callbacks if isinstance(each, ModelCheckpoint)]
    stoppers = [each for each in trainer.callbacks if isinstance(each, EarlyStopping)]
    keeping = [saver for saver in savers if str(path) in saver.best_k_models]
    every: list[ModelCheckpoint | EarlyStopping] = [*keeping, *savers, *stoppers]
    return [each for each in every if each.monitor]


def monitored(trainer: Any, path: object = None) -> str | None:
    """The metric that selected the checkpoint at `path`, or else the one that the run goes by."""
    return next((each.monitor for each in choosers(trainer, path)), None)


def average_of(metric: str | None, names: Iterable[str]) -> str | None:
    fitting = [name for name in names if metric and metric.endswith(f"/{name}")]
    return max(fitting, key=len, default=None)
