"""Thin adapters for other training loops. Each module needs its framework installed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MethodType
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
        self._model: nn.Module | None = model
        self.average: Average = (
            create(strategy, model, given[0] if given else None, **options)
            if isinstance(strategy, str)
            else strategy(model, **options)
        )
        self._removers = [after_real_step(innermost(each), self._note_step) for each in given]
        self._stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_removers": []}  # a pickled optimizer loses its hooks

    def follows(self, model: nn.Module | None) -> bool:
        return vars(self).get("_model", model) is model  # release 0.1 pickled none

    def let_go(self) -> None:
        """The model has been given other weights. The average can still be read."""
        self._model = None

    def _note_step(self) -> None:
        self._stepped = True

    def end_batch(self) -> None:
        if self._stepped:
            self.average.update()
        self._stepped = False

    def detach(self) -> None:
        for remove in vars(self).get("_removers", ()):
            remove()
        getattr(self.average, "detach", lambda: None)()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], *bound: Any) -> None:
    """From now on `owner.name(...)` calls `wrapper(*bound, the method, ...)`. Once is enough."""
    method = getattr(owner, name)
    while method is not None:
        if isinstance(method, _Wrapped) and method.wrapper == wrapper:
            return
        method = getattr(method, "__wrapped__", None)
    setattr(owner, name, _Wrapped(owner, name, vars(owner).get(name), wrapper, bound))


@dataclass(eq=False, repr=False)
class _Wrapped:
    """Unlike a closure, this can be pickled and copied along with its trainer."""

    owner: Any
    name: str
    earlier: Callable[..., Any] | None  # someone else's wrapper
    wrapper: Callable[..., Any]
    bound: tuple[Any, ...]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.earlier or MethodType(getattr(type(self.owner), self.name), self.owner)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.wrapper(*self.bound, self.__wrapped__, *arguments, **options)
