"""One optimizer step."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grads_with_norm_

from trainer import torch_private
from trainer.errors import UserError, describe, last_line, users_line
from trainer.train.sharding import whole
from trainer.train.state import TrainState

_MISMATCHES = (TypeError, ValueError, RuntimeError, IndexError, AttributeError, AssertionError)


def take_step(state: TrainState, batches: Iterator[Any], guard: "BufferGuard") -> bool:
    """One optimizer step. If anything in it is not finite, nothing changes and this is False."""
    settings, progress = state.config.train, state.progress
    runtime, scaler = state.runtime, state.runtime.scaler
    guard.save()
    losses = []
    for index in range(1, settings.accumulate + 1):
        batch = next(batches)
        with runtime.accumulating(last=index == settings.accumulate):
            try:
                with runtime.autocast():
                    loss = state.task.loss(state.forward, batch)
                loss = loss / settings.accumulate if settings.accumulate > 1 else loss
                scaler.scale(loss).backward()
            except Exception as error:
                _explain_mismatch(state, error)
                raise
        losses.append(loss.detach().float())

    scaler.unscale_(state.optimizer)
    parameters = [p for group in state.optimizer.param_groups for p in group["params"]]
    norm = gradient_norm(parameters)
    figures = [float(runtime.mean(sum(losses[1:], losses[0]))), float(norm)]
    finite = all(map(math.isfinite, figures))
    if finite:
        if settings.clip:
            clip_grads_with_norm_(parameters, settings.clip, norm)
        runtime.share_statistics()
        state.optimizer.step()
        progress.pending_metrics.append(figures)
        progress.failures_in_a_row = 0
    else:
        guard.restore()
        # Under fp16, overflowing gradients are how the scaler finds its scale.
        progress.failures_in_a_row += not (math.isfinite(figures[0]) and scaler.get_scale() > 1)
    scaler.update()
    state.optimizer.zero_grad()
    return finite


def _explain_mismatch(state: TrainState, error: Exception) -> None:
    """A failure at the first step, outside the user's code, is a model that does not suit."""
    # Memory, the compiler and the ranks have errors of their own types.
    if type(error) in _MISMATCHES and not state.progress.step and not users_line(error):
        raise UserError(
            f"the model {state.config.model['_target_']} fails on the first batch of the task "
            f"{type(state.task).__name__}: {describe(error).splitlines()[0]}{last_line(error)}; "
            "choose a model that suits this task and its data"
        ) from error


def gradient_norm(parameters: list[Tensor]) -> Tensor:
    gradients = [grad for p in parameters if (grad := p.grad) is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return whole(torch.linalg.vector_norm(torch.stack(torch_private.foreach_norm(dense))))


class BufferGuard:
    """A non-finite forward pass would stay in BatchNorm's statistics for good."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = list(filter(None, map(torch_private.buffer_table, model.modules())))

    def save(self) -> None:
        self._saved = [
            (table, key, buffer, buffer.data.clone())
            for table in self._tables
            for key, buffer in table.items()
            if buffer is not None and not nn.parameter.is_lazy(buffer)
        ]

    def restore(self) -> None:
        for table, key, buffer, value in self._saved:
            buffer.data, table[key] = value, buffer
