"""The intervals against their closed forms, and how often they cover the truth in simulations."""

import math
from itertools import product

import numpy as np
import pytest
from scipy import stats

from ema.posthoc import intervals
from ema.posthoc.intervals import Difference


def coverage(draw, truth, runs=3000):
    random = np.random.default_rng(0)
    return np.mean([found.low <= truth <= found.high for found in map(draw, [random] * runs)])


def of_means(ours, theirs):
    return intervals.paired(ours.mean() - theirs.mean(), [ours], [theirs])


def paired(ours, theirs):
    """What other tests expect, from scores that they have computed themselves."""
    return pytest.approx(of_means(np.array(ours, float), np.array(theirs, float)), rel=1e-3)


def test_a_mean_without_skew_gets_students_interval():
    theirs = np.random.default_rng(0).normal(size=10)
    ours = theirs + np.array([-5, 5, *[0.1, -0.1] * 4]) + 0.3
    expected = stats.ttest_rel(ours, theirs).confidence_interval()
    assert of_means(ours, theirs)[1:] == pytest.approx(tuple(expected))


@pytest.mark.parametrize("unit", [1, 100])
def test_accuracies_that_never_differ_still_have_an_interval(unit):
    right = unit * (np.arange(50) < 45).astype(float)
    bound = unit * 1.959964**2 / (50 + 1.959964**2)  # the score test's, with no discordant pair
    assert of_means(right, right) == pytest.approx((0, -bound, bound))


@pytest.mark.parametrize(
    ("count", "kind"),
    [*product([3, 6, 20], ["even"]), *product([30, 52, 1000], ["even", "skewed"])],
)
def test_losses_are_covered(count, kind):
    def draw(random):
        hardness, noise = random.exponential(size=count), random.normal(size=count)
        scale = hardness if kind == "skewed" else 1  # as in a classifier, whose hard samples gain
        return of_means(hardness + scale * (0.15 * noise - 0.1), hardness)

    assert 0.93 <= coverage(draw, -0.1) <= 0.97


@pytest.mark.parametrize(
    ("count", "wins", "losses"),
    [(20, 0.25, 0.1), (52, 0.1, 0.05), (52, 0.08, 0.08), (360, 0.02, 0.01), (2000, 0.03, 0.015)],
)
def test_accuracies_are_covered(count, wins, losses):
    def draw(random):
        kind = random.random(count)
        ours = (kind < wins) | (kind > 0.5)
        return of_means(1.0 * ours, 1.0 * ((kind >= wins) & (kind < wins + losses) | (kind > 0.5)))

    assert 0.93 <= coverage(draw, wins - losses) <= 0.97


@pytest.mark.parametrize(
    ("seeds", "of_seed", "of_sample", "residual"),
    [(5, 0.3, 1, 1), (5, 0, 1, 1), (5, 0.02, 2, 0.3), (3, 0.5, 1, 1), (10, 0.1, 0.5, 1)],
)
def test_seeds_and_samples_are_covered(seeds, of_seed, of_sample, residual):
    def draw(random):
        table = of_seed * random.normal(size=(seeds, 1)) + of_sample * random.normal(size=52)
        table += residual * random.normal(size=table.shape)
        return intervals.over_seeds(table.mean(1), [([row], [0 * row]) for row in table])

    assert 0.93 <= coverage(draw, 0, runs=2000) <= 0.97


@pytest.mark.parametrize("ours", [[], [np.ones(1)], [np.ones(4)], [np.array([1, 2, math.inf])]])
def test_there_is_no_interval_without_finite_pairs(ours):
    found = intervals.paired(0.5, ours, [np.arange(3.0)])
    assert math.isnan(found.low) and str(found) == "+0.5"
    assert "cannot be told from noise" in intervals.sentence("a", "b", "loss", found, "min")


@pytest.mark.parametrize(
    ("difference", "direction", "words"),
    [
        ((2, 1, 3), "max", "a is better than b"),
        ((2, 1, 3), "min", "a is worse than b"),
        ((-2, -3, -1), "max", "a is worse than b"),
        ((2, -1, 5), "max", "too close to tell with this much test data"),
    ],
)
def test_the_verdict(difference, direction, words):
    assert words in intervals.sentence("a", "b", "score", Difference(*difference), direction)
