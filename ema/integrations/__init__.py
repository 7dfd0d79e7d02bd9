"""Thin adapters for other training loops. Each module needs its framework installed."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ema.average import Average
from ema.engine.steps import after_real_step, innermost
from ema.registry import create


class Follower:
    """An average that updates once for each batch in which some optimizer really stepped."""

    def __init__(
        self,
        strategy: str | Callable[..., Average],
        model: nn.Module,
        optimizers: Iterable[Any],
        options: dict[str, Any],
    ) -> None:
        given = list(optimizers)
        if strategy == "optimizer_state" and len(given) > 1:
            raise ValueError("optimizer_state follows one optimizer; use strategy='state_dict'")
        self.model = model
        self.average: Average = (
            create(strategy, model, given[0] if given else None, **options)
            if isinstance(strategy, str)
            else strategy(model, **options)
        )
        self._removers = [after_real_step(innermost(each), self._note_step) for each in given]
        self._stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_removers": []}  # a pickled optimizer loses its hooks

    def _note_step(self) -> None:
        self._stepped = True

    def end_batch(self) -> None:
        if self._stepped:
            self.average.update()
        self._stepped = False

    def detach(self) -> None:
        for remove in self._removers:
            remove()
        getattr(self.average, "detach", lambda: None)()
