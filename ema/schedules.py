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
    """The same decay at every update."""

    decay: float

    def __call__(self, n: int) -> float:
        return self.decay


@dataclass(frozen=True)
class Warmup(_Checked):
    """`min(decay, (1 + n) / (offset + n))`: the horizon is about n/9 until the cap.

    >>> Warmup(0.999)(10), Warmup(0.999)(8990)
    (0.55, 0.999)
    """

    decay: float
    offset: float = 10

    def __call__(self, n: int) -> float:
        return min(self.decay, (1 + n) / (self.offset + n))


@dataclass(frozen=True)
class Ramp(_Checked):
    """`decay * (1 - exp(-n / warmups))`, as in YOLOv5 and RT-DETR."""

    decay: float
    warmups: float = 2000

    def __call__(self, n: int) -> float:
        return self.decay * -math.expm1(-n / self.warmups)


@dataclass(frozen=True)
class Debiased(_Checked):
    """A constant decay with Adam's bias correction: the initial weights get no share."""

    decay: float

    def __call__(self, n: int) -> float:
        d = self.decay
        return 1 - 1 / n if d == 1 else d * (1 - d ** (n - 1)) / (1 - d**n)


@dataclass(frozen=True)
class InversePower(_Checked):
    """`min(decay, 1 - (1 + (n - 1) / inv_gamma) ** -power)`, as in diffusers."""

    decay: float
    inv_gamma: float = 1
    power: float = 2 / 3

    def __call__(self, n: int) -> float:
        return min(self.decay, 1 - (1 + (n - 1) / self.inv_gamma) ** -self.power)


@dataclass(frozen=True)
class Power(_Checked):
    """The power-function average of Karras et al., arXiv 2312.02696.

    Its profile has a standard deviation of `sigma_rel` times the steps so far.

    >>> round(Power(0.05).gamma, 2), round(Power(0.10).gamma, 2)
    (16.97, 6.94)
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
        """Solves sigma_rel² = (g + 1) / ((g + 2)² (g + 3)), which falls with g, by bisection."""
        low, high = 0.0, 1 / self.sigma_rel
        while low < (g := (low + high) / 2) < high:
            too_wide = math.sqrt((g + 1) / (g + 3)) / (g + 2) > self.sigma_rel
            low, high = (g, high) if too_wide else (low, g)
        return g

    def __call__(self, n: int) -> float:
        return (1 - 1 / n) ** (self.gamma + 1)


@dataclass(frozen=True)
class HalfLife(_Checked):
    """The constant decay that halves a step's share in `steps` updates."""

    steps: float

    def __call__(self, n: int) -> float:
        return 0.5 ** (1 / self.steps)


@dataclass(frozen=True)
class Uniform(_Checked):
    """The plain mean of all steps: stochastic weight averaging."""

    def __call__(self, n: int) -> float:
        return 1 - 1 / n


@dataclass(frozen=True)
class Linear(_Checked):
    """From decay `start` to decay `end` along a line, reached at update `steps`."""

    start: float
    end: float
    steps: float

    def __call__(self, n: int) -> float:
        return _between(self.start, self.end, n / self.steps)


@dataclass(frozen=True)
class Cosine(_Checked):
    """From decay `start` to decay `end` along half a cosine, reached at update `steps`."""

    start: float
    end: float
    steps: float

    def __call__(self, n: int) -> float:
        progress = min(n / self.steps, 1)
        return _between(self.start, self.end, (1 - math.cos(math.pi * progress)) / 2)


def _between(start: float, end: float, progress: float) -> float:
    return end if progress >= 1 else start + (end - start) * progress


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
    """A built-in schedule as plain data; None for the user's own, whose code is never saved."""
    kind = _KINDS.get(type(schedule))
    return {"kind": kind, **asdict(schedule)} if kind else None


def decode(fields: Mapping[str, Any]) -> Schedule:
    return _BUILT_IN[fields["kind"]](**{k: v for k, v in fields.items() if k != "kind"})


def as_schedule(decay: Any) -> Schedule:
    if isinstance(decay, type):
        raise ValueError(f"decay is the class {decay.__name__}; call it: {decay.__name__}(...)")
    return decay if callable(decay) else Constant(decay)


def default_name(schedule: Any) -> str:
    """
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
    """Any form of the `decay` option as named schedules."""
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
