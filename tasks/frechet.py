"""The Fréchet distance between two sets of points, each taken for a Gaussian."""

import math

import torch
from torch import Tensor

from tasks.measured import Measured


def frechet(first: Tensor, second: Tensor) -> Measured:
    """The squared distance, with each point's influence on it. A row is a point.

    >>> points = torch.tensor([[0.0], [2.0]], dtype=torch.float64)
    >>> frechet(points, 3 * points)  # the means are 2 apart, and so are the deviations
    8.0
    """
    gap = first.mean(0) - second.mean(0)
    a, b = first - first.mean(0), second - second.mean(0)
    cov_a, cov_b = a.T @ a / len(a), b.T @ b / len(b)
    if not cov_a.isfinite().all():
        return Measured(math.nan)
    shared = torch.linalg.eigvals(cov_a @ cov_b).real.clamp(min=0).sqrt().sum()
    distance = gap.square().sum() + cov_a.trace() + cov_b.trace() - 2 * shared
    return Measured(distance, _influence(a, gap, cov_a, cov_b), _influence(b, -gap, cov_b, cov_a))


def _influence(centred: Tensor, gap: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """The distance's gradient is 2 `gap` by the mean, and 1 - T by the covariance `own`.

    T is the linear map that takes the one Gaussian to the other.
    """
    root = _power(other, 0.5)
    transport = root @ _power(root @ own @ root, -0.5) @ root
    return 2 * centred @ gap + ((centred - centred @ transport) * centred).sum(1)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    """Of a covariance. Directions in which it has no spread stay at zero."""
    values, vectors = torch.linalg.eigh(matrix)
    kept = values > 1e-12 * values.abs().max()
    return (vectors[:, kept] * values[kept] ** exponent) @ vectors[:, kept].T
