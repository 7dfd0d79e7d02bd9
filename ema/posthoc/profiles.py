"""Fitting one average's profile with those of recorded averages.

Every average is the initial weights plus a share of each later step's change. For the change from
step j to j + 1, an average at step t holds the share `1 - decay(j + 1) * ... * decay(t)`: one minus
its cumulative profile. Weights move like a random walk, so the squared distance between two
averages is proportional to the sum over j of the squared difference of these shares. The initial
weights hold no share of any change, so they take whatever makes the coefficients sum to 1.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ema.checks import check_decay
from ema.schedules import Schedule

RAW = math.inf  # the raw weights are a power average with an infinite exponent


class Basis(NamedTuple):
    """Stored weights whose share of change j < step is `1 - (j / step) ** exponent`."""

    step: int
    exponent: float


class Fit(NamedTuple):
    coefficients: list[float]
    error: float


def fit(
    bases: Sequence[Basis], schedule: Schedule, step: int, noise: Sequence[float] | None = None
) -> Fit:
    """The combination of `bases` that is nearest to `schedule`'s average at `step`.

    `noise` is each basis's squared rounding error, in units of one step's squared change.
    """
    target = _shares(schedule, step)
    gram, overlaps = _gram(tuple(bases)), _overlaps(bases, target)
    rounding = torch.tensor(noise or [0.0] * len(bases), dtype=torch.float64, device="cpu")
    # Neighbouring snapshots are nearly equal; the floor keeps the system solvable in float64.
    ridge = rounding + 1e-13 * gram.diagonal().max()
    x = torch.linalg.solve(gram + ridge.diag(), overlaps)
    residual = _residual(bases, x, target) + float(rounding @ x.square())
    raw_gap = float((1 - target).square().sum())
    if raw_gap < 1e-9:  # the target is the raw weights themselves
        return Fit(x.tolist(), 0.0 if residual < 1e-3 else math.inf)
    return Fit(x.tolist(), math.sqrt(residual / raw_gap))


def gap(step: int, first: float, second: float) -> float:
    """The squared distance between two power averages at one step, in squared steps."""
    return float((_powers(step, first) - _powers(step, second)).square().sum())


def mean_age(schedule: Schedule, step: int) -> float:
    """How many steps old the weights in an average are, on average."""
    return float((1 - _shares(schedule, step)).sum())


def _shares(schedule: Schedule, step: int) -> Tensor:
    decays = torch.tensor(
        [schedule(n) for n in range(step, 0, -1)], dtype=torch.float64, device="cpu"
    )
    if not (valid := (decays >= 0) & (decays <= 1)).all():
        check_decay(float(decays[~valid][0]), "a decay of the schedule")
    return 1 - decays.cumprod(0).flip(0)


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


@lru_cache(maxsize=1)
def _gram(bases: tuple[Basis, ...]) -> Tensor:
    steps, scales, last, members = _groups(bases)
    common = torch.minimum(steps[:, None], steps[None, :])
    gram = common.double()
    for a, rows in members.items():
        linear = scales[rows, None] * _sums(_powers(last, a), common[rows])
        gram[rows] -= linear
        gram[:, rows] -= linear.T
        for b, columns in members.items():
            both = rows[:, None] & columns[None, :]
            gram[both] += scales.outer(scales)[both] * _sums(_powers(last, a + b), common[both])
    return gram


def _overlaps(bases: Sequence[Basis], target: Tensor) -> Tensor:
    steps, scales, last, members = _groups(bases)
    overlaps = _sums(target, steps)
    for exponent, rows in members.items():
        weighted = _powers(last, exponent)[: len(target)] * target
        overlaps[rows] -= scales[rows] * _sums(weighted, steps[rows])
    return overlaps


def _residual(bases: Sequence[Basis], x: Tensor, target: Tensor) -> float:
    """Summed directly: from the Gram matrix, a small residual would be lost to cancellation."""
    steps, scales, last, members = _groups(bases)

    def of_later_bases(values: Tensor, ends: Tensor) -> Tensor:
        return x.new_zeros(last).index_add_(0, ends - 1, values).flip(0).cumsum(0).flip(0)

    shares = of_later_bases(x, steps)
    for exponent, rows in members.items():
        shares -= _powers(last, exponent) * of_later_bases((x * scales)[rows], steps[rows])
    shares[: len(target)] -= target
    return float(shares.square().sum())
