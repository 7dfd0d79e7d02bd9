import math

import numpy as np
import pytest
import torch

import ema
from ema import schedules
from tests.helpers import ones

CLOSED_FORMS = [
    (ema.Constant(0.9), lambda n: 0.9),
    (ema.Warmup(0.95), lambda n: min(0.95, (1 + n) / (10 + n))),
    (ema.Warmup(0.99, offset=3), lambda n: min(0.99, (1 + n) / (3 + n))),
    (ema.Ramp(0.99, warmups=20), lambda n: 0.99 * (1 - math.exp(-n / 20))),
    (ema.Debiased(0.9), lambda n: 1 - 0.1 / (1 - 0.9**n)),
    (ema.InversePower(0.9), lambda n: min(0.9, 1 - n ** (-2 / 3))),
    (ema.InversePower(1, 2, 0.75), lambda n: 1 - ((n + 1) / 2) ** -0.75),
    (ema.Power(math.sqrt(2 / 36)), lambda n: (1 - 1 / n) ** 2),  # gamma = 1
    (ema.HalfLife(7), lambda n: 2 ** (-1 / 7)),
    (ema.Uniform(), lambda n: (n - 1) / n),
    (ema.Linear(0, 0.5, 100), lambda n: min(0.005 * n, 0.5)),
    (ema.Cosine(0.9, 1, 80), lambda n: 1 - 0.1 * math.cos(math.pi * min(n, 80) / 160) ** 2),
]


@pytest.mark.parametrize(("schedule", "form"), CLOSED_FORMS)
def test_each_strategy_follows_the_closed_form(rig, schedule, form):
    r, expected = rig(ones(torch.float64), schedule), 1.0
    for n in range(1, 201):
        r.fill(math.sin(n))
        r.step()
        expected = form(n) * expected + (1 - form(n)) * math.sin(n)
        assert r.avg.decays == {r.avg.names[0]: pytest.approx(form(n), abs=1e-12)}
    assert r.value() == pytest.approx(expected, abs=1e-11)
    assert schedules.decode(schedules.encode(schedule)) == schedule


@pytest.mark.parametrize("sigma_rel", [0.001, 0.05, 0.1, 0.28])
def test_power_has_the_width_that_it_is_named_for(sigma_rel):
    steps, schedule = 100_000, ema.Power(sigma_rel)
    decays = np.array([schedule(n) for n in range(1, steps + 1)])
    shares = (1 - decays) * np.append(np.cumprod(decays[:0:-1])[::-1], 1)
    times = np.arange(1, steps + 1) / steps
    assert math.sqrt(shares @ (times - shares @ times) ** 2) == pytest.approx(sigma_rel, rel=1e-3)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda d=d: ema.Constant(d) for d in (1.5, -0.1, math.nan, True, "0.9", None)),
        lambda: ema.Ramp(0.9, warmups=0),
        lambda: ema.Warmup(0.9, offset=-1),
        lambda: ema.Power(0.3),
        lambda: ema.Power(0),
        lambda: ema.HalfLife(math.inf),
        lambda: ema.Linear(0, 2, 10),
        lambda: ema.Cosine(0, 1, 0),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(ValueError, match="; use a"):
        make()


def test_a_custom_schedule_is_checked_at_every_update(rig):
    r = rig(ones(), lambda n: 0.5 if n < 3 else 2)
    r.fill(2)
    r.step(2)
    with pytest.raises(ValueError, match="update 3 is 2"):
        r.step()
    assert (r.avg.step, r.value()) == (2, 1.75)


def test_names():
    def mine(n):
        return 0.5

    decays = [np.float32(0.5), ema.Warmup(0.99), ema.Debiased(0.99), ema.HalfLife(10), mine]
    names = ["ema-0.5", "ema-0.99-warmup", "ema-0.99-debiased", "half_life-10", "ema-mine"]
    assert ema.StateDictEMA(ones(), decays).names == names
    assert ema.StateDictEMA(ones(), {"fast": 0.5, "slow": 0.9}).names == ["fast", "slow"]


@pytest.mark.parametrize(
    ("decay", "message"),
    [
        ([0.9, 0.9], "twice"),
        ([], "1 to 64"),
        ([n / 100 for n in range(65)], "1 to 64"),
        (ema.Uniform, "call it"),
    ],
)
def test_bad_lists_are_refused(decay, message):
    with pytest.raises(ValueError, match=message):
        ema.StateDictEMA(ones(), decay)
