"""A callback for Hugging Face's Trainer: `trainer.add_callback(EMACallback(trainer))`."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ema.average import Average
from ema.files import atomic_write
from ema.integrations import Follower, trl, wrap
from ema.integrations.auto import is_auto
from ema.integrations.displaced import DisplacedWeights
from ema.integrations.transformers_auto import AutoEMACallback
from ema.integrations.transformers_evaluation import scores
from ema.posthoc.scoring import random_state
from ema.sharding import is_sharded, whole_on_host
from ema.strategies import WithoutFrozen

__all__ = ["EMACallback"]

_FILE = "ema.pt"


class EMACallback(TrainerCallback):
    """Keeps averages of the trainer's model, and logs each evaluation metric for each of them.

    The raw weights keep the metric's own name. An average's `eval_loss` is `eval_ema-0.999_loss`.
    If `metric_for_best_model` names one, that average is selected: the trainer evaluates, predicts,
    saves and pushes it after training, and trains on from the raw weights. A folder with raw
    weights, such as a checkpoint, gets the averages as `ema.pt`.

    With `decay="auto"` you get an `AutoEMACallback`, which finds the best average at the end.

    Args:
        trainer: the Trainer that the callback is added to.
        strategy: a name that `ema.create` knows. A PEFT model's frozen base is left out.
        reference: for a trainer of TRL, whether the first average is the reference model.
        **options: the strategy's options, such as `decay`.

    Example::

        callback = EMACallback(trainer, decay=[0.99, 0.999])
        trainer.add_callback(callback)
        trainer.train()
        callback.save_model("averaged", "ema-0.999")
    """

    _training = False
    _resumed_from: object = None  # what `train` was given
    _displaced: DisplacedWeights | None = None  # while the model holds the best average
    _reference = False

    def __init__(
        self,
        trainer: Trainer,
        strategy: str = "state_dict",
        *,
        reference: bool = False,
        **options: Any,
    ) -> None:
        if reference:
            trl.check_reference(trainer)
        self._trainer: Any = trainer
        self._reference = reference
        self._strategy, self._options = strategy, options
        self._follower: Follower | None = None
        self._scorer: _Scorer | None = None  # of the innermost evaluation that is running
        self._saved_step: int | None = None
        # No hook comes before a checkpoint's weights are loaded, or is told which one that is.
        wrap(trainer, "train", self._train)

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if cls is EMACallback and is_auto(options):
            return AutoEMACallback(*arguments, **options)
        return super().__new__(cls)

    functools.update_wrapper(__new__, __init__, assigned=())  # the class keeps its signature

    @property
    def average(self) -> Average:
        """The averages. Reading this before `trainer.train()` raises a `RuntimeError`."""
        if self._follower is None:
            raise RuntimeError("there is no average yet; call trainer.train() first")
        return self._follower.average

    def save_model(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Save the model with an average's weights, for `from_pretrained`.

        Args:
            folder: where to save it.
            name: the average to save; by default the selected one, or else the first.
        """
        with self.average.applied(name or self._selected()):
            self._trainer.save_model(str(folder))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        trainer, self._saved_step, self._training = self._trainer, None, True
        if self._follower:
            self._follower.detach()
        # No hook gets an evaluation's arguments, or comes before old checkpoints are deleted.
        wrap(trainer, "evaluate", self._evaluate)
        wrap(trainer, "predict", self._predict)
        wrap(trainer, "save_model", self._save_model)
        adapters = self._strategy == "state_dict" and hasattr(trainer.model, "peft_config")
        strategy = WithoutFrozen if adapters else self._strategy
        model = trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model
        self._follower = Follower(strategy, model, [trainer.optimizer], self._options)
        if state.global_step:
            self._load(self._resumed_folder(args, state))
        if self._reference:
            if self._selected() == self.average.names[0]:
                trl.check_selecting_the_reference(trainer)
            trainer.ref_model = self.average.view()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._follower:
            self._follower.end_batch()

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._follower and self._saved_step != state.global_step:  # a subclass's own saving
            self._save(_checkpoint(args, state))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        name, self._training = self._selected(), False
        if self._follower:
            self._follower.note_weights()
        if name and args.load_best_model_at_end and state.best_model_checkpoint:
            self._trainer.accelerator.wait_for_everyone()
            self._load(Path(state.best_model_checkpoint))
            self._displaced = DisplacedWeights(self.average, name)

    def _train(self, train: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In place of `trainer.train`."""
        if self._displaced:
            self._displaced.put_back()
        self._displaced = None
        self._resumed_from = _argument(arguments, options, "resume_from_checkpoint")
        try:
            return train(*arguments, **options)
        finally:
            self._training, self._resumed_from = False, None

    def _predict(self, predict: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In place of `trainer.predict`, which a subclass may call to evaluate during training."""
        with self._evaluated_weights():
            return predict(*arguments, **options)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In place of `trainer.evaluate`. A dict of datasets calls it again for each of them."""
        handler, outer = self._trainer.callback_handler, self._scorer
        if not self._is_active():
            return evaluate(*arguments, **options)
        restore_start = random_state(self._trainer.args.device)

        def again() -> Any:
            restore_start()  # every average sees the raw weights' masks and noise
            return evaluate(*arguments, **options)

        def score(metrics: dict[str, Any]) -> None:
            if self._scorer is scorer:
                self._scorer = None
                metrics.update(found := scores(self._trainer, self.average, again))
                self._trainer.log(found)

        # It goes first, so that early stopping gets the averages' metrics. We keep our own place,
        # since callbacks before us may change the weights at a step's end.
        self._scorer = scorer = _Scorer(score)
        handler.callbacks.insert(0, scorer)
        try:
            with self._evaluated_weights():
                return evaluate(*arguments, **options)
        finally:
            handler.callbacks.remove(scorer)
            self._scorer = outer

    def _save_model(self, save: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In place of `trainer.save_model`, with which `push_to_hub` and a checkpoint begin."""
        trainer = self._trainer
        if not self._is_active():
            return save(*arguments, **options)
        folder = Path(_argument(arguments, options, "output_dir") or trainer.args.output_dir)
        is_checkpoint = folder.name == _checkpoint(trainer.args, trainer.state).name
        if is_checkpoint and (self._training or self._has_trained_weights()):
            result = save(*arguments, **options)
            self._save(folder)
            return result
        with self._selected_average():
            self._save_beside_model(folder)  # first, because `save` may push the folder
            return save(*arguments, **options)

    def _save_beside_model(self, folder: Path) -> None:
        """Readers take the weights beside `ema.pt` for raw ones, so an average is saved alone."""
        writes = self._trainer.args.should_save
        if self._has_trained_weights():
            state = whole_on_host(self.average.state_dict(), keep=writes)
            if writes:
                _write(state, folder / _FILE)
        elif writes:
            (folder / _FILE).unlink(missing_ok=True)  # it went with the weights that are replaced

    def _save(self, folder: Path) -> None:
        self._saved_step = self._trainer.state.global_step
        writes = self._trainer.args.should_save or self._is_sharded()
        if writes or self._trainer.is_deepspeed_enabled:  # whose ranks gather the state together
            state = self.average.state_dict()
            if writes:
                _write(state, folder / self._file_name())

    def _load(self, folder: Path) -> None:
        if not (file := folder / self._file_name()).exists():
            anew = "to begin them there, save a new average's state_dict() under that name"
            raise FileNotFoundError(
                f"{file} is missing, so the averages cannot resume; "
                f"{anew if folder.exists() else _ELSEWHERE}"
            )
        # Mapped, so that a rank that takes only its share reads only that.
        self.average.load_state_dict(torch.load(file, weights_only=True, mmap=True))

    def _file_name(self) -> str:
        return f"ema-{self._trainer.args.process_index}.pt" if self._is_sharded() else _FILE

    def _is_sharded(self) -> bool:
        """By Accelerate, or already by `from_pretrained`."""
        trainer = self._trainer
        return trainer.is_fsdp_enabled or any(map(is_sharded, trainer.model.parameters()))

    def _resumed_folder(self, args: TrainingArguments, state: TrainerState) -> Path:
        """It is checked, since a subclass's `train` may choose another than it was given."""
        choices = (self._resumed_from, args.resume_from_checkpoint, _checkpoint(args, state))
        folder = next(Path(each) for each in choices if isinstance(each, str | os.PathLike))
        if (file := folder / "trainer_state.json").exists():
            saved = json.loads(file.read_bytes())
            rows = saved["log_history"]
            theirs = saved["global_step"], rows
            ours = state.global_step, state.log_history[: len(rows)]
            if json.dumps(theirs) != json.dumps(ours):  # as text, NaN equals NaN
                raise ValueError(f"{folder} is not the checkpoint that is resumed; {_ELSEWHERE}")
        return folder

    def _is_active(self) -> bool:
        """The user may have removed the callback, and an average's evaluation hides it."""
        return self in self._trainer.callback_handler.callbacks

    @contextmanager
    def _evaluated_weights(self) -> Iterator[None]:
        """The user too may have put an average into the model."""
        weights = nullcontext() if self._training else self._selected_average()
        with trl.other_weights(self._trainer), weights:
            yield

    def _selected_average(self) -> AbstractContextManager[None]:
        """Applies it, if there is one, and unless the model holds an average already."""
        name = self._selected()
        if not name or not self._is_active():
            return nullcontext()
        if self._has_trained_weights():
            return self.average.applied(name)
        if self._follower:
            self._follower.warn_of_other_weights(name)
        return nullcontext()

    def _has_trained_weights(self) -> bool:
        """False too once the user has loaded other weights, or merged an adapter."""
        if not (follower := self._follower):
            return False
        followed = self._training or follower.follows(self._trainer.model)
        return followed and follower.has_trained_weights()

    def _selected(self) -> str | None:
        """The average that `metric_for_best_model` is a metric of."""
        metric = (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")
        names = [name for name in self.average.names if metric.startswith(f"{name}_")]
        return max(names, key=len, default=None)


_ELSEWHERE = "if it is elsewhere, name it in TrainingArguments(resume_from_checkpoint=...) too"


class _Scorer(TrainerCallback):
    def __init__(self, score: Callable[[dict[str, Any]], None]) -> None:
        self._score = score

    def on_evaluate(self, *_: Any, **hooks: Any) -> None:
        self._score(hooks["metrics"])


def _argument(arguments: tuple[Any, ...], options: dict[str, Any], name: str) -> Any:
    """A method's first argument, which is called `name`."""
    return arguments[0] if arguments else options.get(name)


def _write(state: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as partial:
        torch.save(state, partial)


def _checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(str(args.output_dir), f"checkpoint-{state.global_step}")
