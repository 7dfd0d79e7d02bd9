"""Metrics that are no plain means: their samples must give intervals that cover the truth."""

import numpy as np
import pytest
import torch

import tasks
from tasks.frechet import frechet
from tasks.language import _for_each_token
from tests.ema.posthoc.test_intervals import coverage
from trainer.train import gains


def difference(ours, theirs):
    return gains.intervals.paired(ours - theirs, gains.samples_of(ours), gains.samples_of(theirs))


def test_whole_chats_are_the_samples():
    def loss(summed, tokens):
        return _for_each_token(*(tasks.Measured(each.mean(), each) for each in (summed, tokens)))

    def draw(random):
        tokens = random.integers(5, 60, size=30).astype(float)
        theirs = tokens * random.uniform(2, 4, size=30)
        ours = theirs + tokens * random.normal(-0.05, 0.1, size=30)  # alike within a chat
        return difference(loss(ours, tokens), loss(theirs, tokens))

    assert 0.93 <= coverage(draw, -0.05, runs=1500) <= 0.97


def test_a_points_influence_is_the_derivative_of_the_frechet_distance():
    first, second = torch.randn(2, 4000, 3, dtype=torch.float64).mul(torch.tensor([1, 2, 3]))
    second = 1.5 * second + 0.3
    whole = frechet(first, second)
    without = frechet(first[1:], second), frechet(first, second[1:])
    for influences, distance in zip(whole.samples, without, strict=True):
        expected = float(influences[0] - influences.mean())
        assert 3999 * (whole - distance) == pytest.approx(expected, rel=0.02, abs=0.02)


@pytest.mark.slow
def test_frechet_distances_are_covered():
    def draw(random):
        noise, real = map(torch.from_numpy, (random.normal(size=(n, 4)) for n in (300, 150)))
        return difference(frechet(1.2 * noise + 0.2, real), frechet(1.4 * noise + 0.3, real))

    truth = 4 * (0.2**2 + 0.2**2) - 4 * (0.4**2 + 0.3**2)
    assert 0.93 <= coverage(draw, truth, runs=2000) <= 0.97


def test_a_collapsed_generator_has_finite_influences():
    found = frechet(torch.ones(9, 4).double(), torch.randn(3, 4).double())
    assert all(np.isfinite(group).all() for group in gains.samples_of(found))
