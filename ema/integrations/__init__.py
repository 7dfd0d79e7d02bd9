"""Thin adapters for other training loops. Each module needs its framework installed."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ema.average import Average
from ema.deepspeed_private import at_rest, is_engine
from ema.engine.naming import unwrap
from ema.engine.status import Holding
from ema.engine.steps import after_real_step, innermost, stepper
from ema.registry import create
from ema.sharding import local

_SAMPLE_SIZE = 256


class Follower:
    """An average that updates once for each batch in which some optimizer really stepped."""

    _noted: Sequence[tuple[Tensor, Tensor]] = ()  # each weight, with some of its values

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
        self._model: nn.Module | None = unwrap(model) if is_engine(model) else model
        self.average: Average = (
            create(strategy, model, given[0] if given else None, **options)
            if isinstance(strategy, str)
            else strategy(model, **options)
        )
        self._removers = after_real_steps(given, model, self._note_step)
        self._stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_removers": []}  # a pickled optimizer loses its hooks

    def follows(self, model: nn.Module | None) -> bool:
        return vars(self).get("_model", model) is model  # release 0.1 pickled none

    def let_go(self) -> None:
        """The model has been given other weights. The average can still be read."""
        self._model = None

    def note_weights(self) -> None:
        """The model holds the raw weights that the average belongs to."""
        tensors = (tensor for _, tensor in self.average.named_tensors())
        # Not its buffers, which any call in training mode changes.
        weights = (tensor for tensor in tensors if isinstance(tensor, nn.Parameter))
        self._noted = [(weight, _sample(weight).clone()) for weight in weights]

    def forget_weights(self) -> None:
        self._noted = ()

    def has_trained_weights(self) -> bool:
        """Whether the model holds neither an average nor other weights. A cast is neither."""
        unchanged = all(_equal(_sample(weight), noted) for weight, noted in self._noted)
        return unchanged and self.average._holding is Holding.RAW

    def warn_of_other_weights(self, name: str) -> None:
        """Says that the selected average is not used, unless the user has put one in its place."""
        if self.average._holding is Holding.RAW:
            warnings.warn(
                f"the model has changed since training, so it is used as it is, and not {name}; "
                f"to change that average, first call callback.average.copy_to(name={name!r})",
                stacklevel=3,
            )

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


def after_real_steps(
    optimizers: Iterable[Any], model: nn.Module, action: Callable[[], None]
) -> list[Callable[[], None]]:
    """Each result removes one hook. The batch's end will wait for any wrapper of an optimizer."""
    outer = (stepper(optimizer, model) for optimizer in optimizers)
    return [after_real_step(each if each is model else innermost(each), action) for each in outer]


def _sample(tensor: Tensor) -> Tensor:
    values = local(at_rest(tensor).detach()).reshape(-1)
    return values[:: 1 + len(values) // _SAMPLE_SIZE].cpu()


def _equal(now: Tensor, noted: Tensor) -> bool:
    return now.shape == noted.shape and torch.allclose(
        now, noted.to(now.dtype), rtol=0, atol=0, equal_nan=True
    )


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
