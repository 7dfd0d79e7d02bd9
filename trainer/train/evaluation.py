"""Scoring weights, all on the same batches with the same randomness."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ema.sharding import reshard
from tasks import Measured, Task, randomness
from trainer.errors import UserError
from trainer.parallel.runtime import Runtime, batch_norms


def plain(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}


class Evaluator:
    """Scores whatever weights the task's model holds, and leaves no trace on training."""

    def __init__(self, task: Task, runtime: Runtime) -> None:
        self.task, self.runtime, self.model = task, runtime, task.model

    def score(self, split: str) -> dict[str, float]:
        return plain(self.measure(split))

    def measure(self, split: str) -> dict[str, float]:
        """The metrics, of which those that are `Measured` keep their samples."""
        with self._scoring(split):
            found = self.task.evaluate(self.model, split).items()
            metrics = {name: v if isinstance(v, Measured) else float(v) for name, v in found}
        if self.task.metric not in metrics:
            problem = f"the task's metric is {self.task.metric!r}, which evaluate() does not return"
            raise UserError(f"{problem}; use one of {', '.join(metrics)}")
        return metrics

    def pictures(self) -> dict[str, Tensor]:
        with self._scoring("pictures"):
            return self.task.pictures(self.model)

    def recompute_statistics(self, batches: int) -> None:
        """Replace BatchNorm's statistics by their means over training batches. Frozen ones stay."""
        if not (norms := [norm for norm in batch_norms(self.model) if norm.training]):
            return
        momenta = [norm.momentum for norm in norms]
        with self._scoring("statistics"):
            try:
                for norm in norms:
                    norm.reset_running_stats()
                    norm.train().momentum = None
                for phase in self.task.needs.phases or [""]:
                    if phase:
                        self.task.phase = phase
                    for batch in self.task.calibration_batches(batches):
                        self.task.loss(self.model.get_submodule(phase), batch)
            finally:
                for norm, momentum in zip(norms, momenta, strict=True):
                    norm.momentum = momentum
        self.runtime.share_statistics()

    @contextmanager
    def _scoring(self, purpose: str) -> Iterator[None]:
        modes: dict[nn.Module, bool] = {module: module.training for module in self.model.modules()}
        runtime, context = self.runtime, self.task.context
        seed = randomness.derive(context.seed, purpose, context.rank)
        try:
            self.model.eval()
            with torch.no_grad(), randomness.seeded(seed, runtime.device), runtime.autocast():
                yield
        finally:
            reshard(self.model)
            self.model.train(modes[self.model])
            for module, training in modes.items():
                module.training = training
