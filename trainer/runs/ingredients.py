"""Our own runs as a soup's ingredients: their selected weights, and their own validation."""

import copy
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from ema.checkpoints import LazyCheckpoint, MemoryCheckpoint, open_checkpoint
from ema.files import save_tensors
from ema.posthoc import CheckpointAverage, search
from trainer import console
from trainer.config.schema import flatten
from trainer.errors import UserError
from trainer.runs import adapters, comparison, export
from trainer.runs.weights import State, Weights
from trainer.store import metadata, outputs, splits
from trainer.store.run import Run
from trainer.train.state import load_into

_ROUNDING = 0.005  # how far a score may move when LoRA's factors get another model's scale


class RunIngredients:
    """It also judges their soups, all in the first run's task and model, and on the same batches.

    Attributes:
        checkpoints: one for each run that has such weights.
    """

    def __init__(self, runs: list[Run], name: str | None, output: Path, scratch: Path) -> None:
        self._output, self._averages = output, dict[str, CheckpointAverage]()
        self._first: Weights | None = None
        self._shared: State = {}
        self.checkpoints: list[LazyCheckpoint] = []
        for run in runs:
            weights = Weights(run, run.config())
            try:
                chosen, step, state = weights.read(name)
            except UserError as error:  # as a diverged run of a sweep has none
                console.warn(f"{run} is left out: {error}")
                continue
            console.say(f"{run}: {chosen} at step {step}")
            self._add(weights, state, scratch / f"{len(self.checkpoints)}.safetensors")
        if len(self.checkpoints) < 2:
            raise UserError("fewer than two of the runs have these weights; give more runs")
        if output.suffix not in outputs.FILES:  # so that a refusal comes before any score
            export.library_for_a_folder(
                self.weights.evaluator.model.get_submodule(self.weights.part)
            )
        console.say("")

    @property
    def weights(self) -> Weights:
        assert self._first is not None
        return self._first

    @property
    def metric(self) -> str:
        return f"val {self.weights.evaluator.task.metric}"

    @property
    def direction(self) -> str:
        return self.weights.evaluator.task.direction

    def score(self, name: str, average: CheckpointAverage) -> search.Trial:
        self._averages[name] = average
        metrics = self.weights.score(self._state(average), "val")["val"]
        return search.Trial(metrics[self.weights.evaluator.task.metric], math.nan)

    def deliver(self, table: Mapping[str, search.Trial], name: str) -> list[str]:
        alone = {key: table[key] for key, each in self._averages.items() if len(each.paths) == 1}
        rows = []
        for each in dict.fromkeys([search.winner(alone, self.direction), name]):
            scores = self.weights.score(state := self._state(self._averages[each]), "val", "test")
            rows.append({"weights": each, "step": None, **scores})
        said = self._write(state, self._averages[name], self._output)
        return [console.metrics_table(rows), "", *self._averages[name].notes, *said]

    def save(self, average: CheckpointAverage, path: Path) -> list[str]:
        return self._write(self._state(average), average, path)

    def _state(self, average: CheckpointAverage) -> State:
        """The mean of BatchNorm's statistics does not fit the mean of the weights."""
        state = self._shared | average.weights
        del average.weights  # which it would keep
        return self.weights.recomputed(state) if len(average.paths) > 1 else state

    def _write(self, state: State, average: CheckpointAverage, path: Path) -> list[str]:
        origin = {"weights": "soup", "step": None, "ingredients": [p.name for p in average.paths]}
        return export.write(self.weights, self.weights.exported(state), path, origin, self._output)

    def _add(self, weights: Weights, state: State, file: Path) -> None:
        """Only the first run's weights stay in memory. Where the others differ, they go to disk."""
        if self._first is None:
            self._first, self._shared = weights, state
        _refuse_another_task(weights.run, self._first.run)
        tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
        config = {}
        if any(".lora_" in name for name in tensors):
            model = self._first.evaluator.model
            tensors = adapters.rescaled(tensors, weights.fresh_model, model)
            config = adapters.config_of(model)
        if _shapes(tensors) == _shapes(self._shared):  # other shapes are refused by name later
            _refuse_another_model(weights, state, self._first, state | tensors)
        shared = {n: self._shared[n] for n, t in tensors.items() if _same(t, self._shared.get(n))}
        ingredient = MemoryCheckpoint(Path(str(weights.run)), shared)
        if changed := {name: tensors[name] for name in tensors.keys() - shared.keys()}:
            save_tensors(file, changed, {})
            ingredient.weights |= open_checkpoint(file).weights
        ingredient.lora_config = config
        self.checkpoints.append(ingredient)


def _same(tensor: torch.Tensor, other: object) -> bool:
    return isinstance(other, torch.Tensor) and tensor.dtype == other.dtype and tensor.equal(other)


def _shapes(state: State) -> dict[str, torch.Size]:
    """Those that all ingredients must share."""
    return {n: t.shape for n, t in state.items() if torch.is_tensor(t) and ".lora_" not in n}


def _refuse_another_model(own: Weights, state: State, first: Weights, converted: State) -> None:
    """A setting such as the activation changes what weights mean, and one such as dropout not."""
    ours, theirs = (flatten(each.config.plain()) for each in (own, first))
    keys = [k for k in ours | theirs if k.startswith("model.") and ours.get(k) != theirs.get(k)]
    if not keys:
        return
    evaluator = copy.copy(first.evaluator)
    evaluator.model = evaluator.runtime.place(own.new_model())
    load_into(evaluator.model, state)
    in_its_own, in_the_firsts = evaluator.score("val"), first.score(converted, "val")["val"]
    if any(
        abs(in_the_firsts[k] - value) > _ROUNDING * abs(value) for k, value in in_its_own.items()
    ):
        problem = f"{first.run} and {own.run} differ in {', '.join(keys)}"
        raise UserError(f"{problem}, so the same weights score differently; give runs of one model")


def _refuse_another_task(run: Run, first: Run) -> None:
    """One validation must be fair to all, and their weights must mean the same."""
    one, other = f"{first} and {run}", "give runs of one task and one set of data"
    if comparison.task_of(run) != comparison.task_of(first):
        raise UserError(f"{one} differ in their task, data or metric; {other}")
    own, theirs = metadata.of_run(run), metadata.of_run(first)
    if keys := [key for key in own if own[key] != theirs.get(key)]:
        raise UserError(f"{one} differ in {', '.join(keys)}; {other}")
    for ours, firsts in zip(splits.load(run), splits.load(first), strict=False):
        held_out = np.concatenate([firsts.samples[split][:, 0] for split in ("val", "test")])
        if np.isin(np.setdiff1d(ours.trained, firsts.trained), held_out).any():
            raise UserError(f"{run} was trained on samples that {first} holds out; {other}")
