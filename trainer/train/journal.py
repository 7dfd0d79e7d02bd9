"""What the loop records as it goes: checkpoints, training rows and evaluations."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ema.engine.sharding import local
from trainer import console, ranks
from trainer.errors import UserError
from trainer.store.checkpoint import Checkpoints
from trainer.store.logs import Logs
from trainer.store.metrics import cost, select
from trainer.train.evaluate import Evaluator
from trainer.train.state import RAW, Training


class Journal:
    def __init__(self, training: Training, checkpoints: Checkpoints, logs: Logs) -> None:
        self.training, self.checkpoints, self.logs = training, checkpoints, logs
        self.evaluator = Evaluator(training.task, training.runtime)
        self.saved_step = training.tally.step
        self.progress = console.Progress(training.config.train.steps, self.saved_step)
        self.metrics: dict[str, dict[str, dict[str, float]]] = {}
        """The latest evaluation, by weights and split."""

    def checkpoint(self) -> None:
        training = self.training
        if training.tally.step == self.saved_step:
            return
        shared = training.shared_state()
        finite = all(local(p).isfinite().all() for p in training.model.parameters())
        if training.runtime.highest(int(not finite)):
            raise UserError(
                f"the weights are not finite at step {training.tally.step}; lower optimizer.lr"
            )
        shared["logs"] = ranks.on_main(self.logs.lengths)
        self.checkpoints.save(shared, training.rank_state(), training.config.checkpoint.keep)
        self.saved_step = training.tally.step
        self.write_summary("running")

    def log_training(self) -> None:
        training, tally = self.training, self.training.tally
        loss, norm = map(statistics.fmean, zip(*tally.unlogged, strict=True))
        tally.unlogged.clear()
        lr = float(training.optimizer.param_groups[0]["lr"])
        figures = {"loss": loss, "grad_norm": norm, "lr": lr, "skipped": tally.skipped}
        self.logs.row(tally.step, RAW, "train", figures | training.task.diagnostics())

    def evaluate(self, final: bool) -> None:
        training, step = self.training, self.training.tally.step
        for name in training.names:
            with self._holding(name):
                splits = ("val", "test") if final else ("val",)
                self.metrics[name] = {split: self.evaluator.score(split) for split in splits}
                self.logs.pictures(step, name, self.evaluator.pictures())
            for split, values in self.metrics[name].items():
                self.logs.row(step, name, split, values)
            if training.averages and name != RAW:
                decay, distance = training.averages.decays[name], training.averages.distance(name)
                self.logs.row(step, name, "ema", {"decay": decay, "distance": distance})
        self._keep_best()
        scores = self._scores()
        shown = (
            dict.fromkeys([RAW, self.leader(), *training.names][:3]) if len(scores) > 3 else scores
        )
        listed = "  ".join(f"{name} {console.number(scores[name])}" for name in shown)
        self.progress.note(f"val {training.task.metric}: {listed}")

    def leader(self) -> str:
        return select(self._scores(), self.training.task.direction)

    def write_summary(self, status: str, **more: Any) -> dict[str, Any]:
        task, tally = self.training.task, self.training.tally
        summary = {"status": status, "step": self.saved_step, **more}
        summary |= {"metric": task.metric, "direction": task.direction}
        summary |= {"best": tally.best, "skipped": tally.skipped}
        ranks.on_main(lambda: self.checkpoints.run.write_json("summary.json", summary))
        return summary

    @contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        averages, settings = self.training.averages, self.training.config.ema
        with averages.applied(name) if averages and name != RAW else nullcontext():
            if name != RAW and settings.buffers == "recompute":
                self.evaluator.recompute_statistics(settings.recompute_batches)
            yield

    def _scores(self) -> dict[str, float]:
        return {
            name: splits["val"][self.training.task.metric] for name, splits in self.metrics.items()
        }

    def _keep_best(self) -> None:
        training, tally, direction = (
            self.training,
            self.training.tally,
            self.training.task.direction,
        )
        value = self._scores()[name := self.leader()]
        if cost(value, direction) < cost(tally.best and tally.best["value"], direction):
            with self._holding(name):
                file = self.checkpoints.save_best(training.model, tally.step)
            tally.best = {"step": tally.step, "weights": name, "value": value, "file": file}
            self.write_summary("running")
