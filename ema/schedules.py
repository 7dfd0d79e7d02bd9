"""Decay schedules: pure functions of the update count n = 1, 2, ..."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, TypeAlias

from ema.checks import check_decay, check_positive, is_number

__all__ = ["Schedule", "by_name", "decode", "encode"]

Schedule: TypeAlias = Callable[[int], float]
"""Any function from the update count n = 1, 2, ... to a decay from 0 to 1."""
Decay: TypeAlias = float | Schedule
Decays: TypeAlias = Decay | Sequence[Decay] | Mapping[str, Decay]

MAX_AVERAGES = 64
MAX_SIGMA_REL = 0.2886  # a uniform average has sqrt(1/12)


class _Checked:
    """Checks a schedule's fields and makes them plain floats, which any loader accepts."""

    def __post_init__(self) -> None:
        for field, value in list(vars(self).items()):
            check = check_decay if field in ("decay", "start", "end") else check_positive
            object.__setattr__(self, field, check(value, field))


@dataclass(frozen=True)
class Constant(_Checked):
    """The same decay at every update. A plain number as `decay` means this.

    Args:
        decay: the share of the average that each update keeps, from 0 to 1.

    Example:
        >>> Constant(0.999)(1)
        0.999
    """

    decay: float

    def __call__(self, n: int) -> float:
        return self.decay


@dataclass(frozen=True)
class Warmup(_Checked):
    """A decay that rises to a cap: `min(decay, (1 + n) / (offset + n))`.

    Args:
        decay: the cap.
        offset: a larger one rises more slowly. With 10, the horizon is about n/9 until the cap.

    Example:
        >>> Warmup(0.999)(10), Warmup(0.999)(8990)
        (0.55, 0.999)
    """

    decay: float
    offset: float = 10

    def __call__(self, n: int) -> float:
        return min(self.decay, (1 + n) / (self.offset + n))


@dataclass(frozen=True)
class Ramp(_Checked):
    """An exponential ramp, as in YOLOv5 and RT-DETR: `decay * (1 - exp(-n / warmups))`.

    Args:
        decay: the value that the ramp approaches.
        warmups: the update at which it has reached 63% of that.

    Example:
        >>> round(Ramp(0.9999)(2000), 3)
        0.632
    """

    decay: float
    warmups: float = 2000

    def __call__(self, n: int) -> float:
        return self.decay * -math.expm1(-n / self.warmups)


@dataclass(frozen=True)
class Debiased(_Checked):
    """A constant decay with Adam's bias correction: the initial weights get no share.

    Args:
        decay: the decay before the correction, which the schedule approaches.

    Example:
        >>> [round(Debiased(0.9)(n), 3) for n in (1, 2, 100)]
        [0.0, 0.474, 0.9]
    """

    decay: float

    def __call__(self, n: int) -> float:
        d = self.decay
        return 1 - 1 / n if d == 1 else d * (1 - d ** (n - 1)) / (1 - d**n)


@dataclass(frozen=True)
class InversePower(_Checked):
    """The warm-up of diffusers: `min(decay, 1 - (1 + (n - 1) / inv_gamma) ** -power)`.

    Args:
        decay: the cap.
        inv_gamma: stretches the warm-up over this many times as many updates.
        power: a larger one rises faster.

    Example:
        >>> [round(InversePower(0.9999)(n), 3) for n in (1, 8, 1000)]
        [0.0, 0.75, 0.99]
    """

    decay: float
    inv_gamma: float = 1
    power: float = 2 / 3

    def __call__(self, n: int) -> float:
        return min(self.decay, 1 - (1 + (n - 1) / self.inv_gamma) ** -self.power)


