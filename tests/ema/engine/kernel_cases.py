"""The kernel's results. test_fused.py runs these in Triton's interpreter, and on a GPU."""

import copy
import math
import os

import pytest
import torch
from torch import nn

import ema
from ema.engine import fused, plan
from tests.helpers import assert_same

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"

pytestmark = pytest.mark.filterwarnings("error:the Triton kernel")


@pytest.fixture(autouse=True)
def _only_the_kernel(monkeypatch):
    monkeypatch.setattr(fused, "has_kernel", lambda device: device.type == DEVICE)
    monkeypatch.setattr(fused, "_failures", {})
    fused.obstacle.cache_clear()


def awkward(dtype):
    sizes = [(), (0, 3), (1,), (17,), (fused.BLOCK,), (2 * fused.BLOCK + 1,), (33, 7, 3, 3)]
    tensors = [torch.randn(size, device=DEVICE).to(dtype) for size in sizes]
    tensors[-1] = tensors[-1].to(memory_format=torch.channels_last)
    tensors.append(torch.randn(fused.BLOCK + 4, device=DEVICE).to(dtype)[1:])  # not aligned
    model = nn.ParameterList(tensors)
    return model.append(model[3])  # tied


def wander(model):
    for parameter in model.parameters():
        parameter.data.add_(torch.randn(parameter.shape).to(parameter))


def in_kernel(average):
    return set(average._tracker.shadows._fused)


@pytest.mark.parametrize(("averages", "error"), [(F64, 1e-13), (F32, 2e-6), (BF16, 0.08)])
@pytest.mark.parametrize("weights", [F64, F32, F16, BF16])
def test_against_float64(weights, averages, error):
    decays = [0.3, 0.9, 0, 1]
    average = ema.StateDictEMA(model := awkward(weights), decays, dtype=averages)
    assert in_kernel(average) == set(dict(model.named_parameters()))
    expected = [{n: t.to(F64, copy=True) for n, t in model.state_dict().items()} for _ in decays]
    for _ in range(2):
        wander(model)
        raw = copy.deepcopy(model.state_dict())
        average.update()
        for decay, reference in zip(decays, expected, strict=True):
            reference |= {
                n: decay * reference[n] + (1 - decay) * t.double() for n, t in raw.items()
            }
    assert_same(model.state_dict(), raw)
    for name, reference in zip(average.names, expected, strict=True):
        found = {key: value.double() for key, value in average.weights(name).items()}
        torch.testing.assert_close(found, reference, rtol=0, atol=error)


def test_what_it_cannot_take_goes_down_the_plain_path():
    tensors = {"gaps": torch.ones(6, 8, device=DEVICE)[:, ::2], "dense": torch.ones(3).to(DEVICE)}
    tensors["complex"] = torch.ones(3, dtype=torch.complex64, device=DEVICE)
    average = ema.StateDictEMA(tensors, [0.5, 0.75])
    for tensor in tensors.values():
        tensor.fill_(3)
    average.update()
    assert in_kernel(average) == {"dense"}
    assert all((tensor == 1.5).all() for tensor in average.weights("ema-0.75").values())


def test_every_average_of_an_odd_size_is_aligned():
    average = ema.StateDictEMA(awkward(BF16)[:7], [0.5, 0.9, 0.99], dtype=BF16)
    for _ in range(2):
        ((table, _),) = average._tracker.shadows._launches.tables.values()
        assert not (table[:, :3] % 16).any()
        average.load_state_dict(average.state_dict())


