"""`EMACallback(decay="auto")` for Lightning."""

import itertools
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from ema.deepspeed_private import is_engine
from ema.integrations import lightning_selection
from ema.integrations.attributes import Attributes
from ema.integrations.auto import AutoCallback
from ema.integrations.lightning_validation import unseen
from ema.posthoc.scoring import Part
from ema.posthoc.selection import Judge
from ema.sharding import reshard


class AutoEMACallback(AutoCallback, Callback):
    """When the fit ends, the module gets its best average, by its own validation.

    Args:
        monitor, mode: the validation metric to select by, and "min" or "max". By default they are
            those of a `ModelCheckpoint` or an `EarlyStopping`, or else the validation loss.
        folder: where the snapshots go; by default into the trainer's `log_dir`.
        **options: `snapshot_every`, `limit`, `dtype` and `device`, as for `ema.Auto`.
    """

    def __init__(
        self,
        *,
        monitor: str | None = None,
        mode: str | None = None,
        folder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(folder, options)
        if mode not in ("min", "max") and (mode or (monitor and "loss" not in monitor)):
            raise ValueError(f"mode is {mode!r}; say whether 'min' or 'max' of {monitor} is best")
        self._monitor, self._mode = monitor, mode
        self._saved: dict[str, Any] | None = None
        self._earlier_metrics: dict[str, Any] = {}  # from before this validation

    def state_dict(self) -> dict[str, Any]:
        return self._state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._saved = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.enable_validation:
            raise ValueError('decay="auto" selects by validation; give the fit a validation loader')
        if trainer.ckpt_path and trainer.global_step and not self._saved:
            message = f"{trainer.ckpt_path} holds no averages; they start from its weights"
            warnings.warn(message, stacklevel=2)
        folder = Path(trainer.log_dir or trainer.default_root_dir, "snapshots")
        self._start(averaged_model(trainer), trainer.optimizers, folder, self._saved)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier_metrics = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            metrics = _logged_since(self._earlier_metrics, trainer)
            metric, direction = self._goal(trainer, metrics)  # a sanity check fails early here
            if not trainer.sanity_checking:
                self._note_evaluation(float(metrics[metric]), direction)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        metric, direction = self._goal(trainer, _validate(trainer))

        def score() -> Part:
            return Part(float(_validate(trainer)[metric]))

        def itemised() -> Part:
            value = float(_validate(trainer, batches := _Batches())[metric])
            rows = np.array(batches.logged[metric])
            return Part(value, *rows.T) if len(rows) else Part(value)

        self._select(Judge(score, direction, metric.removeprefix("val_"), itemised=itemised))
        if self._result and isinstance(saver := trainer.checkpoint_callback, ModelCheckpoint):
            # So that ckpt_path="best" and best_model_path give the winner too.
            paths = (f"{saver.dirpath}/auto{f'-v{n}' if n else ''}.ckpt" for n in itertools.count())
            path = next(path for path in paths if not saver.file_exists(path, trainer))
            trainer.save_checkpoint(path, weights_only=saver.save_weights_only)
            saver.best_model_path = path
            if saver.monitor == metric:
                saver.best_model_score = torch.tensor(self._result.table[self._result.name].score)

    def _goal(self, trainer: Trainer, metrics: Mapping[str, Any]) -> tuple[str, str]:
        """The metric to select by, among those that validation logs, and its direction."""
        if self._monitor in metrics:
            return str(self._monitor), self._mode or "min"
        if not self._monitor:
            for chooser in lightning_selection.choosers(trainer):
                if chooser.monitor in metrics:
                    return str(chooser.monitor), chooser.mode
            losses = [name for name in metrics if "loss" in name.lower()]
            if "val_loss" in losses or len(losses) == 1:
                return "val_loss" if "val_loss" in losses else losses[0], "min"
        logged = ", ".join(metrics) or "nothing"
        raise ValueError(
            f'decay="auto" needs a validation metric to select by, and validation logs {logged}; '
            "name one, as in monitor='val_acc', mode='max'"
        )


def averaged_model(trainer: Trainer) -> Any:
    """The module, in DeepSpeed's engine if there is one."""
    return trainer.model if is_engine(trainer.model) else trainer.lightning_module


def _logged_since(before: Mapping[str, Any], trainer: Trainer) -> dict[str, Any]:
    return {k: v for k, v in trainer.callback_metrics.items() if v is not before.get(k)}


def _validate(trainer: Any, batches: "_Batches | None" = None) -> dict[str, Any]:
    """The metrics of one more validation, which leaves no trace."""
    loop, module = trainer.fit_loop.epoch_loop.val_loop, trainer.lightning_module
    loop.restarting = False  # else it would go on in the middle of a resumed validation
    with ExitStack() as undo:
        undo.callback(setattr, trainer.state, "stage", trainer.state.stage)
        trainer.validating = True
        loop.setup_data()
        undo.enter_context(unseen(trainer, loop, names=[]))
        reshard(module)  # FSDP2 keeps gathered weights among the modules' attributes
        undo.callback(Attributes(module.modules()).put_back)
        undo.callback(reshard, module)
        if batches:
            trainer.callbacks.append(batches)
            undo.enter_context(batches.listening(module))
        before = dict(trainer.callback_metrics)
        loop.run()
        return _logged_since(before, trainer)


class _Batches(Callback):
    """What the module logs for each batch, from which an interval is made."""

    def __init__(self) -> None:
        self.logged: dict[str, list[tuple[float, float]]] = defaultdict(list)
        """By metric, each batch's value and size."""
        self._batch: Any = None
        self._loader = 0
        self._latest: dict[int, Any] = {}  # what each torchmetric returned for this batch

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        self._batch, self._loader, self._latest = batch, dataloader_idx, {}

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._batch = None

    @contextmanager
    def listening(self, module: LightningModule) -> Iterator[None]:
        """No hook hears of a batch's metrics, so this wraps the module's `log`."""
        with ExitStack() as undo:
            for metric in (each for each in module.modules() if isinstance(each, Metric)):
                undo.callback(metric.register_forward_hook(self._note_metric).remove)
            vars(module)["log"] = partial(self._log, module.log)
            undo.callback(vars(module).pop, "log")
            yield

    def _note_metric(self, metric: Any, _: Any, value: Any) -> None:
        self._latest[id(metric)] = value

    def _log(self, log: Any, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        log(name, value, *arguments, **options)
        number = self._latest.get(id(value)) if isinstance(value, Metric) else value
        if self._batch is not None and isinstance(number, Tensor | int | float):
            size = options.get("batch_size") or _size_of(self._batch)
            for key in (name, f"{name}/dataloader_idx_{self._loader}"):
                self.logged[key].append((float(number), size))


def _size_of(batch: Any) -> int:
    try:
        return extract_batch_size(batch)
    except Exception:  # a torchmetric may be logged without a size
        return 1
