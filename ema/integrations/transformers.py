"""A callback for Hugging Face's Trainer: `trainer.add_callback(EMACallback(trainer))`."""

import copy
import json
import os
import random
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ema.average import Average
from ema.engine.entries import Entry
from ema.engine.sharding import is_sharded
from ema.files import atomic_write
from ema.integrations import Follower, wrap
from ema.integrations.attributes import Attributes
from ema.strategies import StateDictEMA

__all__ = ["EMACallback"]

_NO_SCORE = re.compile(r"^epoch$|^num_input_tokens_seen$|_(runtime|time|per_second|mem_\w+_delta)$")


class EMACallback(TrainerCallback):
    """Keeps averages of the trainer's model, and logs each evaluation metric for each of them.

    The raw weights keep the metric's own name. An average's `eval_loss` is `eval_ema-0.999_loss`,
    and also `eval_loss/ema-0.999`. If `metric_for_best_model` names one, `load_best_model_at_end`
    loads that average. Each checkpoint folder gets the averages as `ema.pt`.

    Args:
        trainer: the Trainer that the callback is added to. DeepSpeed is refused.
        strategy: a name that `ema.create` knows. A PEFT model's frozen base is left out.
        **options: the strategy's options, such as `decay`.

    Example::

        callback = EMACallback(trainer, decay=[0.99, 0.999])
        trainer.add_callback(callback)
        trainer.train()
        callback.save_model("averaged", "ema-0.999")
    """

    def __init__(self, trainer: Trainer, strategy: str = "state_dict", **options: Any) -> None:
        self._trainer: Any = trainer
        self._strategy, self._options = strategy, options
        self._follower: Follower | None = None
        self._scorer: _Scorer | None = None  # of the innermost evaluation that is running
        self._exporting = False
        self._saved_step: int | None = None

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
            name: the average to save; by default the first.
        """
        with self.average.applied(name), ExitStack() as undo:
            self._exporting = True
            undo.callback(setattr, self, "_exporting", False)
            self._trainer.save_model(str(folder))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        trainer, self._saved_step = self._trainer, None
        if trainer.is_deepspeed_enabled:
            raise ValueError("DeepSpeed's optimizer hides its steps; train with DDP or FSDP2")
        if self._follower:
            self._follower.detach()
        # No hook gets an evaluation's arguments, or comes before old checkpoints are deleted.
        wrap(trainer, "evaluate", self._evaluate)
        wrap(trainer, "save_model", self._save_model)
        adapters = self._strategy == "state_dict" and hasattr(trainer.model, "peft_config")
        strategy = _WithoutFrozen if adapters else self._strategy
        self._follower = Follower(strategy, trainer.model, [trainer.optimizer], self._options)
        if state.global_step:
            self._load(self._resumed_folder(args, state))
        metric, name = self._selected(args)
        if name and metric.endswith(f"loss/{name}") and args.greater_is_better:
            args.greater_is_better = False
            warnings.warn(
                f"the Trainer would keep the highest {metric}, so greater_is_better is now False; "
                f"it ranks {_ranked_name(metric.removesuffix(f'/{name}'), name)} the right way",
                stacklevel=2,
            )

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._follower:
            self._follower.end_batch()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **hooks: Any
    ) -> None:
        """Nothing is left to do here: the metrics have the averages' scores."""

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._follower and self._saved_step != state.global_step:  # a subclass's own saving
            self._save(_checkpoint(args, state))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        name = self._selected(args)[1]
        if name and args.load_best_model_at_end and state.best_model_checkpoint:
            self._trainer.accelerator.wait_for_everyone()
            self._load(Path(state.best_model_checkpoint))
            self.average.copy_to(name=name)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In place of `trainer.evaluate`. A dict of datasets calls it again for each of them."""
        handler, outer = self._trainer.callback_handler, self._scorer
        if self not in handler.callbacks:
            return evaluate(*arguments, **options)
        restore_start = _random_state(self._trainer.args.device)

        def again() -> Any:
            restore_start()  # every average sees the raw weights' masks and noise
            return evaluate(*arguments, **options)

        def score(metrics: dict[str, Any]) -> None:
            if self._scorer is scorer:
                self._scorer = None
                metrics.update(scores := self._scores(again))
                self._trainer.log(scores)

        # It goes first, so that early stopping gets the averages' metrics. We keep our own place,
        # since callbacks before us may change the weights at a step's end.
        self._scorer = scorer = _Scorer(score)
        handler.callbacks.insert(0, scorer)
        try:
            return evaluate(*arguments, **options)
        finally:
            handler.callbacks.remove(scorer)
            self._scorer = outer

    def _scores(self, evaluate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for name in self.average.names:
            with _unseen(self._trainer), self.average.applied(name):
                found = evaluate()
            for key, value in found.items():
                if not _NO_SCORE.search(key):
                    scores |= {_ranked_name(key, name): value, f"{key}/{name}": value}
        return scores

    def _save_model(self, save: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """In place of `trainer.save_model`, which is the first step of saving a checkpoint."""
        result, trainer = save(*arguments, **options), self._trainer
        folder = Path(next(iter(arguments), options.get("output_dir")) or "")
        ours = self in trainer.callback_handler.callbacks
        if (
            ours
            and not self._exporting
            and folder.name == _checkpoint(trainer.args, trainer.state).name
        ):
            self._save(folder)
        return result

    def _save(self, folder: Path) -> None:
        self._saved_step = self._trainer.state.global_step
        if self._trainer.args.should_save or self._is_sharded():
            folder.mkdir(parents=True, exist_ok=True)
            with atomic_write(folder / self._file_name()) as partial:
                torch.save(self.average.state_dict(), partial)

    def _load(self, folder: Path) -> None:
        if not (file := folder / self._file_name()).exists():
            anew = "to begin them there, save a new average's state_dict() under that name"
            raise FileNotFoundError(
                f"{file} is missing, so the averages cannot resume; "
                f"{anew if folder.exists() else _ELSEWHERE}"
            )
        self.average.load_state_dict(torch.load(file, weights_only=True))

    def _file_name(self) -> str:
        return f"ema-{self._trainer.args.process_index}.pt" if self._is_sharded() else "ema.pt"

    def _is_sharded(self) -> bool:
        """By Accelerate, or already by `from_pretrained`."""
        trainer = self._trainer
        return trainer.is_fsdp_enabled or any(map(is_sharded, trainer.model.parameters()))

    def _resumed_folder(self, args: TrainingArguments, state: TrainerState) -> Path:
        """The Trainer does not tell its callbacks, and `output_dir` may hold another run."""
        named = args.resume_from_checkpoint
        folder = Path(named) if isinstance(named, str) else _checkpoint(args, state)
        if (file := folder / "trainer_state.json").exists():
            saved = json.loads(file.read_bytes())
            rows = saved["log_history"]
            theirs = saved["global_step"], rows
            ours = state.global_step, state.log_history[: len(rows)]
            if json.dumps(theirs) != json.dumps(ours):  # as text, NaN equals NaN
                raise ValueError(f"{folder} is not the checkpoint that is resumed; {_ELSEWHERE}")
        return folder

    def _selected(self, args: TrainingArguments) -> tuple[str, str | None]:
        """`metric_for_best_model`, and the average that it is a metric of."""
        metric = "eval_" + (args.metric_for_best_model or "").removeprefix("eval_")
        names = sorted(self.average.names, key=len, reverse=True)
        fits = (n for n in names if metric.startswith(f"eval_{n}_") or metric.endswith(f"/{n}"))
        return metric, next(fits, None)


_ELSEWHERE = "if it is elsewhere, name it in TrainingArguments(resume_from_checkpoint=...) too"


class _Scorer(TrainerCallback):
    def __init__(self, score: Callable[[dict[str, Any]], None]) -> None:
        self._score = score

    def on_evaluate(self, *_: Any, **hooks: Any) -> None:
        self._score(hooks["metrics"])


class _WithoutFrozen(StateDictEMA):
    """For a PEFT model: the average of a frozen base is that base."""

    def _wants(self, entry: Entry) -> bool:
        return not entry.frozen and super()._wants(entry)

    def state_dict(self) -> dict[str, Any]:
        state, buffers = super().state_dict(), self._tracker.buffers
        state["copied"] = {n: value for n, value in state["copied"].items() if n in buffers}
        return state


def _ranked_name(metric: str, average: str) -> str:
    """The Trainer minimises a metric only if its name ends in "loss"."""
    prefix, _, rest = metric.partition("_")
    return f"{prefix}_{average}_{rest}" if rest else f"{average}_{metric}"


def _checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(str(args.output_dir), f"checkpoint-{state.global_step}")


@contextmanager
def _unseen(trainer: Any) -> Iterator[None]:
    """Hides an evaluation from the callbacks and the log, and undoes its changes to the trainer."""
    handler, history = trainer.callback_handler, trainer.state.log_history
    with ExitStack() as undo:
        undo.callback(_random_state(trainer.args.device))
        undo.callback(history.__delitem__, slice(len(history), None))
        undo.callback(setattr, handler, "callbacks", handler.callbacks)
        data = trainer.train_dataset, trainer.eval_dataset
        undo.callback(Attributes([trainer], opaque=data).put_back)  # a subclass may keep scores
        handler.callbacks, trainer.control = [], copy.copy(trainer.control)
        trainer.save_model = lambda *_, **__: None  # it would save the average as raw weights
        yield


def _random_state(device: torch.device) -> Callable[[], None]:
    """A function that puts the global generators back to where they are now."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    accelerator = backend.get_rng_state(device) if backend else None

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if backend:
            backend.set_rng_state(accelerator, device)

    return restore
