"""The one training loop."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grads_with_norm_

from ema.engine.sharding import whole
from trainer.errors import UserError
from trainer.train.journal import Journal
from trainer.train.signals import StopRequests
from trainer.train.state import Training


def train(run: Training, journal: Journal, batches: Iterator[Any], stops: StopRequests) -> None:
    """Train to `train.steps`. A checkpoint comes before its step's logs, which a resume redoes."""
    settings, tally = run.config.train, run.tally
    guard = BufferGuard(run.model)
    while True:
        done = tally.step >= settings.steps
        stop = run.runtime.highest(max(stops.pending, default=0))
        if done or stop or tally.step % run.config.checkpoint.every == 0:
            journal.checkpoint()
        if stop:
            stops.honour(stop)
        if tally.step and tally.step % settings.log_every == 0:
            journal.log_training()
        if done or (tally.step and tally.step % settings.eval_every == 0):
            journal.evaluate(final=done)
        if done:
            return

        switch_every = run.config.ema.switch_every
        if run.averages and switch_every and tally.step and tally.step % switch_every == 0:
            run.averages.copy_to()
        while not take_step(run, batches, guard):
            tally.skipped += 1
            if tally.failures_in_a_row >= settings.max_skips:
                raise UserError(
                    f"the loss or gradient was not finite {tally.failures_in_a_row} times in a row "
                    f"after step {tally.step}; lower optimizer.lr or check the data"
                )
        tally.step += 1
        run.lr_schedule.step()
        for follower in run.followers.values():
            follower.update()
        journal.progress.reach(tally.step)


def take_step(run: Training, batches: Iterator[Any], guard: "BufferGuard") -> bool:
    """One optimizer step. If anything in it is not finite, nothing changes and this is False."""
    settings, runtime, scaler, tally = run.config.train, run.runtime, run.runtime.scaler, run.tally
    guard.keep()
    losses = []
    for index in range(1, settings.accumulate + 1):
        batch = next(batches)
        with runtime.accumulating(last=index == settings.accumulate):
            with runtime.autocast():
                loss = run.task.loss(run.forward, batch)
            loss = loss / settings.accumulate if settings.accumulate > 1 else loss
            scaler.scale(loss).backward()
        losses.append(loss.detach().float())

    scaler.unscale_(run.optimizer)
    parameters = [p for group in run.optimizer.param_groups for p in group["params"]]
    norm = gradient_norm(parameters)
    figures = [float(runtime.mean(sum(losses[1:], losses[0]))), float(norm)]
    finite = all(map(math.isfinite, figures))
    if finite:
        if settings.clip:
            clip_grads_with_norm_(parameters, settings.clip, norm)
        runtime.share_statistics()
        run.optimizer.step()
        tally.unlogged.append(figures)
        tally.failures_in_a_row = 0
    else:
        guard.put_back()
        # Under fp16, overflowing gradients are how the scaler finds its scale.
        tally.failures_in_a_row += not (math.isfinite(figures[0]) and scaler.get_scale() > 1)
    scaler.update()
    run.optimizer.zero_grad()
    return finite


def gradient_norm(parameters: list[torch.Tensor]) -> torch.Tensor:
    # torch's get_total_norm takes three times as long, which a small model's step would feel.
    gradients = [grad for p in parameters if (grad := p.grad) is not None]
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return whole(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense))))


class BufferGuard:
    """A non-finite forward pass would stay in BatchNorm's statistics for good."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables = [module._buffers for module in model.modules() if module._buffers]

    def keep(self) -> None:
        self._kept = [
            (table, key, buffer, buffer.data.clone())
            for table in self._tables
            for key, buffer in table.items()
            if buffer is not None and not torch.nn.parameter.is_lazy(buffer)
        ]

    def put_back(self) -> None:
        for table, key, buffer, value in self._kept:
            buffer.data, table[key] = value, buffer
