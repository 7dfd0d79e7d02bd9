"""Memory as torch's allocator counts it."""

from functools import partial

import pytest
import torch
from torch import nn

import ema
from benchmarks.memory import allocated, swap

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
COPY = 4 * 2**24


def big(device):
    sizes = [2**23, *[2**12] * 2**11]
    return nn.ParameterList(torch.randn(size, device=device) for size in sizes)


@pytest.mark.parametrize(
    ("options", "copies"), [({}, 1), ({"decay": [0.9, 0.99]}, 2), ({"dtype": "bfloat16"}, 0.5)]
)
def test_an_average_costs_one_copy_and_an_update_nothing(options, copies):
    avg, kept, _ = allocated(partial(ema.StateDictEMA, big("cpu"), **options), "cpu")
    assert 0 <= kept - copies * COPY < 17 * 2**20
    assert allocated(avg.update, "cpu")[2] < 1024


def test_applying_needs_one_backup_or_in_place_none():
    avg = ema.StateDictEMA(big("cpu"))
    assert allocated(partial(swap, avg), "cpu")[1:] == (0, COPY)
    assert allocated(partial(swap, avg, in_place=True), "cpu")[2] <= 8 * 2**20


@cuda
def test_offload_keeps_no_copy_on_the_gpu():
    avg, kept, _ = allocated(partial(ema.StateDictEMA, big("cuda"), device="cpu"), "cuda")
    assert kept <= COPY / 4
    assert allocated(avg.update, "cuda")[2] <= COPY / 4
    assert allocated(partial(swap, avg), "cuda")[2] <= COPY / 2
