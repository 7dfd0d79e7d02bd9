"""A Lightning callback: `Trainer(callbacks=[EMACallback(decay=[0.99, 0.999])])`."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO

from ema.average import Average
from ema.engine.naming import plain_state
from ema.integrations import Follower
from ema.integrations.lightning_validation import Validator

__all__ = ["EMACallback"]

_STAGES = ("validate", "test", "predict")


class EMACallback(Callback):
    """Keeps averages of the module, and logs each validation metric for each of them.

    The raw weights keep the metric's own name; an average's is `<metric>/<average>`, such as
    `val_loss/ema-0.999`, which `ModelCheckpoint` can monitor. The averages are in `average`, and
    in every checkpoint.

    Args:
        strategy: a name that `ema.create` knows.
        apply_to: any of "validate", "test" and "predict". These then run once, with an average in
            place of the raw weights, and under the plain metric names.
        name: the average for `apply_to`; by default the first. Both are attributes, which may be
            changed between the trainer's calls.
        **options: the strategy's options, such as `decay`.

    Example::

        callback = EMACallback(decay=[0.99, 0.999], apply_to="test", name="ema-0.999")
        trainer = lightning.Trainer(callbacks=[callback])
        trainer.fit(module)
        trainer.test(ckpt_path="best")
    """

    def __init__(
        self,
        strategy: str = "state_dict",
        *,
        apply_to: str | Collection[str] = (),
        name: str | None = None,
        **options: Any,
    ) -> None:
        self.apply_to, self.name = apply_to, name
        self._applies_to("test")
        self._strategy, self._options = strategy, options
        self._follower: Follower | None = None
        self._module: LightningModule | None = None  # of the trainer's latest call
        self._waiting: dict[str, Any] | None = None  # a state that has yet to meet its module
        self._loaded = False  # whether a state was loaded for this call
        self._validator = Validator()
        self._scores: dict[str, Any] = {}
        self._block: ExitStack | None = None
        self._loops: list[Any] = []

    @property
    def average(self) -> Average:
        """The averages. Reading this before there are any raises a `RuntimeError`."""
        if self._follower is None:
            raise RuntimeError("there is no average yet; call trainer.fit() first")
        return self._follower.average

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._module = pl_module
        if self._follower and stage == "fit":  # a second fit has new optimizers
            if self._follower.model is pl_module:
                self._waiting = self._waiting or self.average.state_dict()
            self._drop()
        saver = trainer.strategy.checkpoint_io
        if not isinstance(saver, _Saver):
            trainer.strategy.checkpoint_io = saver = _Saver(saver)
        saver.callbacks[self.state_key] = self
        # Lightning opens the loaders before its first hook, so a second pass must start outside.
        loops = {
            "fit": trainer.fit_loop.epoch_loop.val_loop,
            "validate": trainer.validate_loop,
            "test": trainer.test_loop,
            "predict": trainer.predict_loop,
        }
        loop: Any = loops[stage]
        loop.run = functools.partial(self._run, trainer, loop, loop.run)
        self._loops.append(loop)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = False
        while self._loops:
            vars(self._loops.pop()).pop("run", None)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.ckpt_path and not self._loaded:
            self._waiting = None
            message = f"{trainer.ckpt_path} holds no averages; they start from its weights"
            warnings.warn(message, stacklevel=2)
        if self._follower is None:
            self._follow(self._strategy, pl_module, trainer.optimizers)
        if self.name not in (None, *self.average.names):  # better now than after training
            raise ValueError(f"name is {self.name!r}; use one of {', '.join(self.average.names)}")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._follower:
            self._follower.end_batch()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Nothing is left to do here: the averages have been scored."""

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # They are reduced over the ranks already, as far as the module asked for it.
        pl_module.log_dict(
            self._scores, add_dataloader_idx=False, sync_dist=True, rank_zero_only=True
        )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._block:  # before ModelCheckpoint, which Lightning always calls last
            self._block.close()

    def state_dict(self) -> dict[str, Any]:
        if self._follower and self._follower.model is self._module:
            return self.average.state_dict()
        return self._waiting or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = True
        if self._follower and self._follower.model is self._module:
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
        if trainer.sanity_checking or self not in trainer.callbacks:  # type: ignore[attr-defined]
            return run()
        stage = "validate" if trainer.validating else "test" if trainer.testing else "predict"
        average = self._average_for(trainer)
        if self._applies_to(stage):
            if average is None:
                raise RuntimeError(
                    f"there is no average to {stage} with; fit this module, "
                    "or give a ckpt_path that was saved with this callback"
                )
            with ExitStack() as self._block:
                self._block.callback(setattr, self, "_block", None)
                self._block.enter_context(average.applied(self.name))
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

    def _applies_to(self, stage: str) -> bool:
        stages = [self.apply_to] if isinstance(self.apply_to, str) else list(self.apply_to or ())
        if unknown := [each for each in stages if each not in _STAGES]:
            raise ValueError(f"apply_to has {unknown[0]!r}; use any of {', '.join(_STAGES)}")
        return stage in stages

    def _average_for(self, trainer: Trainer) -> Average | None:
        """The averages of the weights that the module now has, if they are known."""
        module, fitting = trainer.lightning_module, trainer.state.fn == "fit"
        if not fitting and trainer.ckpt_path and not self._loaded:
            return None
        if not fitting and self._waiting:
            optimizers = []
            if self._strategy == "optimizer_state":  # a stand-in for the one that trained
                names = next(iter(self._waiting["averages"].values()))
                tensors = [t for name, t in plain_state(module).items() if name in names]
                optimizers = [torch.optim.SGD(tensors or module.parameters())]
            self._follow(self._strategy, module, optimizers)
        return self.average if self._follower and self._follower.model is module else None

    def _follow(self, strategy: str, module: LightningModule, optimizers: list[Any]) -> None:
        follower = Follower(strategy, module, optimizers, self._options)
        if self._waiting:
            follower.average.load_state_dict(self._waiting)
        self._follower, self._waiting = follower, None

    def _drop(self) -> None:
        if self._follower:
            self._follower.detach()
        self._follower, self._validator = None, Validator()

    @contextmanager
    def _raw_weights(self) -> Iterator[None]:
        """Steps out of `apply_to`'s block, if it is open."""
        if (block := self._block) is None:
            yield
            return
        block.close()
        try:
            yield
        finally:
            self._block = block
            block.callback(setattr, self, "_block", None)
            block.enter_context(self.average.applied(self.name))


class _Saver(CheckpointIO):
    """Adds the averages to weights-only checkpoints, for which Lightning asks no callback."""

    def __init__(self, inner: CheckpointIO) -> None:
        self.inner = inner
        self.callbacks: dict[str, EMACallback] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], *arguments: Any, **options: Any) -> None:
        with ExitStack() as stack:
            for key, callback in self.callbacks.items():
                stack.enter_context(callback._raw_weights())
                lacks = "state_dict" in checkpoint and key not in checkpoint.get("callbacks", {})
                if lacks and (state := callback.state_dict()):
                    checkpoint.setdefault("callbacks", {})[key] = state
            self.inner.save_checkpoint(checkpoint, *arguments, **options)

    def load_checkpoint(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        return self.inner.load_checkpoint(*arguments, **options)

    def remove_checkpoint(self, *arguments: Any, **options: Any) -> None:
        self.inner.remove_checkpoint(*arguments, **options)

    def teardown(self) -> None:
        self.inner.teardown()
