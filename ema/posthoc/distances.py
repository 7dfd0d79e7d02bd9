"""Measuring on a recording how far the weights moved, and how much its files were rounded.

A power average with the exponent e is at step t the sum of the weights w(j) for j <= t, each times
`(j / t) ** e - ((j - 1) / t) ** e`. Of the average A(s) at an earlier step it therefore keeps the
share k = (s / t) ** e, and the rest is a mean M of the steps between them:

    A(t) = k A(s) + (1 - k) M,   so   M = A(s) + g (A(t) - A(s)),   with the gain g = 1 / (1 - k).

The distances between neighbouring means give the size of the steps (see movement.py).
"""

from itertools import pairwise

import torch
from torch import Tensor

from ema.posthoc import movement
from ema.posthoc.snapshots import RECORDED, Recording, is_unchanged
from ema.posthoc.weighted_sum import squared_norm, widened

# The last recording's measures, by its files and their times: a search rebuilds many averages.
_measured: dict[object, tuple[Tensor, float]] = {}


def measure(recording: Recording) -> tuple[Tensor, float]:
    """Each step's squared change, as `step_sizes` gives it, and a snapshot's squared rounding."""
    files = recording.initial, *recording.snapshots, recording.raw
    key = tuple((file.path.absolute(), file.path.stat().st_mtime_ns) for file in files)
    if (found := _measured.get(key)) is None:
        _measured.clear()
        found = _measured[key] = _measure(recording)
    return found


def to_raw(recording: Recording, weights: dict[str, Tensor], step: int) -> float | None:
    """The squared distance to the raw weights of that step, if the recording has them."""
    if step != recording.raw.step:
        return None
    raw = recording.raw.weights
    names = [name for name in raw if name in recording.start]
    return sum(_finite_norm(widened(raw[name].load()) - weights[name]) for name in names)


def _measure(recording: Recording) -> tuple[Tensor, float]:
    label, schedule = next(iter(RECORDED.items()))
    exponent = schedule.gamma + 1
    initial = {name: tensor.load() for name, tensor in recording.start.items()}
    averages, means = dict(initial), dict(initial)
    points, moved, gains = [movement.Point(0)], [], [1.0]
    for snapshot in recording.snapshots:
        start, step = points[-1].end, snapshot.step
        gain, distance, rounding = 1 / (1 - (start / step) ** exponent), 0.0, 0.0
        for name, tensor in snapshot.group(label).items():
            if name not in initial or is_unchanged(value := tensor.load(), initial[name]):
                continue
            mean = widened(averages[name]).lerp(widened(value), gain)  # M
            distance += _finite_norm(mean - means[name])
            averages[name], means[name] = value, mean
            # An even error within half a unit u in the last place has the variance u² / 12, and
            # u² is on average about (eps * value)² / 2.
            rounding += _finite_norm(widened(value)) * torch.finfo(value.dtype).eps ** 2 / 24
        between = torch.arange(start, step, dtype=torch.float64, device="cpu")
        # M holds all of each change before `start`, and g times A(t)'s share of each later one.
        points.append(movement.Point(start, gain * (1 - (between / step) ** exponent)))
        moved.append(distance)
        gains.append(gain)
    # Two means with the gains a and b differ by b A(t) - (a + b - 1) A(s) + (a - 1) A(r), so their
    # distance has the rounding of three snapshots in it.
    noise = [rounding * (b**2 + (a + b - 1) ** 2 + (a - 1) ** 2) for a, b in pairwise(gains)]
    # The mean of a single step is the raw weights, and the same point twice tells nothing.
    if recording.raw.step >= recording.last.step and recording.raw.step > start + 1:
        points.append(movement.Point(recording.raw.step))
        moved.append(to_raw(recording, means, recording.raw.step) or 0.0)
        noise.append(rounding * (gain**2 + (gain - 1) ** 2))
    # The noise is only an estimate, so at least a tenth of each distance stays.
    distances = [max(whole - part, whole / 10) for whole, part in zip(moved, noise, strict=True)]
    return movement.step_sizes(points, distances, points[-1].end), rounding


def _finite_norm(tensor: Tensor) -> float:
    """A buffer may hold NaN or infinities, which say nothing of how far the weights moved."""
    return squared_norm(tensor.nan_to_num(0, 0, 0))
