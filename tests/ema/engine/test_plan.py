"""The plain path on an accelerator: its arithmetic on the CPU, its counts on the meta device."""

import pytest
import torch
from torch import nn

import ema
from benchmarks import counts
from ema.engine import chunks
from tests.helpers import assert_same

F32, BF16 = torch.float32, torch.bfloat16


@pytest.mark.parametrize(("weights", "averages"), [(BF16, F32), (BF16, BF16)])
def test_seven_billion_parameters_take_no_wait_and_little_scratch(weights, averages):
    found, _, scratch = counts.update(weights, averages, 1, kernel=False)
    assert found.waits == found.allocated == 0
    assert scratch < 2**27 + 2**23


def test_one_float32_average_moves_the_least_that_it_can_in_a_few_calls():
    found, least, _ = counts.update(F32, F32, 1, kernel=False)
    assert found.calls < 10 and found.bytes == pytest.approx(least, rel=1e-3)


def awkward(dtype):
    """Cut into chunks on a CPU, unaligned, permuted and strided."""
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in (5_000_003, 9001, 17, 3_000_001, 400_000)]
    tensors.append(torch.randn(33, 31, 3, 3).to(memory_format=torch.channels_last))
    return nn.ParameterList(
        [*(t.to(dtype) for t in tensors), torch.randn(300, 80).to(dtype)[:, ::2]]
    )


def averaged(dtype, kept_in=None):
    average = ema.StateDictEMA(model := awkward(dtype), [0.5, 0.9], dtype=kept_in)
    for _ in range(2):
        for parameter in model:
            parameter.data.add_(torch.randn(parameter.shape))
        average.update()
    return [average.weights(name) for name in average.names]


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16])
def test_it_gives_the_bits_of_the_plan_for_a_cpu(monkeypatch, dtype):
    expected = averaged(dtype)
    monkeypatch.setattr(chunks, "is_host", lambda _: False)
    assert_same(averaged(dtype), expected)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_it_rounds_to_bfloat16_without_bias(monkeypatch, dtype):
    exact = averaged(dtype)
    monkeypatch.setattr(chunks, "is_host", lambda _: False)
    for found, expected in zip(averaged(dtype, BF16), exact, strict=True):
        for name, value in found.items():
            error = value.float() - expected[name]
            assert value.dtype == BF16 and error.abs().max() < 0.1
            assert error.mean().abs() < 0.02 / len(error.flatten()) ** 0.5 + 1e-5


def test_cudas_nan_is_not_rounded_to_zero():
    average = ema.StateDictEMA([weight := torch.ones(64)], 0.5, dtype=BF16)
    weight.view(torch.int32).fill_(0x7FFFFFFF)
    average.update()
    assert average.weights()[0].isnan().all()
