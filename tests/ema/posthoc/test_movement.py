"""The predicted error follows the run. These walks take steps of a known, changing size."""

import math

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ema
from ema.posthoc import Recorder, movement, reconstruct

STEPS, EVERY = 1000, 50
TARGETS = ema.schedules.by_name([0.8, 0.9, 0.97, 0.99, 0.997, ema.Power(0.03), ema.Power(0.2)])
RATES = {
    "constant": lambda step: 1,
    "cosine": lambda step: (1 + math.cos(math.pi * step / STEPS)) / 2,
    "step": lambda step: 0.1 ** ((step > 500) + (step > 820)),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot be rebuilt|too far apart)")


@pytest.fixture(scope="module", params=RATES)
def walk(request, tmp_path_factory):
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("walk"), nn.Linear(40, 40, bias=False)
    live, recorder = ema.StateDictEMA(model, TARGETS), Recorder(model, folder / "snapshots", EVERY)
    (folder / "checkpoints").mkdir()
    for step in range(1, STEPS + 1):
        model.weight.data += 0.01 * RATES[request.param](step - 1) * torch.randn(40, 40)
        live.update()
        recorder.update()
        if step % EVERY == 0:
            save_file(model.state_dict(), folder / f"checkpoints/step-{step}.safetensors")
    return folder, model.weight.data, {name: live.weights(name)["weight"] for name in TARGETS}


@pytest.mark.parametrize(
    "kept", [range(21), range(0, 21, 4), range(11, 21), range(18, 21)], ids=str
)
@pytest.mark.parametrize("source", ["snapshots", "checkpoints"])
def test_the_three_bounds(walk, tmp_path, source, kept):
    folder, raw, truth = walk
    for path in (folder / source).iterdir():
        if not path.stem.startswith("step-") or int(path.stem[5:]) // EVERY in kept:
            (tmp_path / path.name).symlink_to(path)
    for name, schedule in TARGETS.items():
        rebuild = reconstruct if source == "snapshots" else ema.average_checkpoints
        rebuilt = rebuild(tmp_path, schedule)
        true = float((rebuilt.weights["weight"] - truth[name]).norm() / (raw - truth[name]).norm())
        assert true <= 0.15 if rebuilt.reliable else true >= 0.02, name
        assert true <= 0.01 or rebuilt.error > true / 4, name


def test_step_sizes_follow_the_distances():
    points = [movement.Point(step) for step in (0, 10, 30, 40)]
    assert (movement.step_sizes(points, [20, 40, 20], 40) - 2).abs().max() < 1e-9
    level, falling = movement.step_sizes(points, [1000, 200, 10], 40)
    assert level[-1] == pytest.approx(1) and level[:35].equal(falling[:35])
    assert falling[0] == pytest.approx(100) and (falling.diff() <= 0).all() and falling[-1] < 0.5
