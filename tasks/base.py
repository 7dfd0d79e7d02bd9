"""The interface between a task and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class Context:
    """What a task may know of the run."""

    device: torch.device
    seed: int
    batch_size: int
    """Over all ranks."""
    rank: int = 0
    world_size: int = 1
    acting: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Inside `with acting():` the model holds the weights that should act."""

    def total(self, values: Tensor) -> Tensor:
        """The sum of a CPU tensor over all ranks."""
        if self.world_size > 1:
            dist.all_reduce(values := values.clone())
        return values


class Task(ABC):
    metric = "loss"
    """The validation metric that selects weights."""
    direction: Literal["min", "max"] = "min"
    parallel_modes: tuple[str, ...] = ("ddp", "fsdp")
    metric_baselines: Mapping[str, str] = MappingProxyType({})
    """For a metric, another that is its yardstick: plots draw that one as a line across it."""

    model: nn.Module
    context: Context

    def model_arguments(self) -> dict[str, Any]:
        """Facts of the data that a model may need, such as `num_classes`."""
        return {}

    def setup(self, model: nn.Module, context: Context) -> None:
        """Called once, before anything below."""
        self.model, self.context = model, context

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """This rank's training batches, without end, from where `state_dict` stands."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch's mean loss. `model` may be a DDP or compiled wrapper: only call it."""

    @abstractmethod
    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        """Metrics on "val" or "test", the same on every rank. Runs without gradients."""

    def calibration_batches(self, count: int) -> Iterator[Any]:
        """Training batches for fresh BatchNorm statistics, which leave `batches` where it is."""
        raise NotImplementedError

    def pictures(self, model: nn.Module) -> dict[str, Tensor]:
        """Images for TensorBoard, as (channels, height, width) from 0 to 1."""
        return {}

    def diagnostics(self) -> dict[str, float]:
        """Figures to log beside the training loss."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Whatever this rank needs to go on exactly. The global random states are saved for it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """After a change of world size, every rank gets rank 0's state."""
