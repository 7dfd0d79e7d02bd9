"""How far the weights moved at each step, and the error of a rebuilt average that follows from it.

Let d(j) be the change of the weights from step j to j + 1. Every average is the initial weights
plus a share of each change, so two averages with the shares a and b differ by the sum of
(a(j) - b(j)) d(j). The changes are taken to be uncorrelated, as in a random walk. The cross terms
of the square then vanish, and with v(j) = |d(j)|²:

    squared distance(a, b) = sum over j of v(j) (a(j) - b(j))²                                (1)

Saved weights have known shares, so each measured distance between two of them is one equation (1)
for v. `step_sizes` finds a smooth v that meets them all. With that v, for a target t, the
combination h that stands for it, and the raw weights, whose shares are all 1:

    error² = (squared distance(t, h) + squared rounding) / squared distance(t, 1)             (2)
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_ERROR = 0.1
"""Above this predicted error, rebuilt weights do not stand for their schedule."""


class Point(NamedTuple):
    """Saved weights, by their shares: 1 for the changes before `start`, then `shares`, then 0."""

    start: int
    shares: Tensor = torch.zeros(0, dtype=torch.float64, device="cpu")

    @property
    def end(self) -> int:
        return self.start + len(self.shares)


def step_sizes(points: Sequence[Point], distances: Sequence[float], length: int) -> Tensor:
    """v(j) for j < `length`, from the squared distance between each point and the next.

    There are two rows, since the distances cannot tell a rate that has dropped from one that is
    still falling. The first ends level, and the second falls on.
    """
    if not (largest := max(distances, default=0.0)):
        return torch.zeros(2, length, dtype=torch.float64, device="cpu")
    steps = np.arange(max(length, points[-1].end), dtype=float)
    # For each pair of neighbours, the steps in which their shares differ, and (a - b)² there.
    gaps = [(slice(a.start, b.end), _difference(a, b) ** 2) for a, b in pairwise(points)]
    centres = np.array([np.average(steps[span], weights=gap) for span, gap in gaps])
    measured = np.maximum(distances, 1e-12 * largest)

    def curve(falls_on: bool) -> np.ndarray:
        knots = measured / [gap.sum() for _, gap in gaps]  # (1), if v is constant over a gap
        if any(len(point.shares) for point in points):
            # The gaps between averages overlap, which blurs a sudden change of v. So scale each
            # knot a few times by the measured distance over the one that (1) gives.
            for _ in range(3):
                sizes = _through(centres, knots, steps, falls_on)
                knots *= measured / [gap @ sizes[span] for span, gap in gaps]
        return _through(centres, knots, steps, falls_on)

    sizes = np.stack([curve(False), curve(True)])
    if points[0].start:  # nothing was measured before it; take v to fall as 1 / step until then
        sizes *= np.maximum(1, centres[0] / (steps + 1))
    return torch.from_numpy(sizes[:, :length])


def predicted_error(
    sizes: Tensor, target: Tensor, held: Tensor, rounding: float, to_raw: float | None
) -> float:
    """The distance from a combination to its target, over the raw weights' distance to the target.

    Args:
        sizes: rows of v, for as many steps as `held` has. The worst of them counts.
        target: the target's share of each change, up to the step of its raw weights.
        held: the combination's share of each change.
        rounding: the combination's squared rounding error.
        to_raw: its measured squared distance to those raw weights, if they are at hand.
    """
    if not sizes.any():
        return 0.0
    return max(_error(row, target, held, rounding, to_raw) for row in sizes)


def _error(
    sizes: Tensor, target: Tensor, held: Tensor, rounding: float, to_raw: float | None
) -> float:
    step = len(target)
    # (1) for the target and the combination. The target holds none of the changes after its step.
    missed = sizes[:step] @ (target - held[:step]) ** 2 + sizes[step:] @ held[step:] ** 2
    wrong = float(missed) + rounding  # the numerator of (2)
    lag = float(sizes[:step] @ (1 - target) ** 2)  # its denominator
    if lag < 1e-9 * sizes[step - 1]:  # the target is the raw weights themselves
        return 0.0 if wrong < 1e-3 * sizes[step - 1] else math.inf
    if to_raw and (expected := float(sizes[:step] @ (1 - held[:step]) ** 2)):
        # Real changes are correlated: weights drift, or swing back. So scale the denominator by the
        # combination's measured distance to the raw weights over the one that (1) expects.
        lag = min(lag * to_raw / expected, to_raw + wrong)
    return math.sqrt(wrong / lag)


def _difference(earlier: Point, later: Point) -> np.ndarray:
    """The later point's shares less the earlier one's, from `earlier.start` to `later.end`."""
    between = np.ones(later.start - earlier.end)
    return np.concatenate([1 - earlier.shares.numpy(), between, later.shares.numpy()])


def _through(
    centres: np.ndarray, knots: np.ndarray, steps: np.ndarray, falls_on: bool
) -> np.ndarray:
    """A curve through the knots, straight on a log scale."""
    sizes = np.exp(np.interp(steps, centres, np.log(knots)))
    if falls_on and len(knots) > 1 and knots[-1] < knots[-2]:
        # A step's length, the root of v, keeps falling linearly, as a decaying learning rate does.
        fall = (math.sqrt(knots[-2] / knots[-1]) - 1) / (centres[-1] - centres[-2])
        sizes *= (1 - fall * (steps - centres[-1])).clip(0.002, 1) ** 2
    return sizes
