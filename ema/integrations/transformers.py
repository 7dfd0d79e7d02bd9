"""A callback for Hugging Face's Trainer: `trainer.add_callback(EMACallback(trainer))`."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ema.average import Average
from ema.files import atomic_write
from ema.integrations import Follower

__all__ = ["EMACallback"]


class EMACallback(TrainerCallback):
    """Keeps averages of the trainer's model, and logs each evaluation metric for each of them.

    The raw weights keep the metric's own name; an average's is `<metric>/<average>`, such as
    `eval_loss/ema-0.999`, which `metric_for_best_model` can name. Each checkpoint folder gets the
    averages as `ema.pt`.

    Args:
        trainer: the Trainer that the callback is added to. DeepSpeed is refused.
        strategy: a name that `ema.create` knows.
        **options: the strategy's options, such as `decay`.

    Example::

        callback = EMACallback(trainer, decay=[0.99, 0.999])
        trainer.add_callback(callback)
        trainer.train()
        callback.save_model("averaged", "ema-0.999")
    """

    def __init__(self, trainer: Trainer, strategy: str = "state_dict", **options: Any) -> None:
        self._trainer, self._strategy, self._options = trainer, strategy, options
        self._follower: Follower | None = None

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
        with self.average.applied(name):
            self._trainer.save_model(str(folder))

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        trainer: Any = self._trainer
        if trainer.is_deepspeed_enabled:
            raise ValueError("DeepSpeed's optimizer hides its steps; train with DDP or FSDP2")
        if self._follower:
            self._follower.detach()
        self._follower = Follower(self._strategy, trainer.model, [trainer.optimizer], self._options)
        if state.global_step:
            named = args.resume_from_checkpoint
            folder = Path(named) if isinstance(named, str) else _checkpoint(args, state)
            if not (file := folder / self._file_name(args)).exists():
                raise FileNotFoundError(
                    f"{file} is missing, so the averages cannot resume; if the checkpoint is "
                    "elsewhere, name it in TrainingArguments(resume_from_checkpoint=...) too"
                )
            self.average.load_state_dict(torch.load(file, weights_only=True))

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._follower:
            self._follower.end_batch()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **hooks: Any
    ) -> None:
        if self._follower is None:
            return
        trainer, metrics = self._trainer, hooks["metrics"]
        scores: dict[str, float] = {}
        # The loader and the prefix of the evaluation that has just ended.
        loader = trainer.callback_handler.eval_dataloader
        prefix = next(key.removesuffix("_runtime") for key in metrics if key.endswith("_runtime"))
        only_loss = True if trainer.compute_metrics is None else None
        devices = [args.device] if args.device.type == "cuda" else []
        for name in self.average.names:
            with torch.random.fork_rng(devices), self.average.applied(name):
                output = trainer.evaluation_loop(loader, name, only_loss, metric_key_prefix=prefix)
            found = (output.metrics or {}).items()
            scores |= {f"{key}/{name}": value for key, value in found if not key.endswith("_time")}
        metrics.update(scores)
        trainer.log(scores)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._follower and (args.should_save or self._trainer.is_fsdp_enabled):
            with atomic_write(_checkpoint(args, state) / self._file_name(args)) as partial:
                torch.save(self.average.state_dict(), partial)

    def _file_name(self, args: TrainingArguments) -> str:
        return f"ema-{args.process_index}.pt" if self._trainer.is_fsdp_enabled else "ema.pt"


def _checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(str(args.output_dir), f"checkpoint-{state.global_step}")
