"""A metric that knows its samples, so that a run can tell a gain from noise."""

from typing import Any, Self

import torch
from torch import Tensor


class Measured(float):
    """A metric's value, with a value for each sample that it was measured on.

    `Task.evaluate` may return it in place of a number, and the run then gives an interval for each
    difference. Arithmetic on it gives a plain number, which gets none.

    Args:
        value: the metric.
        *samples: a tensor with one value for each independent sample, in the same order for all
            weights. If the metric is not their mean, give each sample's influence: the metric's
            derivative by that sample's share of the data. Give one tensor for each set of samples.

    Example:
        >>> import torch, tasks
        >>> returns = torch.tensor([10.0, 14.0, 12.0])
        >>> tasks.Measured(returns.mean(), returns)
        12.0
    """

    samples: tuple[Tensor, ...]

    def __new__(cls, value: Any, *samples: Any) -> Self:
        measured = super().__new__(cls, value)
        measured.samples = tuple(torch.as_tensor(s).detach().cpu().double() for s in samples)
        if any(group.ndim != 1 for group in measured.samples):
            raise ValueError("Measured takes one number for each sample, in a flat tensor")
        return measured
