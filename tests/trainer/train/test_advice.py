import re
from functools import cache

import pytest
from hydra import compose, initialize_config_dir

from trainer.config.paths import BUILT_IN
from trainer.config.schema import from_hydra
from trainer.train import advice
from trainer.train.averaging import Averaging, build_schedules


@cache
def composed(line):
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        return from_hydra(compose("config", line.split()), {"ema": "chosen"})


def describe(line, capsys, decay=None):
    config = composed(line)
    if decay is not None:
        config = config.model_copy(update={"ema": config.ema.model_copy(update={"decay": decay})})
    chose = "ema.decay" in line or decay is not None
    averaging = Averaging(config.ema, build_schedules(config.ema, config.train.samples_per_step))
    advice.describe(averaging, config.train.steps, "rollout" in line, chose)
    return capsys.readouterr()


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        *((f"ema=warmup task={task}", "") for task in ("digits", "diffusion", "mnist", "language")),
        ("ema=warmup ema.decay=0.99", ""),
        ("ema=rollout task=ppo ema.decay=1 ema.sync_every=40", ""),
        ("ema=warmup ema.decay=0.999", "reaches its cap only at step 8,990"),
        ("ema=constant ema.decay=0.999", "5.0% initial weights"),
        ("ema=ramp", "never gets going"),
        ("ema=warmup ema.start=3000", "nothing is averaged"),
    ],
)
def test_warnings(capsys, line, warning):
    said = describe(line, capsys).err
    assert warning in said and bool(said) == bool(warning)


def test_one_line_for_each_average(capsys):
    assert describe(
        "ema=constant ema.decay=[0.9,0.999] train.steps=1000", capsys
    ).out.splitlines() == [
        "ema-0.9: final decay 0.9, horizon 10 steps, initial weights 0.00%",
        "ema-0.999: final decay 0.999, horizon 1,000 steps, initial weights 36.77%",
    ]


def test_half_life_holds_across_batch_sizes(capsys):
    said = describe(
        "ema=half_life ema.half_life=6400 train.batch_size=16 train.accumulate=4", capsys
    )
    assert said.out.startswith(f"half_life-100: final decay {0.5**0.01:.6g}")
    assert "half-life 100 steps" in said.out


@pytest.mark.parametrize(
    "line",
    [
        "ema=constant ema.decay=0.999",
        "ema=posthoc ema.decay=1",
        "ema=debiased ema.schedule._target_=ema.Constant train.steps=1",
        "ema=warmup train.steps=2",
        "ema=warmup ema.decay=0.9999 ema.schedule.offset=1",
        "ema=rollout ema.decay=0.9999",
    ],
)
def test_the_advice_can_be_followed(capsys, line):
    said = describe(line, capsys).err
    decay = re.search(r"lower its decay to ([\d.]+)", said)[1]
    assert "+ema=warmup" not in said and not describe(line, capsys, float(decay)).err


def test_a_half_life_is_not_told_to_lower_a_decay(capsys):
    said = describe("ema=warmup ema.half_life=1e6", capsys).err
    assert "initial weights after 3,000 updates; shorten its half-life, or train longer\n" in said
