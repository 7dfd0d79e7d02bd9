"""One optimizer step, which is skipped and undone if it is not finite."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_

from ema.sharding import whole
from trainer import torch_private
from trainer.errors import UserError, describe, last_line, users_line
from trainer.parallel import ranks
from trainer.torch_private import buffer_table, foreach_copy_
from trainer.train.optimizers import Phase
from trainer.train.state import TrainState

_MISMATCHES = (TypeError, ValueError, RuntimeError, IndexError, AttributeError, AssertionError)
_SIGNS_OF_WRONG_BLOCKS = ("mixed torch.Tensor and DTensor", "RegisterPostBackwardFunction")


class FirstBatchFailed(Exception):
    """The failure was outside the user's code, so the model does not suit the task."""


class BufferGuard:
    """Undoes a skipped step's changes to buffers, or a NaN would stay in BatchNorm for good."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = list(filter(None, map(buffer_table, model.modules())))
        self._layout: list[Any] = []
        self._slots: list[tuple[dict[str, Any], str, Tensor]] = []
        self._copies: list[Tensor] = []
        self._by_type: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}

    def save(self) -> None:
        """One call for each type of buffer, into copies that are kept."""
        slots = [
            (table, key, buffer)
            for table in self._tables
            for key, buffer in table.items()
            if buffer is not None and not isinstance(buffer, nn.UninitializedBuffer)
        ]
        layout = [(id(buffer), buffer.shape, buffer.dtype) for _, _, buffer in slots]
        self._slots = slots  # keeps the buffers alive, so that no id is reused
        if layout != self._layout:
            self._allocate(layout)
        with torch.no_grad():
            for copies, buffers in self._by_type.values():
                foreach_copy_(copies, buffers)

    def restore(self) -> None:
        for (table, key, buffer), copy in zip(self._slots, self._copies, strict=True):
            buffer.data, table[key] = copy.clone(), buffer

    def _allocate(self, layout: list[Any]) -> None:
        self._layout, self._by_type = layout, defaultdict(lambda: ([], []))
        self._copies = [torch.empty_like(buffer.data) for _, _, buffer in self._slots]
        for (_, _, buffer), copy in zip(self._slots, self._copies, strict=True):
            copies, buffers = self._by_type[buffer.device, buffer.dtype]
            copies.append(copy)
            buffers.append(buffer)


def take_step(state: TrainState, phase: Phase, batches: Iterator[Any], guard: BufferGuard) -> bool:
    """One optimizer step. If anything in it is not finite, nothing changes and this is False."""
    progress, runtime, scaler = state.progress, state.runtime, state.runtime.scaler
    guard.save()
    parameters = phase.parameters
    sums = _backward(state, phase, parameters, batches)
    runtime.settle_gradients()
    if all(parameter.grad is None for parameter in parameters):
        whose = f"the phase {phase.name}" if phase.name else "the optimizer"
        raise UserError(f"the loss reaches no parameter of {whose}; compute it with `model`")
    scaler.unscale_(phase.optimizer)
    norm = gradient_norm(parameters)
    means = runtime.mean(torch.stack([*sums.values()])) if runtime.parallel else sums.values()
    values = _read([*means, norm])
    figures = dict(zip([*sums, "grad_norm"], values, strict=True))
    finite = math.isfinite(figures["loss"]) and math.isfinite(figures["grad_norm"])
    if finite:
        if phase.clip:
            clip_grads_with_norm_(parameters, phase.clip, norm)
        runtime.share_statistics()
        phase.optimizer.step()
        progress.pending_metrics.append(phase.tagged(figures))
        progress.failures_in_a_row = 0
    else:
        guard.restore()
        # Under fp16, overflowing gradients are how the scaler finds its scale.
        searching = math.isfinite(figures["loss"]) and scaler.get_scale() > 1
        progress.failures_in_a_row += not searching
    scaler.update()
    phase.optimizer.zero_grad()
    return finite


def _read(figures: list[Tensor]) -> list[float]:
    """Read in one transfer, so that a step waits for the device only once."""
    if figures[0].is_cpu:
        return [figure.item() for figure in figures]
    return torch.stack(figures).tolist()


def _backward(
    state: TrainState, phase: Phase, parameters: list[nn.Parameter], batches: Iterator[Any]
) -> dict[str, Tensor]:
    """Accumulate a step's gradients, and return this rank's means of the loss and its figures."""
    count, runtime = state.settings.accumulate, state.runtime
    forward: Any = phase if phase.name and runtime.parallel else phase.forward
    only = None
    if phase.name:  # its loss may pass through other phases, which must get no gradients from it
        state.task.phase, only = phase.name, [p for p in parameters if p.requires_grad]
    means: dict[str, Tensor] = {}
    for index, (batch, share) in enumerate(_with_shares(state, batches), start=1):
        phase.called = False
        with nullcontext() if index == count else phase.without_sync():
            try:
                with runtime.autocast():
                    figures = _by_name(state.task.loss(forward, batch), runtime.device)
                figures = {name: value * share for name, value in figures.items()}
                runtime.scaler.scale(figures["loss"]).backward(inputs=only)
            except Exception as error:
                _explain_mismatch(state, error)
                raise
        if forward is phase and not phase.called:
            raise UserError(
                f"loss() did not call `model` in the phase {phase.name}, so DDP cannot sync "
                "gradients; call that argument, not self.model"
            )
        for name, value in figures.items():
            value = value.detach().float().reshape(())
            means[name] = means[name] + value if name in means else value
    return means


def _with_shares(state: TrainState, batches: Iterator[Any]) -> Iterator[tuple[Any, float | Tensor]]:
    """A step's batches, each with the share that it has in this rank's loss."""
    count, task, runtime = state.settings.accumulate, state.task, state.runtime
    first = next(batches)
    drawn = chain([first], islice(batches, count - 1))
    if count * ranks.WORLD_SIZE == 1 or task.batch_weight(first) is None:
        return zip(drawn, repeat(1 / count))
    step = list(drawn)
    given = [_on(runtime.device, torch.as_tensor(task.batch_weight(batch))) for batch in step]
    if any(weight.numel() != 1 for weight in given):
        raise UserError("the task's batch_weight() gave several numbers; give their sum")
    weights = torch.stack([weight.detach().float().reshape(()) for weight in given])
    total = runtime.mean(weights.sum())  # since the ranks' gradients are averaged, not summed
    return zip(step, weights / total.where(total > 0, 1), strict=True)


def _by_name(loss: Any, device: torch.device) -> dict[str, Tensor]:
    if not isinstance(loss, Mapping):
        return {"loss": loss}
    # Sorted, since the ranks' means are taken by position.
    figures = {name: _on(device, torch.as_tensor(loss[name])) for name in sorted(loss)}
    if "loss" not in figures or any(value.numel() != 1 for value in figures.values()):
        shapes = {name: tuple(value.shape) for name, value in figures.items()}
        raise UserError(f"the task's loss() gave {shapes}; give single numbers, one called loss")
    for name in figures.keys() & {"lr", "grad_norm", "skipped"}:
        raise UserError(f"the task's loss() gave {name}, which the trainer logs itself; rename it")
    return figures


def _on(device: torch.device, figure: Tensor) -> Tensor:
    figure = figure.float() if device.type == "mps" else figure  # which has no float64
    return figure.to(device, non_blocking=figure.is_cpu)


def _explain_mismatch(state: TrainState, error: Exception) -> None:
    """Raise a clearer error if the cause is the choice of blocks, or of the model."""
    if state.runtime.parallel == "fsdp" and any(
        sign in str(error) for sign in _SIGNS_OF_WRONG_BLOCKS
    ):
        raise UserError(
            "the model changes a block's input in place, or uses a block's weights outside it "
            f"({describe(error).splitlines()[0]:.100}{last_line(error)}); name other modules in "
            "train.blocks, or none with 'train.blocks=[]'"
        ) from error
    # Memory, the compiler and the ranks have errors of their own types.
    if type(error) in _MISMATCHES and not state.progress.step and not users_line(error):
        raise FirstBatchFailed(f"{describe(error).splitlines()[0]}{last_line(error)}") from error


def gradient_norm(parameters: list[nn.Parameter]) -> Tensor:
    gradients = [grad for p in parameters if (grad := p.grad) is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return whole(torch.linalg.vector_norm(torch.stack(torch_private.foreach_norm(dense))))
