"""`ema.compat` against torch_ema."""

import copy

import pytest
import torch
import torch_ema
from torch import nn
from torch.testing import assert_close

import ema
from tests.helpers import assert_same, net, snapshot, train_step


def in_order(model):
    return [p.detach() for p in model.parameters()]


@pytest.mark.parametrize("warm", [False, True])
def test_compat_is_torch_ema(warm):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    kinds = ema.compat.ExponentialMovingAverage, torch_ema.ExponentialMovingAverage
    ours, theirs = (kind(model.parameters(), 0.9, use_num_updates=warm) for kind in kinds)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))
    for step in range(12):
        train_step(model, optimizer)
        if step == 4:
            ours.decay = theirs.decay = 0.5
        if step == 6:
            states = ours.state_dict(), copy.deepcopy(theirs.state_dict())
            ours, theirs = (kind(model.parameters(), 0.1) for kind in kinds)
            ours.load_state_dict(states[1])
            theirs.load_state_dict(states[0])
        if step == 8:
            ours.shadow_params[0].zero_()
            theirs.shadow_params[0].zero_()
            ours = copy.deepcopy(ours)
        ours.update(model.parameters() if step % 2 else None)
        theirs.update()
        assert_close(ours.state_dict(), theirs.state_dict())
    raw = snapshot(model)
    with ours.average_parameters(), ours.average_parameters():
        assert_close(in_order(model), theirs.shadow_params)
        with pytest.raises(RuntimeError, match="leave the block"):
            ours.update()
    ours.store()
    ours.copy_to()
    ours.restore()
    assert_same(snapshot(model), raw)


def test_compat_averages_half_precision_in_float32():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    avg = ema.compat.ExponentialMovingAverage([weight], 0.9999, use_num_updates=False)
    avg.to(dtype=torch.bfloat16)
    weight.data.fill_(2)
    for _ in range(2000):
        avg.update()
    assert avg.shadow_params[0][0].item() == pytest.approx(1.1813, abs=1e-4)
