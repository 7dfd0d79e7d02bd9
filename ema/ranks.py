"""The processes of a distributed run, of which only the first touches files.

Every rank must call a function that shares something. A lone process needs no torch.distributed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def is_first() -> bool:
    return count() == 1 or dist.get_rank() == 0


def gather(own: T) -> list[T]:
    found = [own] * count()
    if len(found) > 1:
        dist.all_gather_object(found, own)
    return found


def on_first(action: Callable[[], T]) -> T:
    """Every rank gets the first one's result or error, so that none waits for ever."""
    if count() == 1:
        return action()
    try:
        own: Any = action() if is_first() else None
    except Exception as error:
        own = error
    if isinstance(outcome := gather(own)[0], Exception):
        raise outcome
    return outcome


def from_first(value: Tensor | None, like: Tensor, device: Any) -> Any:
    """A whole tensor that only the first rank has. It is sent through `device`."""
    if count() == 1:
        return value
    sent = torch.empty(like.shape, dtype=like.dtype, device=device)
    dist.broadcast(sent if value is None else sent.copy_(value), src=0)
    return sent
