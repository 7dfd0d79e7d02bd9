"""The arithmetic, its options, and which tensors it reaches."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing._internal.two_tensor import TwoTensor

import ema
from tests.ema.conftest import PATHS, one_strategy
from tests.helpers import assert_same, net, ones, snapshot, train_step

pytestmark = [
    pytest.mark.usefixtures("any_size"),
    pytest.mark.parametrize("any_size", PATHS[:3], indirect=True),
    pytest.mark.filterwarnings("ignore:the loaded state changes"),
]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_move_their_average(rig, dtype):
    r = rig(ones(dtype), 0.9999)
    r.fill(2)
    r.step(2000)
    assert r.value() == pytest.approx(1.1813, abs=1e-4)


@one_strategy
def test_float64_averages_keep_tiny_steps(rig):
    r = rig(ones(), 0.99999, dtype=torch.float64)
    r.fill(1.005)
    r.step(10_000)
    assert r.value() == pytest.approx(1.000476, abs=1e-6)


def test_every_keeps_the_horizon(rig):
    r = rig(ones(), 0.99, every=10)
    r.fill(2)
    r.step(9)
    assert r.value() == 1
    r.step(91)
    assert r.value() == pytest.approx(1.634, abs=1e-3)


def test_before_start_the_average_is_the_live_weights(rig):
    r = rig(ones(), ema.Uniform(), start=5, every=2)
    for value in range(2, 7):
        r.fill(value)
        r.step()
        assert r.value() == value
    for value in (10, 20):
        r.fill(value)
        r.step(2)
    assert r.value() == 15


@pytest.mark.parametrize("tie", ["object", "memory"])
def test_tied_weights_are_updated_and_stored_once(rig, tie):
    model = nn.Sequential(ones(), ones())
    model[1].weight = model[0].weight if tie == "object" else nn.Parameter(model[0].weight.data)
    r = rig(model)
    r.fill(2)
    r.step(5)
    assert r.value("0.weight") == r.value("1.weight") == pytest.approx(1.4095, abs=1e-4)
    assert list(r.avg.state_dict()["averages"]["ema-0.9"]) == ["0.weight"]
    with r.avg.applied():
        assert model[1].weight[0, 0].item() == r.value("0.weight")


def test_untying_keeps_both_averages(rig):
    model = nn.Sequential(ones(), ones())
    model[1].weight = model[0].weight
    r = rig(model, 0.5)
    r.fill(3)
    r.step()
    model[1].weight = nn.Parameter(torch.full((3, 3), 6.0))
    r.step()
    assert (r.value("0.weight"), r.value("1.weight")) == (2.5, 4)


def test_what_cannot_be_averaged_is_copied(rig):
    model = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 4)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        nn.BatchNorm1d(4),
    )
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("later", torch.zeros(2))
    model.register_buffer("index", torch.tensor([2**40 + 1]))
    model.register_buffer("flag", torch.tensor(False))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    r = rig(model)
    for _ in range(3):
        model(torch.randn(8, 4))
        model.index += 1
        model.mask[0] += 1
        model.flag.logical_not_()
        model.later[1] = -math.inf
        r.wander(1)
    weights, live = r.avg.weights(), model.state_dict()
    for name in live:
        if name.endswith(("mask", "later", "index", "flag", "_u", "_v", "tracked")):
            assert_same(weights[name], live[name], name)
    assert_same(weights["sparse"].to_dense(), torch.eye(2))


@pytest.mark.parametrize(("buffers", "expected"), [("average", 0.5), ("copy", 1.0)])
def test_buffers_option(buffers, expected):
    model = nn.BatchNorm1d(2)
    avg = ema.StateDictEMA(model, 0.5, buffers=buffers)
    model.running_mean = torch.ones(2)  # assigned anew
    avg.update()
    assert avg.weights()["running_mean"].tolist() == [expected] * 2


@pytest.mark.parametrize("change", ["double", "assign", "module", "data", "parametrize"])
def test_follows_a_model_that_changes(rig, change):
    model = nn.Sequential(ones(), ones())
    r, key = rig(model, 0.5), "0.weight"
    r.fill(3)
    r.step()
    if change == "double":
        model.double()
    elif change == "assign":
        model[0].load_state_dict(snapshot(model[0]), assign=True)
    elif change == "module":
        model[0] = ones()
    elif change == "data":
        model[0].weight.data = torch.zeros(3, 3).t()
    else:
        nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Identity())
        key = "0.parametrizations.weight.original"
    r.fill(6)
    r.step()
    assert r.value(key) == 4


def test_a_changed_shape_is_refused_every_time(rig):
    r = rig(ones())
    r.model.weight.data = torch.ones(5, 3)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"weight changed shape from \(3, 3\) to \(5, 3\)"):
            r.step()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_frozen_weights_stay_bit_exact(rig, dtype):
    model = net()
    model[0].requires_grad_(False)
    r = rig(model, 0.999, dtype=dtype)
    r.wander(50)
    assert_same(r.avg.weights()["0.weight"], model[0].weight.data)


def test_late_parameters_join_from_their_value(strategy):
    model = nn.Sequential(ones(), ones().requires_grad_(False), nn.LazyLinear(3, bias=False))
    optimizer = torch.optim.SGD([model[0].weight, model[2].weight], lr=0)
    avg = ema.create(strategy, model, optimizer, decay=0.5)

    def step():
        optimizer.step()
        avg.update()

    step()
    model[1].requires_grad_(True)
    optimizer.add_param_group({"params": [model[1].weight]})
    model(torch.zeros(1, 3))
    model[2].weight.data.fill_(1)
    step()
    model[0].requires_grad_(False)  # and one that is frozen later goes on
    for parameter in model.parameters():
        parameter.data.fill_(3)
    step()
    assert [w[0, 0].item() for w in avg.weights().values()] == [2, 2, 2]


def test_a_model_built_on_meta():
    with torch.device("meta"):
        model = ones()
    avg = ema.create("parameter_list", model, decay=0.5)
    model.load_state_dict(ones().state_dict(), assign=True)
    avg.update()
    model.weight.data.fill_(3)
    avg.update()
    assert avg.weights()["weight"][0, 0] == 2


class Odd(nn.Module):
    """Much of what a module can legally be."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.new = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.rnn = nn.LSTM(4, 4)
        self.complex = nn.Parameter(torch.randn(9, dtype=torch.complex64))
        self.scalar, self.empty = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.empty(0, 3))
        self.strided = nn.Parameter(torch.randn(6, 40)[:, ::2])
        self.register_buffer("expanded", torch.ones(1, 3).expand(4, 3))
        self.register_buffer("eight", torch.ones(7).to(torch.float8_e4m3fn))

    def get_extra_state(self):
        return {"note": [1]}

    def set_extra_state(self, state):
        self.note = state


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decay", [0.5, [0.5, 0.9]])
def test_odd_modules(rig, decay):
    model = Odd()
    model.old = nn.utils.weight_norm(nn.Linear(4, 4))
    r, before = rig(model, decay), {n: p.detach().clone() for n, p in model.named_parameters()}
    r.wander(1)
    weights, twin = r.avg.weights(), r.avg.module()
    raw = {name: p.detach().clone() for name, p in model.named_parameters()}
    with r.avg.applied():
        applied = {name: p.detach().clone() for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(weights[name], (before[name] + raw[name]) / 2)
        assert_same([twin.get_parameter(name).data, applied[name]], [weights[name]] * 2, name)
        assert_same(parameter.data, raw[name])
    assert weights["_extra_state"] == {"note": [1]}


def test_a_state_dict_that_the_model_computes(rig):
    model = ones()
    model.register_state_dict_post_hook(lambda m, s, p, _: s.update(twice=s.pop("weight") * 2))
    r = rig(model, 0.5)
    r.fill(3)
    r.step()
    assert r.value("twice") == 4


def test_a_pruning_mask_is_not_averaged():
    model = prune.identity(ones(), "weight")
    avg = ema.StateDictEMA(model, 0.5)
    prune.random_unstructured(model, "weight", amount=4)
    avg.update()
    assert_same(avg.weights()["weight_mask"], model.weight_mask)


def test_tensors_that_wrap_others(rig):
    """Such as quantized weights: they all report the same address, and must not count as tied."""
    wrapped = [TwoTensor(torch.full((2,), value), torch.zeros(2)) for value in (1.0, 2.0)]
    model = nn.ParameterList(
        [torch.ones(2), *(nn.Parameter(t, requires_grad=False) for t in wrapped)]
    )
    r = rig(model)
    r.wander()
    with r.avg.applied():
        assert [r.avg.weights()[name].a[0] for name in "12"] == [1, 2]
    model[2].requires_grad_(True)
    with pytest.raises(ValueError, match="exclude='2'"):
        r.step()


def test_check_finite(rig):
    r = rig(net(), [0.5, 0.9], check_finite=True)
    r.wander()
    before = r.avg.state_dict()
    r.model[3].weight.data[1, 5] = math.nan
    with pytest.raises(FloatingPointError, match=r"3\.weight"):
        r.step()
    assert_same(r.avg.state_dict(), before)
    r.fill(3e38)  # finite, though its sum is not
    r.step()


def test_sync_clears_a_nan_in_one_average(rig):
    r = rig(ones(), [0.5, 0.9])
    r.fill(math.nan)
    r.step()
    r.fill(2)
    r.avg.sync("ema-0.9")
    assert math.isnan(r.value()) and r.value(name="ema-0.9") == 2


def test_include_and_exclude(rig):
    r = rig(net(), 0.5, include=["0.*", "3.*"], exclude="*.bias")
    assert list(r.avg.state_dict()["averages"]["ema-0.5"]) == ["0.weight", "3.weight"]
    with pytest.raises(ValueError, match=r"'head\.\*', which matches nothing"):
        rig(net(), exclude=["head.*"])


@pytest.mark.parametrize(
    "option", [{"every": 0}, {"every": 1.5}, {"start": -1}, {"dtype": torch.float16}]
)
def test_bad_options(rig, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        rig(ones(), **option)


def test_several_averages_equal_separate_ones_bit_for_bit():
    model, decays = nn.Sequential(nn.Linear(4, 2001), nn.Linear(2001, 13)), [0.3, 0.9, 0.999]
    together, apart = ema.StateDictEMA(model, decays), [ema.StateDictEMA(model, d) for d in decays]
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        train_step(model, optimizer)
        for avg in (together, *apart):
            avg.update()
    assert_same([together.weights(name) for name in together.names], [a.weights() for a in apart])


def test_bfloat16_averages_move_without_bias_and_resume_exactly(rig):
    r = rig(ones(size=8), 0.999, dtype=torch.bfloat16)
    r.fill(2)
    random_state = torch.get_rng_state()
    r.step(500)
    assert_same(torch.get_rng_state(), random_state)
    resumed = rig(copy.deepcopy(r.model))
    resumed.avg.load_state_dict(r.avg.state_dict())
    r.step(500)
    resumed.step(500)
    weight = r.avg.weights()["weight"]
    assert weight.dtype == torch.bfloat16
    assert weight.float().mean().item() == pytest.approx(2 - 0.999**1000, abs=0.02)
    assert_same(resumed.avg.weights(), r.avg.weights())


def test_made_in_inference_mode_and_used_outside(rig):
    r = rig(ones(), 0.5)
    r.model.double()
    with torch.inference_mode():
        r.step()
        with r.avg.applied():
            r.model(torch.ones(3).double())
    r.fill(3)
    r.step()
    assert r.value() == 2


def test_distance(rig):
    r = rig(ones(), 0.75)
    r.fill(2)
    r.step()
    assert r.avg.distance() == pytest.approx(0.75 / 2)
