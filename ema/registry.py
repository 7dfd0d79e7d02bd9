"""Strategies by name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.optim import Optimizer

from ema.average import Average

Factory = TypeVar("Factory", bound=Callable[..., Average])

_REGISTRY: dict[str, Callable[..., Average]] = {}


def register(name: str) -> Callable[[Factory], Factory]:
    """Decorates a class or function, called as `(model, **options)`, to make it a strategy.

    If it has a parameter named `optimizer`, it gets both `model` and `optimizer` by keyword.
    """

    def add(factory: Factory) -> Factory:
        if name in _REGISTRY and _origin(_REGISTRY[name]) != _origin(factory):
            raise ValueError(f"a strategy named {name!r} exists; choose another name")
        _REGISTRY[name] = factory
        return factory

    return add


def _origin(factory: Any) -> tuple[str, str]:
    # Running a notebook's cell again defines the same strategy again.
    return factory.__module__, factory.__qualname__


def create(name: str, model: Any, optimizer: Optimizer | None = None, **options: Any) -> Average:
    """Build the strategy that is registered under `name`."""
    factory = _registered(name)
    if "optimizer" in inspect.signature(factory).parameters:
        return factory(model=model, optimizer=optimizer, **options)
    return factory(model, **options)


@dataclass(frozen=True)
class Capabilities:
    """What a registered strategy can do. A field is None where only building it could tell."""

    options: frozenset[str] | None
    """The keyword options that it takes."""
    trainable_only: bool | None
    """Whether it leaves out frozen parameters and buffers."""


def capabilities(name: str) -> Capabilities:
    """Ask the strategy that is registered under `name` what it can do, without building it."""
    factory = _registered(name)
    parameters = list(inspect.signature(factory).parameters.values())
    options = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    # Ours hand their `**options` to Average. What a user's code does with them cannot be known.
    forwards = any(p.kind == p.VAR_KEYWORD for p in parameters)
    ours = factory.__module__ == "ema.strategies"
    if ours:
        shared = inspect.signature(Average).parameters.values()
        options |= {p.name for p in shared if p.kind == p.KEYWORD_ONLY}
    return Capabilities(
        frozenset(options - {"model", "optimizer"}) if ours or not forwards else None,
        getattr(factory, "trainable_only", None),
    )


def _registered(name: str) -> Callable[..., Average]:
    if name not in _REGISTRY:
        raise ValueError(f"strategy is {name!r}; use one of {', '.join(_REGISTRY)}")
    return _REGISTRY[name]
