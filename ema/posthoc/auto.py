"""The best average of any loop, with one line before it and one after it."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ema import state
from ema.average import Average
from ema.engine.entries import Entry
from ema.engine.steps import after_real_step, innermost, stepper
from ema.posthoc import scoring, selection
from ema.posthoc.auto_recorder import FIRST_SPACING, LIMIT, AutoRecorder
from ema.posthoc.selection import Selection
from ema.posthoc.snapshots import RECORDED
from ema.strategies import OptimizerEMA


class Auto:
    """Records a run at each real step of its optimizer, and finds its best average afterwards.

    It needs neither a decay nor the length of the run. Its state travels in the optimizer's, so
    create it before you load that. With several processes every rank creates it and calls its
    methods, and rank 0 writes.

    Args:
        model: the module that is trained, wrapped or sharded as the loop uses it. Under
            DeepSpeed it is the engine.
        optimizer: its optimizer, or a wrapper of it such as Accelerate's.
        folder: where the snapshots go. It holds one run.
        snapshot_every: the steps between the first snapshots. This doubles as the run grows.
        limit: the most snapshots to keep, each of which is two copies of the trainable weights.
        dtype: the snapshots' type on disk; float16 or bfloat16 halves them.
        device: where the two averages in memory live; by default with their weights.

    Example:
        >>> import tempfile, torch, ema
        >>> model = torch.nn.Linear(1, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     auto = ema.Auto(model, optimizer, folder)
        ...     for step in range(1, 101):
        ...         _ = torch.nn.init.constant_(model.bias, step)
        ...         optimizer.step()
        ...     result = auto.select(lambda model: abs(model.bias.item() - 50.5))
        >>> result.name, result.step, round(model.bias.item(), 1)
        ('mean', 100, 50.5)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        folder: str | os.PathLike[str],
        *,
        snapshot_every: int = FIRST_SPACING,
        limit: int = LIMIT,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
    ) -> None:
        optimizer = stepper(optimizer, model)
        self._model, self._optimizer = model, innermost(optimizer)
        options: dict[str, Any] = {"dtype": dtype, "device": device, "optimizer": optimizer}
        with ExitStack() as hooks:  # they run in this order, with the averages' update in between
            hooks.callback(after_real_step(optimizer, self._begin))
            self._recorder = _InOptimizer(model, folder, snapshot_every, limit, **options)
            hooks.callback(self._recorder.detach)
            hooks.callback(after_real_step(optimizer, self._recorder.update))
            self._hooks = hooks.pop_all()

    @property
    def step(self) -> int:
        """The number of optimizer steps that are recorded."""
        return self._recorder.step

    def select(
        self,
        score: Callable[[nn.Module], Any],
        test: Callable[[nn.Module], Any] | None = None,
        direction: str = "min",
    ) -> Selection:
        """Score about 30 averages and the raw weights, and leave the best in the model.

        Args:
            score: scores the model on validation data. It returns a number or, for a verdict with
                an interval, a tensor with one for each sample. It runs in eval mode and without
                gradients, each time from the same global random state.
            test: the same on other data, on which the winner is then compared with the raw weights.
            direction: "min" if a lower score is better, and "max" if a higher one is.

        Returns:
            A `Selection`, which prints as a table and a verdict.

        Raises:
            RuntimeError: if the optimizer has not stepped, and the folder holds no snapshots.
        """

        def call(function: Callable[[nn.Module], Any]) -> scoring.Part:
            with scoring.evaluating(self._model):
                return scoring.as_part(function(self._model), direction)

        judge = selection.Judge(partial(call, score), direction, optimizers=[self._optimizer])
        judge.test = partial(call, test) if test else None
        return selection.select(self._recorder, judge)

    def restore(self) -> None:
        """Put the raw weights back after `select`, bit for bit. Training can then go on."""
        self._recorder.restore()

    def snapshot(self) -> None:
        """Record the last steps, in place of `select`, if the folder is to be searched later."""
        if not self._recorder.holds_raw:
            return  # `select` has done it
        self._recorder.begin()
        with scoring.evaluation_weights([self._optimizer]):
            self._recorder.snapshot()

    def detach(self) -> None:
        """Stop recording. The model keeps the weights that it holds, and may be trained on."""
        self._hooks.close()

    def _begin(self) -> None:
        self._recorder.begin()


class _InOptimizer(AutoRecorder):
    _average: "_Recorded"

    def _new_average(self, model: nn.Module, **options: Any) -> Average:
        return _Recorded(self, options.pop("optimizer"), model, RECORDED, **options)

    def detach(self) -> None:
        self._average.detach()


class _Recorded(OptimizerEMA):
    """The two recorded averages, of all that the model trains and of its buffers."""

    def __init__(self, recorder: AutoRecorder, *arguments: Any, **options: Any) -> None:
        self._recorder = recorder
        super().__init__(*arguments, **options)
        self._tracker.settings = replace(self._tracker.settings, buffers="average")

    def _wants(self, entry: Entry) -> bool:
        return not entry.frozen and id(entry.tensor) not in self._live.outside

    def _before_step(self, *arguments: Any) -> None:
        if not self._recorder.holds_raw:
            raise RuntimeError(
                "optimizer.step() while the model holds what select() chose; "
                "call restore() first, or detach() to train on from those weights"
            )
        super()._before_step(*arguments)

    def _prepare_load(self, state_dict: Mapping[str, Any]) -> state.Commit:
        if list(state_dict.get("averages", ())) != self.names:
            raise ValueError(
                "the optimizer's state has other averages; load it before Auto is made"
            )
        commit = super()._prepare_load(state_dict)

        def rewinding() -> state.Progress:
            self._recorder.rewind(state_dict.get("run_id"))
            return commit()

        return rewinding

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"run_id": self._recorder.run_id}

    def _state_in_place(self) -> dict[str, Any]:
        return super()._state_in_place() | {"run_id": self._recorder.run_id}
