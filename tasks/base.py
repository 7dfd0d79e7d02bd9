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

from tasks.needs import Needs, Undeclared

_NO_TEACHER, _NO_REFERENCE = Undeclared("teacher"), Undeclared("reference")


@dataclass(frozen=True)
class Context:
    """What a task may know of the run.

    The trainer makes one for each process and passes it to `Task.setup`. It is fixed from then on.

    Example:
        >>> import torch, tasks
        >>> context = tasks.Context(torch.device("cpu"), seed=0, batch_size=32)
        >>> context.batch_size // context.world_size  # this rank's share
        32
    """

    device: torch.device
    """This rank's device. The model is on it by `setup`; the task moves its own batches there."""
    seed: int
    """The run's seed, the same on every rank and after a resume."""
    batch_size: int
    """Samples in one batch over all ranks. A step takes `train.accumulate` batches."""
    rank: int = 0
    """This process's number, from 0."""
    world_size: int = 1
    """The number of processes. A resumed run may have another."""
    acting: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Inside `with acting():` the model holds the weights that should act.

    The trainer never calls it; a task does, to collect data in `batches`. It applies the first
    average if the strategy acts, as `rollout` does, and otherwise warns once. It changes neither
    the model's mode nor whether gradients are recorded.
    """
    pretrained: bool = False
    """Whether the model was built with published weights, whose preprocessing then applies."""
    teacher: Any = _NO_TEACHER
    """A module that computes with the first average, for a task whose `needs` ask for it.

    It is always current, in eval mode, and passes no gradients. Its submodules and methods work as
    the model's do.
    """
    reference: Any = _NO_REFERENCE
    """The same for the weights of step 0, for a task whose `needs` ask for it."""

    def total(self, values: Tensor) -> Tensor:
        """Sum a tensor over all ranks. The task calls this, at the same point on every rank.

        Args:
            values: this rank's part, on the CPU or on `device`. It is not changed.

        Returns:
            The sum, on every rank.
        """
        if self.world_size > 1:
            dist.all_reduce(values := values.clone())
        return values


class Task(ABC):
    """The data, loss and evaluation of a learning problem.

    Every rank builds its own task and gets every call. The trainer calls `model_arguments`, builds
    the model, and calls `setup`, then `load_state_dict` if it resumes, then `batches`. Each step
    calls `loss`. After the optimizer's step come, where they are due and in this order, the
    averages' update, `step_taken`, `diagnostics`, `state_dict`, and `evaluate` with `pictures`.

    For fixed datasets, subclass `DatasetTask`, which needs only one method.

    Example:
        >>> import torch, tasks
        >>> class Doubling(tasks.Task):
        ...     def batches(self):
        ...         while True:
        ...             size = self.context.batch_size // self.context.world_size
        ...             yield torch.randn(size, 1, device=self.context.device)
        ...
        ...     def loss(self, model, batch):
        ...         return (model(batch) - 2 * batch).square().mean()
        ...
        ...     def evaluate(self, model, split):
        ...         ones = torch.ones(1, 1, device=self.context.device)
        ...         return {"loss": self.loss(model, ones).item()}
        >>> task = Doubling()
        >>> task.setup(torch.nn.Identity(), tasks.Context(torch.device("cpu"), 0, batch_size=4))
        >>> task.evaluate(task.model, "val")
        {'loss': 1.0}
    """

    metric = "loss"
    """The key of `evaluate`'s result that selects weights. It is read after each evaluation."""
    direction: Literal["min", "max"] = "min"
    """Whether a lower or a higher `metric` is better. It is read with `metric`, and from the class
    itself to check the direction of a hyperparameter search.
    """
    parallel_modes: tuple[str, ...] = ("ddp", "fsdp")
    """The values of `train.parallel` that the task supports, checked before the model is built."""
    metric_baselines: Mapping[str, str] = MappingProxyType({})
    """For a metric, another that is its yardstick. It is read when plots are drawn, and they show
    that one as a line across the metric.
    """

    needs = Needs()
    """What the task asks of the run, such as a teacher or several optimizers."""

    phase: str
    """In a task with phases, the one whose turn it is. In evaluation it is the last."""
    model: nn.Module
    """The model without DDP or compile wrappers, from `setup` on."""
    context: Context
    """The run's device, seed and ranks, from `setup` on."""

    def model_arguments(self) -> dict[str, Any]:
        """Return facts of the data that a model may need, such as `num_classes`.

        Called once, before the model is built and so before `setup`.

        Returns:
            Values by name. The model's constructor gets those that its signature names and its
            config leaves out, and those that its config sets to `auto`.
        """
        return {}

    def epoch_size(self) -> int | None:
        """Return the number of samples in one pass over the training data.

        Called once, before any other hook, and only if a setting is given in epochs.

        Returns:
            The count over all ranks, or None if the task has no epochs.
        """
        return None

    def setup(self, model: nn.Module, context: Context) -> None:
        """Take the model and the context. An override must call this method too.

        Called once, after `model_arguments`. The model is on its device and in
        training mode, but a checkpoint's weights have not been loaded yet.

        Args:
            model: the model without DDP or compile wrappers.
            context: what the task may know of the run.
        """
        self.model, self.context = model, context

    def data_summary(self) -> str:
        """Say how the data was understood, so that a misreading is seen before training.

        Called once before each start or resume of training, after `setup`.

        Returns:
            A line to print, or nothing.
        """
        return ""

    def export_metadata(self) -> dict[str, Any]:
        """Say what is needed to use the trained model, such as class names and preprocessing.

        Called once before each start or resume of training, after `setup`.

        Returns:
            JSON values by name, which the run keeps and its exports carry.
        """
        return {}

    @abstractmethod
    def batches(self) -> Iterator[Any]:
        """Yield this rank's training batches, without end, from where `state_dict` stands.

        Called once, after `setup` and any `load_state_dict`. Each step draws `train.accumulate`
        batches, one before each `loss`, and so does a step that is skipped as non-finite. The model
        then holds the raw weights in training mode, with gradients on and autocast off. A generator
        is closed when the run ends.

        Yields:
            Whatever `loss` takes, already on `context.device`.
        """

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Any]:
        """Compute the loss of one batch.

        Called for each training batch, in training mode and under the run's autocast; the trainer
        does the backward pass. It is also called on `calibration_batches`, in the mode given there.

        Args:
            model: the model, perhaps in a DDP or compiled wrapper: only call it. In a task with
                phases, it is the submodule whose turn it is, and `self.model` has the others.
            batch: an item of `batches`.

        Returns:
            The batch's mean loss, as a scalar. Or a mapping with that as "loss", and further
            numbers whose means are logged like it; every rank must give the same names.
        """

    def batch_weight(self, batch: Any) -> float | Tensor | None:
        """Say how much a batch counts in its step, such as its number of learned tokens.

        A step's loss is the mean of its batches' losses, over `train.accumulate` and over the
        ranks, with these weights. So it is the same however the step's samples are cut. A task
        that gives weights has all of a step's batches drawn before the first `loss`.

        Args:
            batch: an item of `batches`.

        Returns:
            The number of things that this rank's `loss` takes the mean of. It may be 0 if that
            loss is finite. Or None for every batch, if they all count alike.
        """
        return None

    def step_taken(self, step: int) -> None:  # noqa: B027
        """Do whatever follows a step, such as clamping weights or ending a rollout.

        Called after each step's last optimizer and the averages' update, and before that step's
        checkpoint. A skipped batch is no step.

        Args:
            step: the number of steps taken, from 1.
        """

    @abstractmethod
    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        """Score the weights that the model holds.

        Called every `train.eval_every` steps and after the last one, once for the raw weights and
        once for each average. It runs in eval mode, without gradients and under the run's autocast.
        The global random generators are seeded alike for all weights and steps, and put back
        afterwards. A checkpoint is written before its step is evaluated, so a resumed run may
        evaluate that step again.

        Args:
            model: the model without DDP or compile wrappers.
            split: "val", or after the last step also "test".

        Returns:
            Metrics by name, `metric` among them, the same on every rank. Those that are `Measured`
            get an interval for their difference to the raw weights'.
        """

    def calibration_batches(self, count: int) -> Iterator[Any]:
        """Yield training batches for fresh BatchNorm statistics, leaving `batches` where it is.

        Called before weights are scored or saved: an average with `ema.buffers=recompute`, or the
        evaluation weights of an optimizer such as Schedule-Free. The batches go through `loss` in
        the mode of `evaluate`, but with BatchNorm layers in training mode.

        Args:
            count: how many batches to give.

        Yields:
            Batches like those of `batches`.
        """
        raise NotImplementedError

    def pictures(self, model: nn.Module) -> dict[str, Tensor]:
        """Draw images, for the loggers and as PNG files.

        Called at each evaluation during training, for the raw weights and for each average, after
        `evaluate` and in the same mode.

        Args:
            model: the model without DDP or compile wrappers.

        Returns:
            Images by name, as (channels, height, width) from 0 to 1.
        """
        return {}

    def diagnostics(self) -> dict[str, float]:
        """Return figures to log beside the training loss.

        Called every `train.log_every` steps, straight after the optimizer's step and before that
        step's checkpoint, with the model in training mode. A run that resumes from that checkpoint
        does not call it for that step again.

        Returns:
            Numbers by name, logged as `train/<name>`.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return whatever this rank needs to go on exactly.

        Called at each checkpoint: between two steps, and before that step's evaluation. The model
        and the global random states are saved by the trainer.

        Returns:
            Anything that `torch.save` can write.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from a checkpoint.

        Called once when a run resumes, after `setup` and the loading of the model's weights, and
        before `batches`.

        Args:
            state: what this rank's `state_dict` returned. After a change of world size, every rank
                gets rank 0's state.
        """
