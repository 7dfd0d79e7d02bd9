"""Float32 averages follow at decays whose single updates would round away."""

import copy

import pytest
import torch
import torch_ema

import ema
from ema.compat import ExponentialMovingAverage
from ema.posthoc.snapshots import RECORDED
from tests.helpers import assert_same, net, ones

pytestmark = pytest.mark.filterwarnings("ignore:the loaded state changes")


@pytest.mark.parametrize("decay", [0.99999, 0.999999, 0.9999999])
def test_the_average_follows(rig, decay):
    r, steps = rig(ones(), decay), 5000
    r.fill(1.02)
    r.step(steps)
    # A share of up to 2e-4 is still pending.
    assert r.value() - 1 == pytest.approx(0.02 * (1 - decay**steps), rel=0.02, abs=0.02 * 2e-4)
    assert r.value() > 1


def test_a_long_uniform_average_follows():
    avg = ema.StateDictEMA(model := ones(), ema.Uniform())
    avg.load_state_dict(avg.state_dict() | {"step": 10**6})
    model.weight.data.fill_(1.02)
    for _ in range(10**4):
        avg.update()
    assert avg.weights()["weight"][0, 0].item() - 1 == pytest.approx(0.02 / 101, rel=0.03)


def test_a_long_recording_follows(tmp_path):
    recorder = ema.posthoc.Recorder(model := ones(), tmp_path, snapshot_every=10**9)
    recorder.update()
    start, steps, state = 10**7, 10**4, recorder.state_dict()
    state["averages"]["step"] = start
    recorder.load_state_dict(state)
    model.weight.data.fill_(1.02)
    for _ in range(steps):
        recorder.update()
    for name, weights in recorder.state_dict()["averages"]["averages"].items():
        share = 1 - (start / (start + steps)) ** (RECORDED[name].gamma + 1)
        assert weights["weight"][0, 0].item() - 1 == pytest.approx(0.02 * share, rel=0.04)


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(("decay", "dtype"), [(0.9999, torch.float32), (0.999999, torch.float64)])
def test_updates_that_can_be_held_are_not_pooled(decay, dtype, every):
    weight, expected = torch.zeros(1, dtype=dtype), 0.0
    avg = ema.StateDictEMA([weight], {"tested": decay, "slow": 0.9999999}, every=every)
    for value in torch.randn(200).tolist():
        weight.fill_(value)
        for _ in range(every):
            avg.update()
        expected += (1 - decay**every) * (value - expected)
        assert avg.weights()[0].item() == pytest.approx(expected, abs=(1 - decay) * 1e-4)


@pytest.mark.parametrize("period", [2, 5, 10])
def test_weights_that_move_in_a_cycle_are_averaged_over_all_of_it(period):
    weight, steps = torch.zeros(1), 10_000
    avg = ema.StateDictEMA([weight], 0.99999)
    for step in range(1, steps + 1):
        weight.fill_(step % period == 0)
        avg.update()
    assert avg.weights()[0].item() == pytest.approx((1 - 0.99999**steps) / period, rel=0.25)


def test_reading_and_resuming_change_nothing(rig):
    model, decays = net(), [0.99999, 0.9]
    plain, busy = rig(copy.deepcopy(model), decays), rig(model, decays)
    for seed in range(40):
        for r in (plain, busy):
            r.wander(1, torch.Generator().manual_seed(seed))
        weights, state = busy.avg.weights(), busy.avg.state_dict()
        assert_same(busy.avg.view()[0].weight.clone(), weights["0.weight"])
        with busy.avg.applied():
            assert_same(busy.model.state_dict(), weights)
        busy = rig(copy.deepcopy(busy.model))
        busy.avg.load_state_dict(state)
    assert_same(busy.avg.state_dict(), plain.avg.state_dict())


def test_torch_emas_interface_follows_and_resumes():
    def make(kind=ExponentialMovingAverage):
        return kind(model.parameters(), 0.999999, use_num_updates=False)

    model = ones()
    avg, resumed = make(), make()
    model.weight.data.fill_(1.02)
    for _ in range(150):
        avg.update()
    resumed.load_state_dict(avg.state_dict())
    (theirs := make(torch_ema.ExponentialMovingAverage)).load_state_dict(avg.state_dict())
    assert_same(theirs.shadow_params, avg.shadow_params)
    for _ in range(4850):
        avg.update()
        resumed.update()
    assert_same(resumed.state_dict(), avg.state_dict())
    assert avg.shadow_params[0][0, 0].item() - 1 == pytest.approx(1e-4, rel=0.03)
