"""The one training loop."""

from collections.abc import Iterator
from typing import Any

from trainer.errors import Diverged
from trainer.train.monitor import Monitor
from trainer.train.signals import StopRequests
from trainer.train.state import TrainState
from trainer.train.step import BufferGuard, take_step


def train(state: TrainState, monitor: Monitor, batches: Iterator[Any], stops: StopRequests) -> None:
    """Train to `train.steps`, or until an evaluation ends the run.

    A checkpoint is written before its step is logged and evaluated, so a resume does both again.
    """
    settings, progress = state.settings, state.progress
    guard = BufferGuard(state.model)
    turns = [phase for phase in state.phases for _ in range(phase.steps)]
    while True:
        done = progress.step >= settings.steps
        stop = state.runtime.highest(max(stops.pending, default=0))
        if stop or monitor.checkpoint_is_due():
            monitor.checkpoint()
        if stop:
            stops.honour(stop)
        if progress.step and progress.step % settings.log_every == 0:
            monitor.log_training()
        if done or (progress.step and progress.step % settings.eval_every == 0):
            done = monitor.evaluate()
        if done:
            return

        state.averaging.switch_if_due(progress.step)
        for phase in turns:
            while not take_step(state, phase, batches, guard):
                progress.skipped += 1
                if progress.failures_in_a_row >= settings.max_skips:
                    raise Diverged(
                        f"the loss or gradient was not finite {progress.failures_in_a_row} times "
                        f"in a row after step {progress.step}; lower optimizer.lr or check the data"
                    )
        progress.step += 1
        for phase in state.phases:
            phase.lr_schedule.step()
        state.update_averages()
        state.task.step_taken(progress.step)
        if progress.step % settings.log_every == 0:
            figures = state.task.diagnostics().items()
            progress.diagnostics = {n: v.item() if hasattr(v, "item") else v for n, v in figures}
        monitor.bar.update()
