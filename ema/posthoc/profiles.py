"""Fitting one average's profile with those of recorded averages.

Let d(j) be the change of the weights from step j to j + 1. An update multiplies the average's lag
behind the weights by its decay. So at step t an average is the initial weights plus the sum of
a(j) d(j) over j < t, with the shares

    a(j) = 1 - decay(j + 1) * ... * decay(t).                                                 (1)

A power average with the exponent e has decay(n) = (1 - 1 / n) ** e (Karras et al., arXiv
2312.02696, whose gamma is e - 1). Its product telescopes, so a basis that was saved at step s has

    b(j) = 1 - (j / s) ** e  for j < s, and 0 from there on.                                  (2)

With v(j) = |d(j)|² (see movement.py) and each basis's squared rounding error r, the coefficients c
minimise  sum of v(j) (a(j) - sum of c(i) b_i(j))² + sum of r(i) c(i)².  The normal equations are

    (G + diag r) c = o,   G(i, k) = sum of v b_i b_k,   o(i) = sum of v a b_i.                (3)

The initial weights hold no share of any change, so they take what makes the coefficients sum to 1.

Summing over j for each pair of bases would cost steps times bases². But with `last` as the latest
step of all, (j / s) ** e is (last / s) ** e times (j / last) ** e, and only the first factor, the
basis's scale, depends on s. So one running sum for each exponent serves all bases:

    b(j) = 1 - scale * p_e(j),   p_e(j) = (j / last) ** e.                                    (4)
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
    """Saved weights with the shares (2)."""

    step: int
    exponent: float


def shares(schedule: Schedule, step: int) -> Tensor:
    """The share of each change that the schedule's average holds at `step`."""
    decays = torch.from_numpy(np.fromiter(map(schedule, range(step, 0, -1)), float, step))
    if not (valid := (decays >= 0) & (decays <= 1)).all():
        check_decay(float(decays[~valid][0]), "a decay of the schedule")
    return 1 - decays.cumprod(0).flip(0)  # (1)


def mean_age(held: Tensor) -> float:
    """How many steps old the weights in an average with these shares are, on average."""
    return float((1 - held).sum())  # a share 1 - a(j) of the weights is from before change j


def fit(bases: Sequence[Basis], target: Tensor, sizes: Tensor, noise: Tensor) -> Tensor:
    """The coefficients of the combination of `bases` that is nearest to the shares `target`.

    `sizes` has each step's squared change, and `noise` each basis's squared rounding error.
    """
    sizes = sizes if sizes.any() else torch.ones_like(sizes)  # nothing moved, so any will do
    gram = _gram(bases, sizes)
    # Neighbouring snapshots are nearly equal; the floor keeps the system solvable in float64.
    ridge = noise + 1e-13 * gram.diagonal().max()
    overlaps = _overlaps(bases, target * sizes[: len(target)])
    return torch.linalg.solve(gram + ridge.diag(), overlaps)  # (3)


def combined(bases: Sequence[Basis], coefficients: Tensor) -> Tensor:
    """The share of each change that a combination holds: the sum of c(i) b_i(j), by (4)."""
    steps, scales, last, members = _groups(bases)

    def of_later_bases(values: Tensor, ends: Tensor) -> Tensor:
        """For each j, the sum of `values` over the bases that were saved after step j."""
        return values.new_zeros(last).index_add_(0, ends - 1, values).flip(0).cumsum(0).flip(0)

    held = of_later_bases(coefficients, steps)
    for exponent, rows in members.items():
        held -= _powers(last, exponent) * of_later_bases((coefficients * scales)[rows], steps[rows])
    return held


def _powers(length: int, exponent: float) -> Tensor:
    """p_e of (4)."""
    return (torch.arange(length, dtype=torch.float64, device="cpu") / length) ** exponent


def _sums(values: Tensor, ends: Tensor) -> Tensor:
    """`values[:end].sum()` for each end."""
    return torch.cat([values.new_zeros(1), values.cumsum(0)])[ends.clamp(max=len(values))]


def _groups(bases: Sequence[Basis]) -> tuple[Tensor, Tensor, int, dict[float, Tensor]]:
    """The steps, the scales and `last` of (4), and a mask of the bases for each exponent.

    The raw weights are in no mask, since their p_e is 0.
    """
    steps = torch.tensor([basis.step for basis in bases], device="cpu")
    exponents = torch.tensor([b.exponent for b in bases], dtype=torch.float64, device="cpu")
    last = int(steps.max())
    members = {e: exponents == e for e in {basis.exponent for basis in bases} - {RAW}}
    return steps, (last / steps.double()) ** exponents, last, members


def _gram(bases: Sequence[Basis], sizes: Tensor) -> Tensor:
    """G of (3). By (4), b_i b_k = 1 - scale_i p_a - scale_k p_b + scale_i scale_k p_(a + b)."""
    steps, scales, last, members = _groups(bases)
    common = torch.minimum(steps[:, None], steps[None, :])  # where the sum for a pair ends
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
    """o of (3), for a `target` that is already multiplied by v."""
    steps, scales, last, members = _groups(bases)
    overlaps = _sums(target, steps)
    for exponent, rows in members.items():
        weighted = _powers(last, exponent)[: len(target)] * target
        overlaps[rows] -= scales[rows] * _sums(weighted, steps[rows])
    return overlaps
