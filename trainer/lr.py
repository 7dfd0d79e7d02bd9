"""Learning-rate schedules. Any torch scheduler that takes the optimizer first serves too."""

import math

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def constant(optimizer: Optimizer, warmup: int = 0) -> LambdaLR:
    """The optimizer's own rate, after a linear warm-up.

    Args:
        optimizer: what to schedule.
        warmup: the steps over which the rate rises.

    Returns:
        A scheduler to step once for each optimizer step.

    Example:
        >>> import torch
        >>> constant(torch.optim.SGD([torch.zeros(1)], lr=1.0), warmup=4).get_last_lr()
        [0.25]
    """
    _check_warmup(warmup)
    return LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / max(warmup, 1)))


def cosine(optimizer: Optimizer, steps: int, warmup: int = 0, final: float = 0.0) -> LambdaLR:
    """A linear warm-up, then half a cosine down to a final rate.

    Args:
        optimizer: what to schedule.
        steps: the step at which the final rate is reached. It stays there afterwards.
        warmup: the steps over which the rate rises.
        final: the final rate, as a share of the optimizer's.

    Returns:
        A scheduler to step once for each optimizer step.

    Example:
        >>> import torch
        >>> cosine(torch.optim.SGD([torch.zeros(1)], lr=1.0), steps=100, warmup=10).get_last_lr()
        [0.1]
    """
    _check_warmup(warmup)
    _check_final(final)

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        progress = min(1.0, (step - warmup) / max(steps - warmup, 1))
        return final + (1 - final) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)


def wsd(
    optimizer: Optimizer, steps: int, warmup: int = 0, decay_share: float = 0.2, final: float = 0.0
) -> LambdaLR:
    """Warm-up, stable, decay: a linear warm-up, the optimizer's rate, then a line to a final rate.

    Args:
        optimizer: what to schedule.
        steps: the step at which the final rate is reached. It stays there afterwards.
        warmup: the steps over which the rate rises.
        decay_share: the share of the steps over which it falls.
        final: the final rate, as a share of the optimizer's.

    Returns:
        A scheduler to step once for each optimizer step.

    Example:
        >>> import torch
        >>> wsd(torch.optim.SGD([torch.zeros(1)], lr=1.0), steps=100, warmup=10).get_last_lr()
        [0.1]
    """
    _check_warmup(warmup)
    _check_final(final)
    if not 0 < decay_share <= 1:
        raise ValueError(f"decay_share is {decay_share}; use a share of the steps, such as 0.2")

    def factor(step: int) -> float:
        left = max(0, steps - step) / (decay_share * max(steps, 1))
        return min(1.0, (step + 1) / max(warmup, 1), final + (1 - final) * left)

    return LambdaLR(optimizer, factor)


def _check_final(final: float) -> None:
    if not 0 <= final <= 1:
        raise ValueError(f"final is {final}; use a share of the learning rate, from 0 to 1")


def _check_warmup(warmup: int) -> None:
    if warmup < 0:
        raise ValueError(f"warmup is {warmup}; use a number of steps, 0 or more")
