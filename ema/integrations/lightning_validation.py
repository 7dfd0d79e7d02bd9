"""Running Lightning's own validation loop for an average, and leaving no trace of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger, Logger
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng

from ema.average import Average
from ema.integrations.attributes import Attributes


class Validator:
    """Scores each average before the raw weights' validation.

    A module may carry something from one validation to the next, such as its best score so far.
    Each average has its own copy of that, unless the module changes it between validations.
    """

    def __init__(self) -> None:
        self._after_raw = Attributes([])
        self._carried: dict[str, tuple[Attributes, set[Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Validator, ()  # what it carries is of this process's objects

    def scores(
        self, trainer: Trainer, loop: Any, run: Callable[[], Any], average: Average
    ) -> dict[str, Any]:
        """Each metric of each average, as `<metric>/<average>`. `run` runs the `loop`."""
        if trainer.state.fn == "fit":
            loop.setup_data()  # once for all the passes
        start, scores = Attributes(trainer.lightning_module.modules()), {}
        changed = start.differences(self._after_raw)
        for name in average.names:
            with unseen(trainer, loop, average.names), ExitStack() as undo:
                undo.callback(start.put_back)
                before = dict(trainer.callback_metrics)
                with average.applied(name):
                    self._run_with_own_state(trainer, run, name, changed)
                for key, value in trainer.callback_metrics.items():
                    if value is not before.get(key) and not _of_an_average(key, average.names):
                        scores[f"{key}/{name}"] = value
        return scores

    def _run_with_own_state(
        self, trainer: Trainer, run: Callable[[], Any], name: str, changed: set[Any]
    ) -> None:
        fresh = Attributes(trainer.lightning_module.modules())
        if name in self._carried:
            left, keys = self._carried.pop(name)
            left.put_back(keys - changed)
        run()
        left = Attributes(trainer.lightning_module.modules())
        left.keep(keys := left.differences(fresh))
        self._carried[name] = left, keys

    def note_raw_pass(self, trainer: Trainer) -> None:
        self._after_raw = Attributes(trainer.lightning_module.modules())
        self._after_raw.keep({key for _, keys in self._carried.values() for key in keys})


@contextmanager
def unseen(trainer: Any, loop: Any, names: list[str]) -> Iterator[None]:
    """Hides a pass from loggers and other callbacks, and undoes what it does outside the module."""
    loaders = CombinedLoader(trainer.val_dataloaders or []).flattened
    samplers = [getattr(loader, "sampler", None) for loader in loaders]
    # With manual optimization, a module steps ReduceLROnPlateau at the end of validation.
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    tables = [trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics]
    progress = loop.batch_progress.state_dict()
    with isolate_rng(), ExitStack() as undo:
        # DDP, which is `trainer.model`, notes that it has sent rank 0's buffers to the others.
        others = [trainer, trainer.model, trainer.datamodule, *loaders, *samplers]
        undo.callback(Attributes(others, 0).put_back)
        undo.callback(Attributes([loop], 1).put_back)
        undo.callback(loop.batch_progress.load_state_dict, progress)
        undo.callback(Attributes([*schedulers, *trainer.callbacks], 2).put_back)
        for table in (*tables, *groups):
            undo.callback(table.update, dict(table))
            undo.callback(table.clear)
        bar = trainer.progress_bar_callback
        trainer.callbacks = [c if c is bar else _without_hooks(c) for c in trainer.callbacks]
        trainer.callbacks.append(_Placeholders(names))
        trainer.loggers = [_Muted(logger) for logger in trainer.loggers]
        loop.verbose = False
        trainer.save_checkpoint = lambda *_, **__: None  # it would save the average as raw weights
        yield


def _without_hooks(callback: Callback) -> Callback:
    """A copy without hooks, since a module may read such things as the best checkpoint's path."""
    copied = object.__new__(type(callback))
    hooks = {name: _ignore for name in vars(Callback) if name.startswith("on_")}
    vars(copied).update(vars(callback) | hooks)
    return copied


def _ignore(*_: Any, **__: Any) -> None:
    pass


class _Placeholders(Callback):
    """A module's hooks may read the averages' metrics. In a pass, its own scores stand in."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metrics = trainer.callback_metrics
        for key in [key for key in metrics if not _of_an_average(key, self._names)]:
            metrics.update({f"{key}/{name}": metrics[key] for name in self._names})

    on_validation_end = on_validation_epoch_end


def _of_an_average(key: str, names: list[str]) -> bool:
    return key.endswith(tuple(f"/{name}" for name in names))


class _Muted(DummyLogger):
    """Logs nothing, but has the folders of the logger that it stands in for."""

    def __init__(self, logger: Logger) -> None:
        super().__init__()
        self._logger = logger

    name = property(lambda self: self._logger.name)
    version = property(lambda self: self._logger.version)
    root_dir = property(lambda self: self._logger.root_dir)
    save_dir = property(lambda self: self._logger.save_dir)
    log_dir = property(lambda self: self._logger.log_dir)
