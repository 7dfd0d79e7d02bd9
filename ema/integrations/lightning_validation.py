"""Running Lightning's own validation loop for an average, and leaving no trace of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import Trainer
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
            with _unseen(trainer, loop), ExitStack() as undo:
                undo.callback(start.put_back)
                if name in self._carried:
                    left, keys = self._carried.pop(name)
                    left.put_back(keys - changed)
                before = dict(trainer.callback_metrics)
                with average.applied(name):
                    run()
                for key, value in trainer.callback_metrics.items():
                    if value is not before.get(key):
                        scores[f"{key}/{name}"] = value
                left = Attributes(trainer.lightning_module.modules())
                left.keep(keys := left.differences(start))
                self._carried[name] = left, keys
        return scores

    def note_raw_pass(self, trainer: Trainer) -> None:
        self._after_raw = Attributes(trainer.lightning_module.modules())
        self._after_raw.keep({key for _, keys in self._carried.values() for key in keys})


@contextmanager
def _unseen(trainer: Any, loop: Any) -> Iterator[None]:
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
        undo.callback(Attributes(schedulers).put_back)
        for table in (*tables, *groups):
            undo.callback(table.update, dict(table))
            undo.callback(table.clear)
        trainer.callbacks = list(filter(None, [trainer.progress_bar_callback]))
        trainer.loggers = [_Muted(logger) for logger in trainer.loggers]
        loop.verbose = False
        trainer.save_checkpoint = lambda *_, **__: None  # it would save the average as raw weights
        yield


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
