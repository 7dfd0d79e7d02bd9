"""Building a model that will be sharded, so that only rank 0 holds all of it."""

import gc
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tasks import randomness
from trainer import console
from trainer.parallel import ranks
from trainer.torch_private import base_of

T = TypeVar("T", bound=tuple[Any, ...])
_CachedFunction = type(cache(print))


def build_once(build: Callable[[], T]) -> T:
    """What `build` gives, first of which is the model: on the meta device, except on rank 0.

    A builder may not allow that. Then each rank builds a whole model, and the user is told.
    """
    start, built = randomness.get_states(), []

    def first() -> tuple[list[Any], list[str]]:
        built.append(build())
        return _layout(built[0][0]), list(sys.modules)

    def attempt() -> str | None:
        """Returns what stands in the way."""
        if ranks.IS_MAIN:
            return None
        try:
            built.append(_on_meta(build, modules))
        except Exception as error:  # if it is the user's, the real build reports it
            return str(error).strip().partition("\n")[0] or type(error).__name__
        return None if _layout(built[0][0]) == layout else "it has other weights there"

    def again() -> None:
        if not ranks.IS_MAIN:
            for kept in gc.get_objects():
                if type(kept) is _CachedFunction:  # it may have kept a tensor that has no values
                    kept.cache_clear()
            randomness.set_states(start)
            built.append(build())

    layout, modules = ranks.on_main(first)
    if why := next(filter(None, ranks.on_all(attempt)), None):
        console.warn(
            f"each rank builds the whole model, since it fails on the meta device: {why:.120}"
        )
        ranks.on_all(again)
    return built[-1]


def _on_meta(build: Callable[[], T], modules: list[str]) -> T:
    with warnings.catch_warnings(action="ignore"):
        for name in modules:  # first, or the tensors that they make on import would have no values
            if name not in sys.modules:
                with suppress(Exception):
                    import_module(name)
        earlier, drawn = _meta_tensors(), torch.get_rng_state()
        with torch.device("meta"):
            built = build()
    if not torch.get_rng_state().equal(drawn):  # rank 0 has drawn its weights in between
        raise ValueError("it draws random numbers on the CPU")
    tensors = [*built[0].parameters(), *built[0].buffers()]
    if any(map(weakref.getweakrefs, tensors)):  # such a tensor cannot be given values
        raise ValueError("it keeps weak references to its weights, as recurrent layers do")
    filled = {id(each) for tensor in tensors for each in (tensor, base_of(tensor))}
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
