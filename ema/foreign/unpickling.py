"""Loading a torch file whose objects we do not need, and must not run.

torch's `weights_only` loader does the work. Each class or function that it would refuse is replaced
by a stand-in that only keeps what it is given.
"""

import struct
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from ema import torch_private

_NUMPY_CODES = {"f2": "e", "f4": "f", "f8": "d", "i4": "i", "i8": "q", "b1": "?"}


class _PassesForDict(type):
    """torch sets items only where the type equals dict, and any class may be a dict's subclass."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict

    __hash__ = type.__hash__


class StandIn(dict[Any, Any], metaclass=_PassesForDict):
    """An object that was not built, as a dict of its attributes, items and elements."""

    arguments: tuple[Any, ...] = ()
    __class__ = list  # type: ignore[assignment]  # torch appends only to lists
    __hash__ = object.__hash__  # type: ignore[assignment]  # it may be a key, as an enum is

    def __new__(cls, *arguments: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __setstate__(self, state: Any) -> None:
        self.update(state if isinstance(state, dict) else {"state": state})

    def append(self, element: Any) -> None:
        self[len(self)] = element

    def extend(self, elements: Iterable[Any]) -> None:
        self.update(enumerate(elements, len(self)))


def load(path: Path) -> Any:
    """The file's tensors and containers on the CPU, with a `StandIn` for any other object."""
    stand_ins = [(_stand_in(name), name) for name in _globals(path)]
    with torch.serialization.safe_globals([StandIn, *stand_ins]), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _globals(path: Path) -> list[str]:
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # Before torch 1.6 a file was a row of pickles, of which the fourth has the content.
    with path.open("rb") as file:
        return [name for _ in range(4) for name in torch_private.pickled_globals(file)]


def _stand_in(name: str) -> Callable[..., Any]:
    if name == "builtins.getattr":  # gives a nested class or a method, which is then called
        return lambda *_: StandIn
    if name.startswith("numpy.") and name.endswith(".scalar"):
        return _number
    return _PassesForDict(name, (StandIn,), {})


def _number(dtype: Any, data: bytes) -> Any:
    """A numpy scalar as Python's, because it may be the step or the decay."""
    code = _NUMPY_CODES.get(dtype.arguments[0]) if isinstance(dtype, StandIn) else None
    return struct.unpack(f"<{code}", data)[0] if code else StandIn()
