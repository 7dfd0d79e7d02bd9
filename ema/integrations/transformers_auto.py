"""`EMACallback(trainer, decay="auto")` for Hugging Face's Trainer."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import find_batch_size

from ema.files import atomic_write
from ema.integrations.auto import AutoCallback
from ema.integrations.transformers_evaluation import unseen
from ema.posthoc import scoring
from ema.posthoc.scoring import Part
from ema.posthoc.selection import Judge
from ema.torch_private import pytree

_FILE = "ema-auto.pt"
_FOLDER = "_snapshots"  # push_to_hub leaves out what starts with an underscore
_FOLDS = 30


class AutoEMACallback(AutoCallback, TrainerCallback):
    """When training ends, the model gets its best average, by the trainer's own evaluation.

    It selects by `metric_for_best_model`, or else by `eval_loss`.

    Args:
        trainer: the Trainer that the callback is added to.
        test: a dataset like `eval_dataset`, on which the winner is compared with the raw weights.
        folder: where the snapshots go; by default into `output_dir`.
        **options: `snapshot_every`, `limit`, `dtype` and `device`, as for `ema.Auto`.
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        test: Any = None,
        folder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(folder, options)
        self._trainer: Any = trainer
        self._test = test

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        trainer = self._trainer
        if trainer.eval_dataset is None:
            raise ValueError('decay="auto" selects by evaluation; give the Trainer an eval_dataset')
        if isinstance(trainer.eval_dataset, dict) and not self._dataset_name:
            example = f"eval_{next(iter(trainer.eval_dataset))}_loss"
            raise ValueError(
                f'decay="auto" needs one metric; set metric_for_best_model="{example}"'
            )
        saved = self._read(args, state) if state.global_step else None
        model = trainer.model_wrapped if trainer.is_deepspeed_enabled else trainer.model
        self._start(model, [trainer.optimizer], Path(str(args.output_dir), _FOLDER), saved)
        self.on_epoch_end(args)  # a resumed run may have no epoch left

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._end_batch()

    def on_epoch_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        # No hook comes between the last step and the loading of the best checkpoint.
        if self._recorder and args.load_best_model_at_end:
            with scoring.evaluation_weights(self._optimizers):
                self._recorder.snapshot()

    def on_evaluate(self, *_: Any, **hooks: Any) -> None:
        if self._metric in hooks["metrics"]:
            self._note_evaluation(hooks["metrics"][self._metric], self._direction)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        saved, folder = self._state(), Path(str(args.output_dir), f"checkpoint-{state.global_step}")
        if saved and self._trainer.is_world_process_zero() and folder.is_dir():
            with atomic_write(folder / _FILE) as partial:
                torch.save(saved, partial)

    def on_train_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        if self._recorder and self._recorder.step and args.load_best_model_at_end:
            self._recorder.load_last_raw()
        test = None if self._test is None else partial(self._itemised, self._test)
        name = self._metric.removeprefix("eval_")
        self._select(Judge(self._score, self._direction, name, test, self._itemised))

    @property
    def _metric(self) -> str:
        return "eval_" + (self._trainer.args.metric_for_best_model or "loss").removeprefix("eval_")

    @property
    def _dataset_name(self) -> str | None:
        """Of several datasets, the one that the metric is of."""
        names = self._trainer.eval_dataset if isinstance(self._trainer.eval_dataset, dict) else ()
        return max(
            (n for n in names if self._metric.startswith(f"eval_{n}_")), key=len, default=None
        )

    @property
    def _prefix(self) -> str:
        return f"eval_{self._dataset_name}" if self._dataset_name else "eval"

    @property
    def _direction(self) -> str:
        return "max" if self._trainer.args.greater_is_better else "min"

    def _read(self, args: TrainingArguments, state: TrainerState) -> dict[str, Any] | None:
        own = Path(str(args.output_dir), f"checkpoint-{state.global_step}")
        named = args.resume_from_checkpoint
        if (file := Path(named if isinstance(named, str) else own) / _FILE).exists():
            return torch.load(file, weights_only=True)
        warnings.warn(
            f"{file} is missing, so the averages start here; if the checkpoint is elsewhere, "
            "name it in TrainingArguments(resume_from_checkpoint=...) too",
            stacklevel=2,
        )
        return None

    def _score(self, dataset: Any = None, **stand_ins: Any) -> Part:
        """One more evaluation, which leaves no trace. It has `stand_ins` for trainer attributes."""
        trainer = self._trainer
        chosen = self._dataset_name if dataset is None else dataset
        persistent = trainer.args.dataloader_persistent_workers
        with unseen(trainer):
            vars(trainer).update(stand_ins)
            # With persistent workers the Trainer would reuse the validation set's loader.
            trainer.args.dataloader_persistent_workers = persistent and dataset is None
            try:
                metrics = trainer.evaluate(chosen, metric_key_prefix=self._prefix)
            finally:
                trainer.args.dataloader_persistent_workers = persistent
        if self._metric not in metrics:
            problem = f"the evaluation gives no {self._metric}, so the model keeps its raw weights"
            raise ValueError(f"{problem}; set metric_for_best_model to one of {', '.join(metrics)}")
        return Part(float(metrics[self._metric]))

    def _itemised(self, dataset: Any = None) -> Part:
        """The loss comes with each batch's, and a metric of `compute_metrics` with a jackknife."""
        step, compute = self._trainer.prediction_step, self._trainer.compute_metrics
        batches, predictions = [], []

        def noted_step(model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            size = find_batch_size(inputs) or 1
            if (outputs := step(model, inputs, *arguments, **options))[0] is not None:
                batches.append((float(outputs[0].mean()), size))
            return outputs

        def noted_compute(prediction: EvalPrediction, **options: Any) -> Any:
            predictions.append(prediction)
            return compute(prediction, **options)

        stand_ins = {"prediction_step": noted_step, "compute_metrics": compute and noted_compute}
        value = self._score(dataset, **stand_ins).value
        name = self._metric.removeprefix(f"{self._prefix}_")
        if name == "loss" and batches:
            return Part(value, *np.array(batches).T)
        if len(predictions) == 1:
            return Part(value, _jackknife(compute, predictions[0], name))
        return Part(value)


def _jackknife(compute: Callable[..., Any], whole: EvalPrediction, metric: str) -> Any:
    """Each fold's influence on the metric. None if that cannot be computed on a part."""
    count = len(pytree.tree_leaves(whole.label_ids)[0])
    folds = min(_FOLDS, count)

    def without(fold: int) -> float:
        kept = np.arange(count) % folds != fold
        parts = {key: getattr(whole, key, None) for key in ("predictions", "label_ids", "inputs")}
        found = compute(
            EvalPrediction(**pytree.tree_map_only(np.ndarray, lambda a: a[kept], parts))
        )
        return float(found[metric] if metric in found else found[f"eval_{metric}"])

    try:
        return (1 - folds) * np.array([without(fold) for fold in range(folds)])
    except Exception:  # the user's function may hold labels of its own, for the whole set
        return None
