import copy
import io
import pickle

import pytest
import torch
from torch import nn

import ema
from tests.helpers import assert_same, net, ones, snapshot

# These tests load into averages with other settings on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:the loaded state changes")


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_load_and_go_on(rig, dtype):
    first = rig(
        net().to(dtype), [ema.Warmup(0.99), ema.Power(0.1)], every=3, start=2, exclude="*.bias"
    )
    first.wander(7)
    second = rig(copy.deepcopy(first.model), 0.1)
    state = through_a_file(first.avg.state_dict())
    kept = copy.deepcopy(state)
    second.avg.load_state_dict(state)
    for r in (first, second):
        r.wander(8, torch.Generator().manual_seed(1))
    assert_same(second.avg.state_dict(), first.avg.state_dict())
    assert_same(state, kept)
    assert second.avg.names == ["ema-0.99", "power-0.1"] and second.avg.step == 15


def test_the_state_alone_gives_the_weights():
    model = net()
    avg = ema.StateDictEMA(model, buffers="copy")
    model(torch.randn(8, 4))
    avg.update()
    fresh = ema.StateDictEMA(net())
    fresh.load_state_dict(avg.state_dict())
    assert_same(fresh.weights(), avg.weights())
    assert_same(snapshot(fresh.module()), avg.weights())
    assert_same(fresh.state_dict(), avg.state_dict())


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, "child"])
def test_wrappers_leave_no_trace_in_names(rig, wrap):
    model = net()
    if wrap == "child":
        model[0] = torch.compile(model[0])
    wrapped, plain = rig(model if wrap == "child" else wrap(model)), rig(net())
    wrapped.wander()
    plain.avg.load_state_dict(wrapped.avg.state_dict())
    assert_same(plain.avg.weights(), wrapped.avg.weights())
    assert list(plain.avg.weights()) == list(net().state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["averages"]["ema-0.9"].pop("3.bias"), r"lacks 3\.bias"),
        (
            lambda s: s["averages"]["ema-0.9"].update({"3.bias": torch.ones(1)}),
            r"\(1,\) for 3\.bias",
        ),
        (lambda s: s["averages"]["ema-0.9"].update(extra=torch.ones(1)), "found extra"),
        (lambda s: s["schedules"]["ema-0.9"].update(decay=7), "decay is 7"),
        (lambda s: s.update(version=99), "upgrade"),
        (lambda s: s.pop("step"), "lacks step"),
        (lambda s: s.clear(), "unknown layout"),
    ],
)
def test_a_bad_state_loads_nothing(rig, damage, message):
    source, target = rig(net(), [0.5, 0.9]), rig(net())
    source.wander()
    state, before = source.avg.state_dict(), target.avg.state_dict()
    damage(state)
    with pytest.raises(ValueError, match=message):
        target.avg.load_state_dict(state)
    assert_same(target.avg.state_dict(), before)


def test_a_parameter_that_was_frozen_later_is_still_averaged_after_loading(rig):
    source = rig(net())
    source.wander()
    source.model[0].requires_grad_(False)
    target = rig(copy.deepcopy(source.model))
    target.avg.load_state_dict(source.avg.state_dict())
    source.step()
    target.step()
    assert_same(target.avg.weights(), source.avg.weights())


def test_a_custom_schedule_must_be_given_again(rig):
    state = through_a_file(rig(ones(), {"mine": lambda n: 0.5}).avg.state_dict())
    r = rig(ones())
    with pytest.raises(ValueError, match="custom schedule"):
        r.avg.load_state_dict(state)
    r = rig(ones(), {"mine": lambda n: 0.25})
    r.avg.load_state_dict(state)
    assert r.avg.decays == {"mine": 0.25}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_a_copy_follows_the_copied_model(rig, clone):
    first = rig(net(), [ema.Warmup(0.9), 0.5])
    first.wander()
    second = clone(first)
    assert_same(clone(first.avg).weights(), first.avg.weights())
    for r in (first, second):
        r.wander(3, torch.Generator().manual_seed(1))
    assert_same(second.avg.state_dict(), first.avg.state_dict())


def test_a_model_that_holds_its_average_pickles():
    model = ones()
    model.avg = ema.StateDictEMA(model, 0.5)
    twin = pickle.loads(pickle.dumps(model))
    twin.weight.data.fill_(3)
    twin.avg.update()
    assert twin.avg.weights()["weight"][0, 0] == 2


def test_to(rig):
    r = rig(ones(), 0.5)
    r.fill(3)
    r.step()
    assert r.avg.to("cpu", torch.float64) is r.avg
    r.step()
    assert_same(r.avg.weights()["weight"], torch.full((3, 3), 2.5, dtype=torch.float64))
    assert r.model.weight.dtype == torch.float32
