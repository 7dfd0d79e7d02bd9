"""Building a model that will be sharded, so that only rank 0 holds all of it."""

import gc
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tasks import randomness
from trainer import console, ranks

T = TypeVar("T", bound=tuple[Any, ...])


def build_once(build: Callable[[], T]) -> T:
    """What `build` gives, first of which is the model: on the meta device, except on rank 0.

    A builder may not allow that. Then each rank builds a whole model, and the user is told.
    """
    start, built = randomness.get_states(), []

    def attempt() -> Any:
        if ranks.IS_MAIN:
            built.append(build())
            return _layout(built[0][0])
        try:
            built.append(_on_meta(build))
        except Exception as error:  # if it is the user's, the real build below reports it
            return str(error).strip().partition("\n")[0] or type(error).__name__
        return _layout(built[0][0])

    def again() -> None:
        if not ranks.IS_MAIN:
            randomness.set_states(start)
            built.append(build())

    real, *others = ranks.on_all(attempt)
    if problems := [other for other in others if other != real]:
        why = problems[0] if isinstance(problems[0], str) else "it has other weights there"
        console.warn(
            f"each rank builds the whole model, which fails on the meta device: {why:.120}"
        )
        ranks.on_all(again)
    return built[-1]


def _on_meta(build: Callable[[], T]) -> T:
    earlier = _meta_tensors()
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        built = build()
    model = built[0]
    filled = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
    if _meta_tensors().keys() - earlier.keys() - filled:
        raise ValueError("it keeps a tensor that is neither a parameter nor a buffer")
    return built


def _meta_tensors() -> dict[int, Tensor]:
    """Wherever they are kept: in an attribute, a list or a closure."""
    gc.collect()
    return {id(o): o for o in gc.get_objects() if issubclass(type(o), Tensor) and o.is_meta}


def _layout(model: nn.Module) -> list[Any]:
    tensors = chain(model.named_parameters(), model.named_buffers())
    return [(name, type(t).__name__, t.shape, t.dtype, t.requires_grad) for name, t in tensors]