@dataclass(frozen=True)
class Power(_Checked):
    """The power-function average of Karras et al., arXiv 2312.02696, which grows with the run.

    Args:
        sigma_rel: the standard deviation of its profile (the share of each past step), as a
            fraction of the steps so far. It lies between 0 and 0.2886.

    Example:
        >>> round(Power(0.05).gamma, 2), round(Power(0.10).gamma, 2)
        (16.97, 6.94)
        >>> round(Power(0.05)(1000), 3)
        0.982
    """

    sigma_rel: float

    def __post_init__(self) -> None:
        if not is_number(self.sigma_rel) or not 0 < self.sigma_rel < MAX_SIGMA_REL:
            raise ValueError(
                f"sigma_rel is {self.sigma_rel!r}; "
                f"use a number between 0 and {MAX_SIGMA_REL}, such as 0.05"
            )
        super().__post_init__()

    @cached_property
    def gamma(self) -> float:
        """The profile's exponent g, which solves sigma_rel² = (g + 1) / ((g + 2)² (g + 3)).

        The right side falls with g, so bisection finds it.
        """
        low, high = 0.0, 1 / self.sigma_rel
        while low < (g := (low + high) / 2) < high:
            too_wide = math.sqrt((g + 1) / (g + 3)) / (g + 2) > self.sigma_rel
            low, high = (g, high) if too_wide else (low, g)
        return g

    def __call__(self, n: int) -> float:
        return (1 - 1 / n) ** (self.gamma + 1)


@dataclass(frozen=True)
class HalfLife(_Checked):
    """A constant decay, given by its half-life.

    Args:
        steps: the number of updates in which a step's share of the average halves.

    Example:
        >>> round(HalfLife(100)(1), 4)
        0.9931
    """

    steps: float

    def __call__(self, n: int) -> float:
        return 0.5 ** (1 / self.steps)


@dataclass(frozen=True)
class Uniform(_Checked):
    """The plain mean of all steps: stochastic weight averaging.

    Example:
        >>> [Uniform()(n) for n in (1, 2, 4)]
        [0.0, 0.5, 0.75]
    """

    def __call__(self, n: int) -> float:
        return 1 - 1 / n


@dataclass(frozen=True)
class Linear(_Checked):
    """A decay that moves from one value to another along a line.

    Args:
        start: the decay at n = 0, just before the first update.
        end: the decay from update `steps` on.
        steps: the number of updates that the change takes.

    Example:
        >>> [Linear(0.0, 0.5, steps=100)(n) for n in (50, 100, 200)]
        [0.25, 0.5, 0.5]
    """

    start: float
    end: float
    steps: float

    def __call__(self, n: int) -> float:
        return _between(self.start, self.end, n / self.steps)


@dataclass(frozen=True)
class Cosine(_Checked):
    """A decay that moves from one value to another along half a cosine.

    Args:
        start: the decay at n = 0, just before the first update.
        end: the decay from update `steps` on.
        steps: the number of updates that the change takes.

    Example:
        >>> [round(Cosine(0.996, 1.0, steps=100)(n), 4) for n in (25, 50, 100)]
        [0.9966, 0.998, 1.0]
    """

    start: float
    end: float
    steps: float

    def __call__(self, n: int) -> float:
        progress = min(n / self.steps, 1)
        return _between(self.start, self.end, (1 - math.cos(math.pi * progress)) / 2)


def _between(start: float, end: float, progress: float) -> float:
    return end if progress >= 1 else start + (end - start) * progress


DEFAULT_DECAY = Warmup(0.999)


def warmed_up(schedule: Schedule) -> Schedule:
    """The constant decay that a warm-up approaches. Any other schedule stays as it is."""
    if isinstance(schedule, Warmup | Ramp | Debiased | InversePower):
        return Constant(schedule.decay)
    return schedule


# Saved states hold these keys, so they never change.
_BUILT_IN: dict[str, Any] = {
    "constant": Constant,
    "warmup": Warmup,
    "ramp": Ramp,
    "debiased": Debiased,
    "inverse_power": InversePower,
    "power": Power,
    "half_life": HalfLife,
    "swa": Uniform,
    "linear": Linear,
    "cosine": Cosine,
}
_KINDS = {schedule: kind for kind, schedule in _BUILT_IN.items()}


