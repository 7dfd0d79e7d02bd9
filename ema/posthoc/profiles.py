"""Fitting one average's profile with those of recorded averages.

Every average is the initial weights plus a share of each later step's change. For the change from
step j to j + 1, an average at step t holds the share `1 - decay(j + 1) * ... * decay(t)`: one minus
its cumulative profile. The fit is least squares on these shares, each weighted by the squared size
of its change (see movement.py). The initial weights hold no share of any change, so they take
whatever makes the coefficients sum to 1.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ema.checks import check_decay
from ema.schedules import Schedule

RAW = math.inf  # the raw weights are a power average with an infinite exponent


class Basis(NamedTuple):
    """Stored weights whose share of change j < step is `1 - (j / step) ** exponent`."""

    step: int
    exponent: float


def shares(schedule: Schedule, step: int) -> Tensor:
    """The share of each change that the schedule's average holds at `step`."""
    decays = torch.from_numpy(np.fromiter(map(schedule, range(step, 0, -1)), float, step))
    if not (valid := (decays >= 0) & (decays <= 1)).all():
        check_decay(float(decays[~valid][0]), "a decay of the schedule")
    return 1 - decays.cumprod(0).flip(0)


def mean_age(held: Tensor) -> float:
    """How many steps old the weights in an average with these shares are, on average."""
    return float((1 - held).sum())


def fit(bases: Sequence[Basis], target: Tensor, sizes: Tensor, noise: Tensor) -> Tensor:
    """The coefficients of the combination of `bases` that is nearest to the shares `target`.

    `sizes` has each step's squared change, and `noise` each basis's squared rounding error.
    """
    sizes = sizes if sizes.any() else torch.ones_like(sizes)  # nothing moved, so any will do
    gram = _gram(bases, sizes)
    # Neighbouring snapshots are nearly equal; the floor keeps the system solvable in float64.
    ridge = noise + 1e-13 * gram.diagonal().max()
    return torch.linalg.solve(gram + ridge.diag(), _overlaps(bases, target * sizes[: len(target)]))


def combined(bases: Sequence[Basis], coefficients: Tensor) -> Tensor:
    """The share of each change that a combination holds."""
    steps, scales, last, members = _groups(bases)

    def of_later_bases(values: Tensor, ends: Tensor) -> Tensor:
        return values.new_zeros(last).index_add_(0, ends - 1, values).flip(0).cumsum(0).flip(0)

    held = of_later_bases(coefficients, steps)
    for exponent, rows in members.items():
        held -= _powers(last, exponent) * of_later_bases((coefficients * scales)[rows], steps[rows])
    return held


def _powers(length: int, exponent: float) -> Tensor:
    return (torch.arange(length, dtype=torch.float64, device="cpu") / length) ** exponent


def _sums(values: Tensor, ends: Tensor) -> Tensor:
    """`values[:end].sum()` for each end."""
    return torch.cat([values.new_zeros(1), values.cumsum(0)])[ends.clamp(max=len(values))]


def _groups(bases: Sequence[Basis]) -> tuple[Tensor, Tensor, int, dict[float, Tensor]]:
    """Steps, scales, the last step, and the members of each finite exponent.

    `(j / step) ** exponent` is `scale * (j / last) ** exponent`, so every sum over j comes from one
    running sum for each exponent, and the cost is steps + snapshots², not their product.
    """
    steps = torch.tensor([basis.step for basis in bases], device="cpu")
    exponents = torch.tensor([b.exponent for b in bases], dtype=torch.float64, device="cpu")
    last = int(steps.max())
    members = {e: exponents == e for e in {basis.exponent for basis in bases} - {RAW}}
    return steps, (last / steps.double()) ** exponents, last, members


def _gram(bases: Sequence[Basis], sizes: Tensor) -> Tensor:
    steps, scales, last, members = _groups(bases)
    common = torch.minimum(steps[:, None], steps[None, :])
    gram = _sums(sizes, common)
    for a, rows in members.items():
        linear = scales[rows, None] * _sums(sizes * _powers(last, a), common[rows])
        gram[rows] -= linear
        gram[:, rows] -= linear.T
        for b, columns in members.items():
            both = rows[:, None] & columns[None, :]
            sums = _sums(sizes * _powers(last, a + b), common[both])
            gram[both] += scales.outer(scales)[both] * sums
    return gram


def _overlaps(bases: Sequence[Basis], target: Tensor) -> Tensor:
    steps, scales, last, members = _groups(bases)
    overlaps = _sums(target, steps)
    for exponent, rows in members.items():
        weighted = _powers(last, exponent)[: len(target)] * target
        overlaps[rows] -= scales[rows] * _sums(weighted, steps[rows])
    return overlaps
