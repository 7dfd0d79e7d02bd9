"""What the loop records as it goes: checkpoints, training rows and evaluations."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

import ema
from trainer import console, ranks
from trainer.config.schema import flatten
from trainer.errors import UserError
from trainer.store.checkpoints import Checkpoints
from trainer.store.loggers import Loggers
from trainer.store.metrics import cost, select
from trainer.torch_private import pytree
from trainer.train.evaluate import Evaluator
from trainer.train.sharding import local, whole
from trainer.train.state import RAW, TrainState


class Monitor:
    def __init__(self, state: TrainState, checkpoints: Checkpoints, loggers: Loggers) -> None:
        self.state, self.checkpoints, self.loggers = state, checkpoints, loggers
        self.evaluator = Evaluator(state.task, state.runtime)
        self.saved_step = state.progress.step
        self.bar = console.ProgressBar(state.config.train.steps, self.saved_step)
        self.metrics: dict[str, dict[str, dict[str, float]]] = {}
        """The latest evaluation, by weights and split."""

    def begin(self) -> None:
        config, run = self.state.config, self.checkpoints.run
        self.write_summary("running")
        ranks.on_main(lambda: run.save_config(config))
        if ranks.IS_MAIN and not self.state.progress.step:
            # Each average's cap or, if it has none, its last decay.
            last, schedules = config.train.steps, self.state.schedules
            decays = {name: getattr(s, "decay", s(last)) for name, s in schedules.items()}
            self.loggers.hparams(run.origin()["choices"] | flatten(config.plain()), decays)

    def checkpoint(self) -> None:
        state, step = self.state, self.state.progress.step
        if step == self.saved_step:
            return
        shared = state.shared_state()
        finite = all(local(p).isfinite().all() for p in state.model.parameters())
        if state.runtime.highest(int(not finite)):
            raise UserError(f"the weights are not finite at step {step}; lower optimizer.lr")
        shared["logs"] = ranks.on_main(self.loggers.lengths)
        self.checkpoints.save(shared, state.rank_state(), state.config.checkpoint.keep)
        self.saved_step = step
        self.write_summary("running")

    def log_training(self) -> None:
        state, progress = self.state, self.state.progress
        loss, norm = map(statistics.fmean, zip(*progress.pending_metrics, strict=True))
        lr = float(state.optimizer.param_groups[0]["lr"])
        figures = {"loss": loss, "grad_norm": norm, "lr": lr, "skipped": progress.skipped}
        self.loggers.row(progress.step, RAW, "train", figures | progress.diagnostics)
        progress.pending_metrics, progress.diagnostics = [], {}

    def evaluate(self, final: bool) -> None:
        state, step = self.state, self.state.progress.step
        for name in state.names:
            with self._holding(name):
                splits = ("val", "test") if final else ("val",)
                self.metrics[name] = {split: self.evaluator.score(split) for split in splits}
                self.loggers.pictures(step, name, self.evaluator.pictures())
            for split, values in self.metrics[name].items():
                self.loggers.row(step, name, split, values)
            if state.averages and name != RAW:
                decay, distance = state.averages.decays[name], state.averages.distance(name)
                self.loggers.row(step, name, "ema", {"decay": decay, "distance": distance})
        self._keep_best()
        scores = self._scores()
        shown = dict.fromkeys([RAW, self.leader(), *state.names][:3]) if len(scores) > 3 else scores
        listed = "  ".join(f"{name} {console.number(scores[name])}" for name in shown)
        self.bar.note(step, f"val {state.task.metric}: {listed}")

    def leader(self) -> str:
        return select(self._scores(), self.state.task.direction)

    def write_summary(self, status: str, **more: Any) -> dict[str, Any]:
        task, progress = self.state.task, self.state.progress
        summary = {"status": status, "step": self.saved_step, **more}
        summary |= {"metric": task.metric, "direction": task.direction}
        summary |= {"best": progress.best, "skipped": progress.skipped}
        ranks.on_main(lambda: self.checkpoints.run.write_json("summary.json", summary))
        return summary

    @contextmanager
    def _holding(self, name: str) -> Iterator[None]:
        settings = self.state.config.ema
        with self.state.applied(name):
            if name != RAW and settings.buffers == "recompute":
                self.evaluator.recompute_statistics(settings.recompute_batches)
            yield

    def _scores(self) -> dict[str, float]:
        return {name: m["val"][self.state.task.metric] for name, m in self.metrics.items()}

    def _keep_best(self) -> None:
        progress, direction = self.state.progress, self.state.task.direction
        value = self._scores()[name := self.leader()]
        if cost(value, direction) < cost(progress.best and progress.best["value"], direction):
            with self._holding(name):
                weights = ema.unwrapped_state_dict(self.state.model)
                weights = pytree.tree_map_only(Tensor, lambda t: whole(t).cpu(), weights)
                file = f"best-{progress.step:010d}.pt"
                ranks.on_main(lambda: self.checkpoints.save_best(weights, file))
            progress.best = {"step": progress.step, "weights": name, "value": value, "file": file}
            self.write_summary("running")
