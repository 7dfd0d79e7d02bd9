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
    """Make a class or function a strategy that `create` and the trainer find by name.

    It is called as `(model, **options)` and gives an `Average`. If it has a parameter named
    `optimizer`, it gets both `model` and `optimizer` by keyword.

    Args:
        name: the strategy's name.

    Returns:
        A decorator, which leaves the class or function as it is.

    Raises:
        ValueError: if another strategy has this name.

    Example:
        >>> import torch, ema
        >>> @ema.register("without_biases")
        ... def without_biases(model, **options):
        ...     return ema.StateDictEMA(model, exclude="*bias", **options)
        >>> ema.create("without_biases", torch.nn.Linear(2, 1), decay=0.9)
        StateDictEMA(ema-0.9, step=0)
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
    """Build a strategy by its name.

    Args:
        name: "state_dict", "parameter_list", "optimizer_state", "rollout", or a registered name.
        model: what to average, as that strategy takes it.
        optimizer: passed on only to a strategy that takes one.
        **options: the strategy's options, such as `decay`.

    Returns:
        The strategy's `Average`.

    Raises:
        ValueError: if no strategy has this name.

    Example:
        >>> import torch, ema
        >>> ema.create("parameter_list", torch.nn.Linear(2, 1), decay=[0.9, 0.99])
        ParameterListEMA(ema-0.9, ema-0.99, step=0)
    """
    factory = _registered(name)
    if "optimizer" in inspect.signature(factory).parameters:
        return factory(model=model, optimizer=optimizer, **options)
    return factory(model, **options)


@dataclass(frozen=True)
class Capabilities:
    """What a registered strategy can do. A field is None where only building it could tell.

    Example:
        >>> import ema
        >>> ema.capabilities("parameter_list").trainable_only
        True
    """

    options: frozenset[str] | None
    """The keyword options that it takes."""
    trainable_only: bool | None
    """Whether it leaves out frozen parameters and buffers."""


def capabilities(name: str) -> Capabilities:
    """Ask a strategy what it can do, without building it.

    Args:
        name: the name under which it is registered.

    Returns:
        Its `Capabilities`.

    Raises:
        ValueError: if no strategy has this name.

    Example:
        >>> import ema
        >>> ["sync_every" in ema.capabilities(name).options for name in ("rollout", "state_dict")]
        [True, False]
    """
    factory = _registered(name)
    parameters = list(inspect.signature(factory).parameters.values())
    options = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    # Ours hand their `**options` to Average. What a user's code does with them cannot be known.
    forwards = any(p.kind == p.VAR_KEYWORD for p in parameters)
    ours = inspect.isclass(factory) and factory.__init__.__module__ == "ema.strategies"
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