def encode(schedule: Any) -> dict[str, Any] | None:
    """Turn a built-in schedule into plain data.

    Args:
        schedule: any schedule.

    Returns:
        Its `kind` and its fields, or None for the user's own, whose code is never saved.

    Example:
        >>> encode(Warmup(0.999))
        {'kind': 'warmup', 'decay': 0.999, 'offset': 10.0}
    """
    kind = _KINDS.get(type(schedule))
    return {"kind": kind, **asdict(schedule)} if kind else None


def decode(fields: Mapping[str, Any]) -> Schedule:
    """Build a built-in schedule from plain data.

    Args:
        fields: a dict that `encode` returned.

    Returns:
        A schedule equal to the one that was encoded.

    Example:
        >>> decode({"kind": "power", "sigma_rel": 0.05})
        Power(sigma_rel=0.05)
    """
    return _BUILT_IN[fields["kind"]](**{k: v for k, v in fields.items() if k != "kind"})


def as_schedule(decay: Any) -> Schedule:
    if isinstance(decay, type):
        raise ValueError(f"decay is the class {decay.__name__}; call it: {decay.__name__}(...)")
    return decay if callable(decay) else Constant(decay)


def default_name(schedule: Any) -> str:
    """The name of an average that the user has not named.

    >>> [default_name(s) for s in (Warmup(0.999), Power(0.05), Uniform())]
    ['ema-0.999', 'power-0.05', 'swa']
    """
    if is_number(decay := getattr(schedule, "decay", None)):
        return f"ema-{decay:.12g}"
    if fields := encode(schedule):
        return "-".join([fields.pop("kind"), *(f"{value:.12g}" for value in fields.values())])
    return f"ema-{_kind(schedule)}"


def _kind(schedule: Any) -> str:
    own_name = getattr(schedule, "__name__", type(schedule).__name__)
    return _KINDS.get(type(schedule)) or re.sub(r"\W", "", own_name).lower()


def by_name(decays: Decays) -> dict[str, Schedule]:
    """Turn any form of the `decay` option into named schedules.

    Args:
        decays: a number, a schedule, or a list or `{name: ...}` of 1 to 64 of these.

    Returns:
        The schedules in the given order, under the names that an average would give them.

    Raises:
        ValueError: if a number is no decay, or two schedules cannot be told apart by name.

    Example:
        >>> by_name([0.9, Power(0.05)])
        {'ema-0.9': Constant(decay=0.9), 'power-0.05': Power(sigma_rel=0.05)}
    """
    if isinstance(decays, Mapping):
        names, schedules = list(decays), [as_schedule(decay) for decay in decays.values()]
    else:
        several = isinstance(decays, Sequence) and not isinstance(decays, str)
        listed: Any = decays if several else [decays]
        schedules = [as_schedule(decay) for decay in listed]
        names = _distinct_names(schedules)
    if not 1 <= len(names) <= MAX_AVERAGES:
        raise ValueError(f"decay lists {len(names)} averages; give 1 to {MAX_AVERAGES}")
    if not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"decay has the names {names}; each must be a non-empty string")
    return dict(zip(names, schedules, strict=True))


def _distinct_names(schedules: list[Schedule]) -> list[str]:
    names = [default_name(schedule) for schedule in schedules]
    uses = Counter(names)
    names = [
        name if uses[name] == 1 else f"{name}-{_kind(schedule)}"
        for name, schedule in zip(names, schedules, strict=True)
    ]
    for name, schedule in zip(names, schedules, strict=True):
        if names.count(name) > 1:
            raise ValueError(
                f"decay has {default_name(schedule)} twice; "
                "drop one, or name them: {'fast': ..., 'slow': ...}"
            )
    return names
