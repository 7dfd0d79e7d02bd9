"""Thin adapters for other training loops. Each module needs its framework installed."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ema.average import Average
from ema.engine.steps import after_real_step
from ema.registry import create


class Follower:
    """An average that updates once for each batch in which some optimizer really stepped."""

    def __init__(
        self, strategy: str, model: nn.Module, optimizers: Iterable[Any], options: dict[str, Any]
    ) -> None:
        inner: list[Optimizer] = [getattr(opt, "optimizer", opt) for opt in optimizers]
        if strategy == "optimizer_state" and len(inner) > 1:
            raise ValueError("optimizer_state follows one optimizer; use strategy='state_dict'")
        self.average: Average = create(strategy, model, inner[0] if inner else None, **options)
        self._hooks = [after_real_step(optimizer, self._note_step) for optimizer in inner]
        self._stepped = False

    def _note_step(self) -> None:
        self._stepped = True

    def end_batch(self) -> None:
        if self._stepped:
            self.average.update()
        self._stepped = False

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        getattr(self.average, "detach", lambda: None)()