@pytest.mark.parametrize("sign", [1, -1])
def test_it_rounds_without_bias_and_independently(sign):
    """Each update is an eighth of bfloat16's resolution."""
    weights = [torch.full((size,), sign * 1.0, device=DEVICE) for size in (4 * fused.BLOCK,) * 2]
    average, decay, steps = ema.StateDictEMA(weights, 0.999, dtype=BF16), 0.999, 16
    for weight in weights:
        weight.mul_(2)
    for _ in range(steps):
        average.update()
    moved = sign * torch.stack(average.weights()).double() - 1
    assert moved.mean().item() == pytest.approx(1 - decay**steps, rel=0.02)
    chance = (1 - decay) * 128  # of one step up; independent draws make the count binomial
    assert (moved * 128).var().item() == pytest.approx(steps * chance * (1 - chance), rel=0.08)
    neighbours = torch.stack([moved[0, 1:], moved[0, :-1], moved[1, 1:]])
    assert (neighbours.corrcoef().cpu() - torch.eye(3)).abs().max() < 0.05


@pytest.mark.filterwarnings("ignore:the loaded state changes")
@pytest.mark.parametrize("averages", [F32, BF16])
def test_it_resumes_exactly(averages):
    average = ema.StateDictEMA(model := awkward(BF16), [0.9, 0.99], dtype=averages)
    wander(model)
    average.update()
    resumed = ema.StateDictEMA(twin := copy.deepcopy(model))
    resumed.load_state_dict(average.state_dict())
    wander(model)
    twin.load_state_dict(model.state_dict())
    for each in (average, resumed):
        each.update()
    assert_same(resumed.state_dict(), average.state_dict())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("averages", [F32, BF16])
def test_a_nan_shows_until_a_sync(averages):
    average = ema.StateDictEMA([weight := torch.ones(5, device=DEVICE)], [0.5, 0.9], dtype=averages)
    weight.view(torch.int32).fill_(0x7FFFFFFF)  # the NaN that CUDA makes
    average.update()
    weight.copy_(torch.tensor([1.00390625, 1.01171875, -1.005, 0, math.inf]))  # two are ties
    average.sync("ema-0.9")
    assert average.weights("ema-0.5")[0].isnan().all()
    assert_same(average.weights("ema-0.9")[0], weight.to(averages))


def test_check_finite_sees_its_tensors():
    average = ema.StateDictEMA(model := awkward(F32), check_finite=True)
    model[4].data[9] = math.inf
    with pytest.raises(FloatingPointError, match="4 is not finite"):
        average.update()


def test_it_follows_weights_that_move():
    average = ema.StateDictEMA(tree := {"w": torch.zeros(3, device=DEVICE)}, 0.5)
    tree["w"] = torch.full((3,), 2, device=DEVICE, dtype=BF16)
    average.update()
    assert average.weights()["w"].tolist() == [1, 1, 1]


def test_the_probe_notices_a_kernel_that_disagrees(monkeypatch):
    monkeypatch.setattr(fused, "_in_float32", lambda rate: (rate * 1.001, 0.0))
    with pytest.warns(UserWarning, match="differs from the plain path"):
        average = ema.StateDictEMA([weight := torch.zeros(3, device=DEVICE)], 0.5)
    weight.fill_(2)
    average.update()
    assert not in_kernel(average) and average.weights()[0].tolist() == [1, 1, 1]


def test_float32_is_within_a_rounding_of_the_plain_path():
    live, start = torch.randn(2, 3 * fused.BLOCK + 5, device=DEVICE)
    ours, plain, rates = start.repeat(3, 1), start.repeat(3, 1), [1e-4, 0.4, 0.6]
    fused.Launches([(live, ours)]).run(rates, 0)
    plan.Plan({"w": live}, {"w": plain}, []).run(rates, 0)
    torch.testing.assert_close(ours, plain, rtol=0, atol=5e-7)


def test_an_offset_beyond_32_bits():
    """The table says that these are the last elements of a tensor that begins far earlier."""
    live, stack = torch.full((5,), 2.0, device=DEVICE), torch.zeros(2, 5, device=DEVICE)
    launches, before = fused.Launches([(live, stack)]), 1 << 33
    ((table, _),) = launches.tables.values()
    table += table.new_tensor([-4 * before, -4 * before, 0, before, -before // fused.BLOCK])
    launches.run([0.5, 0.25], 0)
    assert stack.tolist() == [[1] * 5, [0.5] * 5]
