"""How much of each checkpoint an average takes. All lists are oldest first."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ema.checks import is_number

# The learning rate, as a share of its peak, when a share x of the decay is done.
RATES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "sqrt": lambda x: 1 - math.sqrt(x),
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
}


def of_profile(target: Tensor, steps: Sequence[int]) -> list[float]:
    """The coefficients for the average with the shares `target` (see profiles.py).

    The weights are taken to move in a straight line from each checkpoint to the next, so the
    change between two gets the mean share of its steps. What lies before the first goes to it.
    """
    return _of_shares([float(target[start:end].mean()) for start, end in pairwise(steps)])


def of_annealing(shape: str, steps: Sequence[int]) -> list[float]:
    """Each change is scaled as a decaying rate would have scaled it (WSM, arXiv 2507.17634).

    >>> of_annealing("linear", [10, 20, 30, 40])
    [0.25, 0.25, 0.25, 0.25]
    """
    if shape not in RATES:
        raise ValueError(f"anneal is {shape!r}; use one of {', '.join(RATES)}")
    spacing = (steps[-1] - steps[0]) / max(1, len(steps) - 1)
    start, length = steps[0] - spacing / 2, spacing * len(steps)
    return _of_shares([RATES[shape](((a + b) / 2 - start) / length) for a, b in pairwise(steps)])


def normalised(given: Sequence[Any]) -> list[float]:
    """
    >>> normalised([1, 3])
    [0.25, 0.75]
    """
    if not all(is_number(value) and math.isfinite(value) for value in given):
        raise ValueError(f"the coefficients are {list(given)}; give finite numbers")
    if not (total := math.fsum(given)) > 1e-9 * max(map(abs, given)):
        raise ValueError(f"the coefficients sum to {total:.3g}; give some whose sum is above 0")
    return [float(value) / total for value in given]


def shares(coefficients: Sequence[float], steps: Sequence[int]) -> Tensor:
    """The share of each step's change that the combination holds."""
    of_later = torch.tensor(coefficients[::-1], dtype=torch.float64, device="cpu").cumsum(0).flip(0)
    return of_later.repeat_interleave(torch.tensor([0, *steps], device="cpu").diff())


def _of_shares(of_changes: list[float]) -> list[float]:
    """A checkpoint's coefficient is the share of the change before it less that of the next."""
    return [before - after for before, after in pairwise([1.0, *of_changes, 0.0])]
