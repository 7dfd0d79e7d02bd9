"""A dataset, a model, a task, a decay schedule and a strategy, all outside ema-trainer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import ema
from tasks import DatasetTask


class NoisyWave(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, size: int, noise: float) -> None:
        draws = torch.Generator().manual_seed(0)
        self.x = 6 * torch.rand(size, 1, generator=draws) - 3
        self.y = torch.sin(2 * self.x) + noise * torch.randn(size, 1, generator=draws)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.x[index], self.y[index]


class Network(nn.Sequential):
    def __init__(self, in_features: int, width: int) -> None:
        super().__init__(nn.Linear(in_features, width), nn.Tanh(), nn.Linear(width, 1))


class Regression(DatasetTask):
    def model_arguments(self) -> dict[str, Any]:
        return {"in_features": len(self.splits["train"][0][0])}

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        x, y = batch
        error = (model(x) - y).squeeze(1)
        return {"loss": error.square(), "absolute_error": error.abs()}


@dataclass
class TwoPhases:
    """A short average at first. Its `decay` attribute names the average."""

    decay: float
    until: int

    def __call__(self, n: int) -> float:
        return 0.5 if n <= self.until else self.decay


@ema.register("without_biases")
def without_biases(model: nn.Module, **options: Any) -> ema.Average:
    return ema.ParameterListEMA(model, **options | {"exclude": ["*.bias"]})
