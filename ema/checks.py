"""Argument checks, each raising a `ValueError` that names the value and the fix."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import Tensor


class ShapeError(ValueError):
    """A file's tensor has another shape than the model's.

    Attributes:
        name: the model's name for it.
        shape: the shape that the file has.
    """

    def __init__(self, message: str, name: str = "", shape: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.name, self.shape = name, shape


def is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, Real) and not isinstance(value, bool)


def check_decay(value: Any, what: str = "decay") -> float:
    if not is_number(value) or not 0 <= value <= 1:
        raise ValueError(f"{what} is {value!r}; use a number from 0 to 1, such as 0.999")
    return float(value)


def check_positive(value: Any, what: str) -> float:
    if not is_number(value) or not 0 < value < math.inf:
        raise ValueError(f"{what} is {value!r}; use a finite number above 0")
    return float(value)


def check_count(value: Any, what: str, least: int) -> int:
    if not is_number(value) or not least <= value < math.inf or value != int(value):
        raise ValueError(f"{what} is {value!r}; use a whole number, {least} or more")
    return int(value)


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message.

    >>> some("abcd", most=2)
    'a, b and 2 more'
    """
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
