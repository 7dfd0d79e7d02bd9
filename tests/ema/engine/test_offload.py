"""Updates in the background. The CPU stands in for the GPU, through torch's own stream stubs."""

import copy
import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import ema
from ema import sharding
from ema.engine import offload
from ema.engine.plan import Plan
from tests.ema.conftest import Rig
from tests.helpers import assert_same, net, snapshot

INPUTS = torch.ones(2, 4)


def offload_with(monkeypatch, first):
    """From now on averages are offloaded, and `first` is called before each one's arithmetic."""
    run = Plan.run
    monkeypatch.setattr(offload, "suits", lambda *_: True)
    monkeypatch.setattr(Plan, "run", lambda *given: (first(), run(*given)))


def applied(r, in_place=False):
    with r.avg.applied(in_place=in_place):
        return snapshot(r.model)


def copied(r):
    r.avg.copy_to(other := net())
    return snapshot(other)


READERS = {
    "weights": lambda r: r.avg.weights(),
    "state_dict": lambda r: r.avg.state_dict(),
    "applied": applied,
    "in place": lambda r: applied(r, in_place=True),
    "view": lambda r: r.view(INPUTS),
    "a view's state": lambda r: r.view.state_dict(),
    "module": lambda r: snapshot(r.avg.module()),
    "copy_to": copied,
    "distance": lambda r: r.avg.distance(),
    "deepcopy": lambda r: copy.deepcopy(r.avg).weights(),
    "pickle": lambda r: pickle.loads(pickle.dumps(r.avg)).weights(),
    "to": lambda r: r.avg.to(torch.float64).weights(),
    "sync": lambda r: (r.avg.sync("ema-0.9"), r.avg.state_dict()),
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gets_the_synchronous_result(monkeypatch, reader):
    def play():
        torch.manual_seed(0)
        r = Rig("state_dict", net(), [0.5, 0.9])
        r.view = r.avg.view()
        r.view(INPUTS)
        r.wander(2)
        r.fill(7)  # while the last update is still to come
        return READERS[reader](r)

    expected = play()
    offload_with(monkeypatch, lambda: time.sleep(0.03))
    assert_same(play(), expected)


def test_training_waits_only_for_the_copy(monkeypatch, rig):
    offload_with(monkeypatch, lambda: go.wait(60))
    go, r = threading.Event(), rig(torch.nn.Linear(1, 1), 0)
    r.fill(2)
    r.step()
    r.fill(3)
    go.set()
    assert r.value() == 2


def test_a_failure_in_the_background_is_not_lost(monkeypatch):
    offload_with(monkeypatch, lambda: 1 / 0)
    (average := ema.StateDictEMA(net())).update()
    for use in (average.weights, average.update, average.state_dict):
        with pytest.raises(ZeroDivisionError):
            use()


def test_check_finite_sees_the_live_weights(monkeypatch):
    offload_with(monkeypatch, lambda: None)
    r = Rig("state_dict", net(), check_finite=True)
    r.wander(1)
    r.model[0].bias.data[0] = torch.inf
    with pytest.raises(FloatingPointError, match=r"0\.bias"):
        r.step()


def test_a_shard_on_the_host_stays_there(monkeypatch):
    """The mesh is of GPUs, which need not exist while nothing is moved to them."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        mesh = DeviceMesh("cuda", [0, 1])
        weight = DTensor.from_local(torch.empty(2, 3, device="meta"), mesh, [Shard(0)])
        average = sharding.as_shard_of(weight, shard := torch.ones(2, 3))
        assert average.shape == (4, 3) and average.device.type == "cpu"
        assert sharding.shard_for(weight, average).data_ptr() == shard.data_ptr()
    finally:
        dist.destroy_process_group()
