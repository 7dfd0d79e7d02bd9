"""Pooling updates that are too small for float32.

An update rounds away when `rate * |weights - average|` is under half of float32's spacing, at most
6e-8 of the weight. So smaller rates than 1e-4 wait, and are applied together, as `every` does. An
average then keeps moving until it is within 0.06% of the weights.
"""

import math

import torch

LEAST_RATE = 0.999e-4  # a little under 1e-4, so that a decay of 0.9999 is never pooled
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def needs_pooling(dtype: torch.dtype) -> bool:
    return dtype not in (torch.float64, torch.complex128)


def must_wait(decay: float, pending: float, step: int) -> bool:
    """Whether update `step` is put off. `pending` is the product of the decays not yet applied."""
    if 1 - decay >= LEAST_RATE:
        return False
    # Pools of one length would always meet the same phase of weights that move in a cycle, as
    # under Lookahead. The length depends on the step alone, so ranks and resumed runs agree.
    stretch = 1 + step * _GOLDEN_RATIO % 1
    return 1 - pending < LEAST_RATE * stretch
