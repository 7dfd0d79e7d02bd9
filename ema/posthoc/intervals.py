"""Whether a gain is real: the 95% interval of a difference, paired over the samples.

A score comes with one or more independent groups of values, one for each sample. The score's error
is the sum of the errors of those groups' means. For a plain mean the one group is the samples' own
scores; for any other statistic it has their influence on it (the delta method).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Samples = Sequence[NDArray[np.float64]]

_Z = 1.959964  # the normal distribution's 97.5% quantile


class Difference(NamedTuple):
    """One score minus another, with its 95% interval. That is NaN if it cannot be known.

    Example:
        >>> print(Difference(-0.044, -0.051, -0.037))
        -0.044 (-0.051 to -0.037)
    """

    mean: float
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        known = "" if math.isnan(self.low) else f" ({self.low:+.3g} to {self.high:+.3g})"
        return f"{self.mean:+.3g}{known}"


def paired(mean: float, ours: Samples, theirs: Samples) -> Difference:
    """The interval around `mean`, which is our score minus theirs on the same samples."""
    sizes = [len(group) for group in ours]
    if min(sizes, default=0) < 2 or sizes != [len(group) for group in theirs]:
        return Difference(mean)
    if not np.isfinite(everything := np.concatenate([*ours, *theirs])).all():
        return Difference(mean)
    outcomes = np.unique(everything)
    if len(ours) == 1 and (np.isin(outcomes, (0, 1)).all() or np.isin(outcomes, (0, 100)).all()):
        unit = max(1.0, float(outcomes[-1]))
        wins, losses = int((ours[0] > theirs[0]).sum()), int((ours[0] < theirs[0]).sum())
        low, high = -_upper_bound(losses, wins, sizes[0]), _upper_bound(wins, losses, sizes[0])
        return Difference(mean, unit * low, unit * high)
    margin = math.hypot(*(_margin(a - b) for a, b in zip(ours, theirs, strict=True)))
    return Difference(mean, mean - margin, mean + margin)


def over_seeds(means: Sequence[float], pairs: Sequence[tuple[Samples, Samples]]) -> Difference:
    """The mean of several seeds' differences, with the noise of both the seeds and the samples.

    A difference is the sum of the seed's effect, the sample's effect and a residual. The samples'
    interval, of the mean over the seeds, covers the last two. The spread of the seeds' means covers
    the first and the last, so the residual's share is taken out of it. Without `pairs`, which must
    all be of the same samples, only the seeds' noise is known.
    """
    count, mean = len(means), float(np.mean(means))
    if count == 1:
        return paired(mean, *pairs[0]) if pairs else Difference(mean)
    of_seeds, of_samples = float(np.var(means, ddof=1)) / count, []
    by_group = zip(*(zip(*pair, strict=True) for pair in pairs), strict=True)
    for group in by_group:
        table = np.stack([ours - theirs for ours, theirs in group])  # seeds by samples
        if (size := table.shape[1]) > 1:
            residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
            of_seeds -= float((residuals**2).sum()) / ((count - 1) * (size - 1) * table.size)
            of_samples.append(_margin(table.mean(0)))
    margin = math.hypot(_t(count - 1) * math.sqrt(max(of_seeds, 0.0)), *of_samples)
    return Difference(mean, mean - margin, mean + margin)


def verdict(difference: Difference, direction: str) -> str | None:
    """None if there is no interval, or else "better", "worse" or "too close to tell".

    >>> verdict(Difference(-2, -3, -1), "min"), verdict(Difference(-2, -5, 1), "min")
    ('better', 'too close to tell')
    """
    if math.isnan(difference.low):
        return None
    if difference.low <= 0 <= difference.high:
        return "too close to tell"
    return "better" if (difference.mean < 0) == (direction == "min") else "worse"


def sentence(
    ours: str, theirs: str, metric: str, difference: Difference, direction: str, data: str = "test"
) -> str:
    """The verdict in words. `data` is what the scores were measured on.

    >>> print(sentence("ema", "raw", "loss", Difference(-0.2, -0.3, -0.1), "min"))
    ema is better than raw: test loss -0.2 (95% interval -0.3 to -0.1).
    """
    figures = f"{data} {metric} {difference.mean:+.3g}"
    if (found := verdict(difference, direction)) is None:
        reason = "without a score for each sample, that cannot be told from noise"
        return f"{ours} differs from {theirs} by {figures}; {reason}."
    figures += f" (95% interval {difference.low:+.3g} to {difference.high:+.3g})"
    if found in ("better", "worse"):
        return f"{ours} is {found} than {theirs}: {figures}."
    return f"{ours} and {theirs} are {found} with this much {data} data: {figures}."


def _margin(differences: NDArray[np.float64]) -> float:
    """Half the width of Student's interval, and more if the differences are skewed.

    A few samples often hold most of a gain in loss. The widening is the next term of the Edgeworth
    expansion of |t|, which a symmetric bootstrap would estimate (Hall, JRSS B 50, 1988).
    """
    count, spread = len(differences), float(differences.std())
    if not spread > 0:
        return spread
    standard = (differences - differences.mean()) / spread
    skew, kurtosis = float((standard**3).mean()), float((standard**4).mean()) - 3
    if count > 2:  # a small sample understates it
        skew *= math.sqrt(count * (count - 1)) / (count - 2)
    term = _Z * (skew**2 * (_Z**4 + 2 * _Z**2 - 3) / 18 - kurtosis * (_Z**2 - 3) / 12)
    return (_t(count - 1) + max(term, 0.0) / count) * spread / math.sqrt(count - 1)


def _t(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # here, so that `import ema` stays quick

    return float(stdtrit(degrees_of_freedom, 0.975))


def _upper_bound(wins: int, losses: int, count: int) -> float:
    """Of a difference of paired proportions, by the score test of Tango (Stat. Med. 17, 1998).

    Two accuracies differ on few samples, and Student's interval is then far too narrow.
    """

    def is_too_high(delta: float) -> bool:
        # The likeliest share of losses, if the difference is delta, solves a quadratic.
        linear = (2 * count - wins + losses) * delta - wins - losses
        discriminant = linear**2 + 8 * count * losses * delta * (1 - delta)
        share = (math.sqrt(max(discriminant, 0.0)) - linear) / (4 * count)
        variance = count * (2 * share + delta * (1 - delta))
        return (count * delta - wins + losses) ** 2 > _Z**2 * variance

    low, high = (wins - losses) / count, 1.0
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if is_too_high(middle) else (middle, high)
    return high
