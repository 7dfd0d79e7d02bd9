"""What the loop records as it goes: checkpoints, training rows and evaluations."""

import math
import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

import ema
from ema.sharding import local, whole_on_host
from trainer import console
from trainer.config.schema import Checkpoint
from trainer.errors import Diverged
from trainer.parallel import ranks
from trainer.parallel.sharding import from_main
from trainer.store import pickles
from trainer.store.checkpoints import Checkpoints
from trainer.store.loggers import Loggers
from trainer.store.metrics import cost, select
from trainer.torch_private import pytree
from trainer.train import evaluation_weights
from trainer.train.evaluation import Evaluator, plain
from trainer.train.frozen_base import is_reference
from trainer.train.optimizers import Plateau
from trainer.train.state import RAW, TrainState, load_into


class Monitor:
    def __init__(
        self, state: TrainState, settings: Checkpoint, checkpoints: Checkpoints, loggers: Loggers
    ) -> None:
        self._settings = settings
        self.state, self.checkpoints, self.loggers = state, checkpoints, loggers
        self.evaluator = Evaluator(state.task, state.runtime)
        self.saved_step = state.progress.step
        self.bar = console.ProgressBar(state.settings.steps, self.saved_step)
        self.metrics: dict[str, dict[str, dict[str, float]]] = {}
        """The latest evaluation, by weights and split."""
        self.tested: dict[str, dict[str, float]] = {}
        """The last step's test metrics by weights, with their samples."""

    def checkpoint_is_due(self) -> bool:
        return self.may_end() or self.state.progress.step % self._settings.every == 0

    def checkpoint(self) -> None:
        state, step = self.state, self.state.progress.step
        if step == self.saved_step:
            return
        shared = state.shared_state()
        finite = torch.stack([local(p).isfinite().all() for p in state.model.parameters()]).all()
        if state.runtime.highest(int(not finite)):
            raise Diverged(f"the weights are not finite at step {step}; lower optimizer.lr")
        shared["logs"] = ranks.on_main(self.loggers.lengths)
        best, keep = state.progress.best_files, self._settings.keep
        # The state shares the model's memory, so "model" is saved with the evaluation weights.
        with self._evaluation_weights() as training:
            shared |= {"training": training} if training else {}
            self.checkpoints.save(shared, state.rank_state(), best, keep)
        self.saved_step = step
        self.write_summary("running")

    def log_training(self) -> None:
        state, progress = self.state, self.state.progress
        rows = progress.pending_metrics
        names = dict.fromkeys(name for row in rows for name in row)
        figures = {name: _mean([row[name] for row in rows if name in row]) for name in names}
        for phase in state.phases:
            figures |= phase.tagged({"lr": float(phase.optimizer.param_groups[0]["lr"])})
        figures["skipped"] = progress.skipped
        self.loggers.row(progress.step, RAW, "train", figures | progress.diagnostics)
        progress.pending_metrics, progress.diagnostics = [], {}

    def may_end(self) -> bool:
        """Whether the run ends at this step, unless its evaluation finds a new best."""
        settings, progress = self.state.settings, self.state.progress
        if progress.step >= settings.steps:
            return True
        waited = progress.step - (progress.best["step"] if progress.best else 0)
        due = progress.step % settings.eval_every == 0
        return due and waited >= (settings.patience or math.inf) * settings.eval_every

    def evaluate(self) -> bool:
        """Score all weights on validation. If the run ends here, on test too, and return True."""
        with self._evaluation_weights():
            return self._evaluate()

    def _evaluate(self) -> bool:
        state, step = self.state, self.state.progress.step
        last = step >= state.settings.steps
        for name in state.names:
            self.metrics[name] = {}
            with self._applied(name):
                self._score(name, "val")
                self._keep_if_best(name)
                if last:
                    self._score(name, "test")
                self.loggers.pictures(step, name, self.evaluator.pictures())
            if (averages := state.averaging.averages) and name != RAW:
                decay, distance = averages.decays[name], averages.distance(name)
                self.loggers.row(step, name, "ema", {"decay": decay, "distance": distance})
        self._publish_best()
        scores = self._scores()
        shown = dict.fromkeys([RAW, self.leader(), *state.names][:3]) if len(scores) > 3 else scores
        listed = "  ".join(f"{name} {console.number(scores[name])}" for name in shown)
        self.bar.note(step, f"val {state.task.metric}: {listed}")
        for phase in state.phases:
            if isinstance(phase.lr_schedule, Plateau):
                phase.lr_schedule.observe(scores[RAW])  # so that training depends on no average
        if self.may_end() and not last:  # patience has run out
            for name in state.names:
                with self._applied(name):
                    self._score(name, "test")
        return self.may_end()

    def add_final(self, name: str, val: dict[str, float]) -> None:
        """Add the model's present weights, which scored `val`, to the last evaluation."""
        step = self.state.progress.step
        self.metrics[name] = {"val": val}
        self.loggers.row(step, name, "val", val)
        self._keep(name, beside=self.state.progress.best_of)
        self._score(name, "test")
        self.loggers.pictures(step, name, self.evaluator.pictures())
        self._publish_best()

    def calibrate(self) -> None:
        """Give the average that the model holds its own statistics, if the run asks for that."""
        if (settings := self.state.averaging.settings).buffers == "recompute":
            self.evaluator.recompute_statistics(settings.recompute_batches)

    def load_best(self, best: dict[str, Any]) -> None:
        """Rank 0 reads the weights. A frozen base is not in the file, and stays as it is."""
        path = self.checkpoints.folder / best["file"]
        stored: dict[str, Any] = {}

        def read() -> tuple[list[str], dict[str, Any]]:
            with pickles.refusing_damage(path):
                stored.update(pickles.load_to_resume(path))
            others = {k: v for k, v in stored.items() if not torch.is_tensor(v)}
            kept = {k: v for k, v in others.items() if not is_reference(v)}
            return [name for name in stored if name not in others], kept

        (tensors, others), own = ranks.on_main(read), ema.unwrapped_state_dict(self.state.model)
        shared = from_main({k: stored.get(k) for k in tensors}, {k: own[k] for k in tensors})
        load_into(self.state.model, own | others | shared)

    def leader(self) -> str:
        """The best weights of the latest evaluation."""
        return select(self._scores(), self.state.task.direction)

    def write_summary(self, status: str, **more: Any) -> dict[str, Any]:
        task, progress = self.state.task, self.state.progress
        summary = {"status": status, "step": self.saved_step, **more}
        summary |= {"metric": task.metric, "direction": task.direction, "active": self.state.active}
        summary |= {"best": progress.best, "best_of": progress.best_of, "skipped": progress.skipped}
        ranks.on_main(lambda: self.checkpoints.run.write_json("summary.json", summary))
        return summary

    def _evaluation_weights(self) -> AbstractContextManager[dict[str, torch.Tensor]]:
        state = self.state
        batches = state.averaging.settings.recompute_batches
        recompute = partial(self.evaluator.recompute_statistics, batches)
        return evaluation_weights.applied(state.model, state.phases, recompute)

    @contextmanager
    def _applied(self, name: str) -> Iterator[None]:
        if name == RAW:
            yield
            return
        with self.state.averaging.applied(name):
            self.calibrate()
            yield

    def _scores(self) -> dict[str, float]:
        return {name: m["val"][self.state.task.metric] for name, m in self.metrics.items()}

    def _score(self, name: str, split: str) -> None:
        measured = self.evaluator.measure(split)
        self.metrics[name][split] = plain(measured)
        if split == "test":
            self.tested[name] = measured
        self.loggers.row(self.state.progress.step, name, split, self.metrics[name][split])

    def _keep_if_best(self, name: str) -> None:
        """Save the weights that the model holds, if they are the best of this name so far."""
        state = self.state
        value = self.metrics[name]["val"][state.task.metric]
        kept, each = state.progress.best_of, self._settings.best_of_each
        rivals = [kept.get(name)] if each else [state.progress.best, *kept.values()]
        if all(self._beats(value, rival) for rival in rivals):
            self._keep(name, beside=kept if each else {})

    def _keep(self, name: str, beside: dict[str, dict[str, Any]]) -> None:
        state, step = self.state, self.state.progress.step
        weights = state.base.left_out(ema.unwrapped_state_dict(state.model))
        weights = whole_on_host(weights, keep=ranks.IS_MAIN)
        file, value = f"best-{step:010d}-{name}.pt", self._scores()[name]
        ranks.on_main(lambda: self.checkpoints.save_best(_on_cpu(weights), file))
        best = {"step": step, "weights": name, "value": value, "file": file}
        state.progress.best_of = beside | {name: best}

    def _publish_best(self) -> None:
        """The summary names the new files before the old ones are removed."""
        progress = self.state.progress
        if new := [best for best in progress.best_of.values() if best["step"] == progress.step]:
            for best in new:
                if self._beats(best["value"], progress.best):
                    progress.best = best
            self.write_summary("running")
            ranks.on_main(lambda: self.checkpoints.drop_bests(but=progress.best_files))

    def _beats(self, value: float, best: dict[str, Any] | None) -> bool:
        direction = self.state.task.direction
        return cost(value, direction) < cost(best and best["value"], direction)


def _on_cpu(weights: dict[str, Any]) -> dict[str, Any]:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, weights)


def _mean(values: list[float]) -> float:
    """A task's further figures need not be finite, and `fmean` refuses opposite infinities."""
    return statistics.fmean(values) if all(map(math.isfinite, values)) else math.nan
