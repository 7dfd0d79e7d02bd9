"""A Lightning callback: `Trainer(callbacks=[EMACallback(decay=[0.99, 0.999])])`."""

import functools
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging

from ema import sharding
from ema.average import Average
from ema.engine.naming import plain_state
from ema.integrations import Follower, wrap
from ema.integrations import lightning_selection as selection
from ema.integrations.auto import is_auto
from ema.integrations.lightning_auto import AutoEMACallback, averaged_model
from ema.integrations.lightning_validation import Validator
from ema.schedules import DEFAULT_DECAY, by_name

__all__ = ["EMACallback"]

_STAGES = ("validate", "test", "predict")


class EMACallback(Callback):
    """Keeps averages of the module, and logs each validation metric for each of them.

    The raw weights keep the metric's own name; an average's is `<metric>/<average>`, such as
    `val_loss/ema-0.999`, which `ModelCheckpoint` can monitor. Testing and predicting then use that
    average. The averages are in `average`, and in every checkpoint, beside the raw weights.

    With `decay="auto"` you get an `AutoEMACallback`, which finds the best average at the fit's end.

    Args:
        strategy: a name that `ema.create` knows.
        apply_to: any of "validate", "test" and "predict". These then run once, with an average in
            place of the raw weights, and under the plain metric names. With None, or "validate"
            alone, testing and predicting use the weights whose metric is monitored.
        name: the average for these stages; by default the monitored one, or else the first. Both
            are attributes, which may be changed between the trainer's calls.
        **options: the strategy's options, such as `decay`.

    Example::

        callback = EMACallback(decay=[0.99, 0.999])
        saver = ModelCheckpoint(monitor="val_loss/ema-0.999")
        trainer = lightning.Trainer(callbacks=[callback, saver])
        trainer.fit(module)
        trainer.test(ckpt_path="best")
    """

    def __init__(
        self,
        strategy: str = "state_dict",
        *,
        apply_to: str | Collection[str] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        self.apply_to, self.name = apply_to, name
        self._stages()
        self._strategy, self._options = strategy, options
        self._follower: Follower | None = None
        self._module: LightningModule | None = None  # of the trainer's latest call
        self._waiting: dict[str, Any] | None = None  # a state that has yet to meet its module
        self._loaded = False  # whether a state was loaded for this call
        self._validator = Validator()
        self._scores: dict[str, Any] = {}
        self._undo_apply: ExitStack | None = None  # while a stage has an average in the module
        self._applied: str | None = None  # the name of that average
        self._selected_by: str | None = None  # the metric that selected the module's weights
        self._earlier_metrics: dict[str, Any] = {}  # from before this validation
        self._full_names: dict[str, str] = {}  # of an average's metrics that have plain names

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if cls is EMACallback and is_auto(options):
            return AutoEMACallback(*arguments, **options)
        return super().__new__(cls)

    functools.update_wrapper(__new__, __init__, assigned=())  # the class keeps its signature

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        EMACallback.__init__(self)
        if "_waiting" not in attributes:  # pickled by release 0.1
            attributes = attributes | {"_waiting": attributes["_loaded"], "_loaded": False}
        vars(self).update(attributes)

    @property
    def average(self) -> Average:
        """The averages. Reading this before there are any raises a `RuntimeError`."""
        if self._follower is None:
            raise RuntimeError("there is no average in this process; fit, or load a checkpoint")
        return self._follower.average

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._module = pl_module
        if self._follower and stage == "fit":  # a second fit has new optimizers
            self._waiting = self._waiting or self.state_dict()
            self._drop()
        _hook_into(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = False

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._loaded = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._module = pl_module
        _hook_into(trainer)  # again, in case an override of `setup` has not called ours
        if trainer.ckpt_path and trainer.global_step and not self._loaded:
            self._waiting = None
            message = f"{trainer.ckpt_path} holds no averages; they start from its weights"
            warnings.warn(message, stacklevel=2)
        if self._follower is None:
            self._follow(self._strategy, averaged_model(trainer), trainer.optimizers)
        self._selected_by = None
        if self._follower:
            self._follower.forget_weights()
        if self.name not in (None, *self.average.names):  # better now than after training
            raise ValueError(f"name is {self.name!r}; use one of {', '.join(self.average.names)}")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._follower:
            self._follower.end_batch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._selected_by = self._monitored(trainer)
        if self._follower:
            self._follower.note_weights()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._earlier_metrics = dict(trainer.callback_metrics) if self._undo_apply else {}

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # They are reduced over the ranks already, as far as the module asked for it.
        pl_module.log_dict(
            self._scores, add_dataloader_idx=False, sync_dist=True, rank_zero_only=True
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Runs before the hook of `ModelCheckpoint`, which Lightning always puts last."""
        for key, value in trainer.callback_metrics.items():
            if self._undo_apply and value is not self._earlier_metrics.get(key):
                self._full_names[key] = f"{key}/{self._applied}"

    def on_load_checkpoint(
        self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._selected_by = checkpoint.get(selection.KEY)
        # Take over from Lightning's `WeightAveraging`, whose `state_dict` is the average.
        theirs = any(isinstance(each, WeightAveraging) for each in trainer.callbacks)
        if trainer.state.fn == "fit" and "current_model_state" in checkpoint and not theirs:
            pl_module.load_state_dict(checkpoint["current_model_state"])
            keys = ("state_dict", "current_model_state", "averaging_state")
            self.load_state_dict({key: checkpoint[key] for key in keys})

    def state_dict(self) -> dict[str, Any]:
        if self._follower and self._follower.follows(self._module):
            return self.average.state_dict()
        return self._waiting or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = True
        if self._follower and self._follower.follows(self._module):
            try:
                self.average.load_state_dict(state_dict)
            except RuntimeError as error:
                error.add_note(
                    "To test a checkpoint's average, set the callback's apply_to='test'."
                )
                raise
        else:
            self._drop()
            self._waiting = state_dict

    def _run(self, trainer: Trainer, loop: Any, run: Callable[[], Any]) -> Any:
        """In place of `loop.run`."""
        if trainer.sanity_checking or self not in _ours(trainer):  # as in another one's pass
            return run()
        stage = "validate" if trainer.validating else "test" if trainer.testing else "predict"
        average = self._average_for(trainer)
        if self._follower and self._loaded and trainer.state.fn != "fit":
            self._follower.note_weights()
        if name := self._name_for(stage, trainer, average):
            with ExitStack() as stack:
                self._applied = name
                self._apply(stack)
                return run()
        if stage != "validate" or average is None:
            return run()
        try:
            self._scores = self._validator.scores(trainer, loop, run, average)
            outputs = run()
        finally:
            self._scores = {}
        self._validator.note_raw_pass(trainer)
        return outputs

    def _stages(self) -> list[str]:
        stages = [self.apply_to] if isinstance(self.apply_to, str) else list(self.apply_to or ())
        if unknown := [each for each in stages if each not in _STAGES]:
            raise ValueError(f"apply_to has {unknown[0]!r}; use any of {', '.join(_STAGES)}")
        return stages

    def _name_for(self, stage: str, trainer: Trainer, average: Average | None) -> str | None:
        """The average that a stage runs with, or None to leave the module as it is."""
        stages, metric = self._stages(), self._selected_by or self._monitored(trainer)
        selected = selection.average_of(metric, self._trained_names(trainer))
        if stage not in stages:
            by_selection = self.apply_to is None or stages == ["validate"]
            if stage == "validate" or not by_selection or not selected:
                return None
            if trainer.ckpt_path and average is None:  # that checkpoint has only raw weights
                return None
            if average is not None and self._follower and not self._follower.has_trained_weights():
                self._follower.warn_of_other_weights(selected)
                return None
        if average is None:
            raise RuntimeError(
                f"there is no average to {stage} with; fit this module, or give a ckpt_path that "
                "was saved with this callback. To use the module as it is, set apply_to=()"
            )
        return self.name or selected or average.names[0]

    def _trained_names(self, trainer: Any) -> Collection[str]:
        """Also of averages that followed another module, or that stayed in a spawned process."""
        if self._follower:
            return self.average.names
        if getattr(trainer.checkpoint_callback, "best_model_path", None):
            return by_name(self._options.get("decay", DEFAULT_DECAY))
        return ()

    def _monitored(self, trainer: Trainer, path: object = None) -> str | None:
        """An average's metric comes under its full name, also if it was logged without."""
        metric = selection.monitored(trainer, path)
        return metric and self._full_names.get(metric, metric)

    def _average_for(self, trainer: Trainer) -> Average | None:
        """The averages of the weights that the module now has, if they are known."""
        module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
        if not fitting and trainer.ckpt_path and not self._loaded:
            self._waiting = None
            if self._follower and self._follower.follows(module):
                self._follower.let_go()
        if not fitting and self._waiting:
            optimizers = []
            if self._strategy == "optimizer_state":  # a stand-in for the one that trained
                names = next(iter(self._waiting["averages"].values()))
                tensors = [t for name, t in plain_state(module).items() if name in names]
                optimizers = [torch.optim.SGD(tensors or module.parameters())]
            self._follow(self._strategy, averaged_model(trainer), optimizers)
        return self.average if self._follower and self._follower.follows(module) else None

    def _follow(self, strategy: str, module: Any, optimizers: list[Any]) -> None:
        follower = Follower(strategy, module, optimizers, self._options)
        if self._waiting:
            follower.average.load_state_dict(self._waiting)
        self._follower, self._waiting = follower, None

    def _drop(self) -> None:
        if self._follower:
            self._follower.detach()
        self._follower, self._validator, self._full_names = None, Validator(), {}

    def _apply(self, stack: ExitStack) -> None:
        self._undo_apply = stack
        stack.callback(setattr, self, "_undo_apply", None)
        stack.enter_context(self.average.applied(self._applied))


def _ours(trainer: Any) -> list[EMACallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, EMACallback)]


def _hook_into(trainer: Trainer) -> None:
    """Lightning opens the loaders before its first hook, and has none for weights-only files."""
    fitting = trainer.fit_loop.epoch_loop.val_loop
    for loop in (fitting, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        wrap(loop, "run", _run_loop, trainer, loop)
    wrap(trainer, "save_checkpoint", _save_raw_weights, trainer)
    wrap(trainer.strategy, "save_checkpoint", _add_averages, trainer)


def _run_loop(trainer: Trainer, loop: Any, run: Callable[[], Any]) -> Any:
    for callback in _ours(trainer):
        run = functools.partial(callback._run, trainer, loop, run)
    return run()


def _save_raw_weights(
    trainer: Trainer, save: Callable[..., None], *given: Any, **named: Any
) -> None:
    with ExitStack() as undo:
        for callback in _ours(trainer):
            if stack := callback._undo_apply:
                stack.close()
                undo.callback(callback._apply, stack)
        save(*given, **named)


def _add_averages(
    trainer: Trainer,
    save: Callable[..., None],
    checkpoint: Any,
    filepath: Any,
    *given: Any,
    **named: Any,
) -> None:
    for callback in _ours(trainer):
        if metric := callback._selected_by or callback._monitored(trainer, filepath):
            checkpoint[selection.KEY] = metric
    if "callbacks" not in checkpoint:  # it was asked for with weights only
        for callback in _ours(trainer):
            if state := callback.state_dict():
                checkpoint.setdefault("callbacks", {})[callback.state_key] = state
    states = checkpoint.get("callbacks", {})
    for key in (each.state_key for each in _ours(trainer) if each.state_key in states):
        # Rank 0 alone writes the callbacks' states, so it needs all the shards.
        states[key] = sharding.whole_on_host(states[key], keep=trainer.is_global_zero)
    save(checkpoint, filepath, *given, **named)
