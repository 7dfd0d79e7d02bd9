"""A Lightning callback: `Trainer(callbacks=[EMACallback(decay=[0.99, 0.999])])`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torchmetrics import Metric

from ema.average import Average
from ema.integrations import Follower

__all__ = ["EMACallback"]


class EMACallback(Callback):
    """Keeps averages of the module, and logs each validation metric for each of them.

    The raw weights keep the metric's own name; an average's is `<metric>/<average>`, such as
    `val_loss/ema-0.999`, which `ModelCheckpoint` can monitor. The averages are in `average`, and
    in every checkpoint.

    Args:
        strategy: a name that `ema.create` knows.
        **options: the strategy's options, such as `decay`.

    Example::

        callback = EMACallback(decay=[0.99, 0.999])
        lightning.Trainer(callbacks=[callback]).fit(module)
        weights = callback.average.weights("ema-0.999")
    """

    def __init__(self, strategy: str = "state_dict", **options: Any) -> None:
        self._strategy, self._options = strategy, options
        self._follower: Follower | None = None
        self._loaded: dict[str, Any] | None = None
        self._scores: dict[str, float] = {}

    @property
    def average(self) -> Average:
        """The averages. Reading this before `trainer.fit()` raises a `RuntimeError`."""
        if self._follower is None:
            raise RuntimeError("there is no average yet; call trainer.fit() first")
        return self._follower.average

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._follower and stage == "fit":  # a second fit has new optimizers
            self._loaded = self._loaded or self.average.state_dict()
            self._follower.detach()
            self._follower = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow(trainer, pl_module)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._follower:
            self._follower.end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scores = {}
        if trainer.sanity_checking or not (self._follower or self._loaded):
            return
        self._follow(trainer, pl_module)
        devices = [pl_module.device] if pl_module.device.type == "cuda" else []
        for name in self.average.names:
            # Each pass starts from the random state that the raw weights' pass will have.
            with torch.random.fork_rng(devices), self.average.applied(name):
                scores = _validate(trainer, pl_module)
            self._scores |= {f"{metric}/{name}": value for metric, value in scores.items()}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pl_module.log_dict(self._scores, sync_dist=True, add_dataloader_idx=False)

    def state_dict(self) -> dict[str, Any]:
        return self.average.state_dict() if self._follower else self._loaded or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._follower:
            self.average.load_state_dict(state_dict)
        else:
            self._loaded = state_dict

    def _follow(self, trainer: Trainer, module: LightningModule) -> None:
        if self._follower is None:
            # Without training there is no optimizer, and its parameters are the trainable ones.
            idle = self._strategy == "optimizer_state" and not trainer.optimizers
            strategy = "parameter_list" if idle else self._strategy
            self._follower = Follower(strategy, module, trainer.optimizers, self._options)
        if self._loaded:
            self.average.load_state_dict(self._loaded)
            self._loaded = None


def _validate(trainer: Trainer, module: LightningModule) -> dict[str, float]:
    """The module's own validation hooks. Lightning's loop would also run every other callback."""
    loaders = trainer.val_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    loaders = (
        loaders
        if isinstance(loaders, list | tuple) and len(trainer.num_val_batches) == len(loaders)
        else [loaders]
    )
    log = _Log()
    with _logging_to(log, module):
        module.on_validation_epoch_start()
        for index, (loader, limit) in enumerate(zip(loaders, trainer.num_val_batches, strict=True)):
            which = [index] if len(loaders) > 1 else []
            log.suffix = f"/dataloader_idx_{index}" if which else ""
            for number, batch in enumerate(
                islice(loader, None if limit == float("inf") else int(limit))
            ):
                batch = module._on_before_batch_transfer(
                    trainer.precision_plugin.convert_input(batch), index
                )
                log.batch = batch = trainer.strategy.batch_to_device(batch, dataloader_idx=index)
                module.on_validation_batch_start(batch, number, *which)
                outputs = trainer.strategy.validation_step(batch, number, *which)
                module.on_validation_batch_end(outputs, batch, number, *which)
        log.batch, log.suffix = None, ""
        module.on_validation_epoch_end()
    return log.results()


@contextmanager
def _logging_to(log: "_Log", module: LightningModule) -> Iterator[None]:
    vars(module)["log"] = log
    try:
        yield
    finally:
        del vars(module)["log"]


class _Log:
    """Stands in for `LightningModule.log`, and reduces over the epoch as Lightning does."""

    def __init__(self) -> None:
        self.batch: Any = None
        self.suffix = ""
        self._values: dict[str, list[tuple[float, int]]] = defaultdict(list)
        self._reductions: dict[str, str] = {}
        self._metrics: dict[str, Metric] = {}

    def __call__(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        name += self.suffix if options.get("add_dataloader_idx", True) else ""
        if isinstance(value, Metric):
            self._metrics[name] = value
            return
        size = options.get("batch_size") or (
            1 if self.batch is None else extract_batch_size(self.batch)
        )
        self._values[name].append((float(value), size))
        reduction = options.get("reduce_fx", "mean")
        self._reductions[name] = getattr(reduction, "__name__", reduction)

    def results(self) -> dict[str, float]:
        results = {name: float(metric.compute()) for name, metric in self._metrics.items()}
        for metric in self._metrics.values():
            metric.reset()
        for name, pairs in self._values.items():
            reduce: Any = {"sum": sum, "min": min, "max": max}.get(self._reductions[name])
            mean = sum(value * size for value, size in pairs) / sum(size for _, size in pairs)
            results[name] = reduce(value for value, _ in pairs) if reduce else mean
        return results
