"""OptimizerEMA's averages come back with any optimizer that saved them, or loading says so."""

import copy
import io
import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import ema
from tests.helpers import assert_same, net, ones, train_step

pytestmark = pytest.mark.filterwarnings(
    "error:the optimizer's state", "ignore:torch.distributed is disabled"
)


class OwnFormat(torch.optim.SGD):
    """Runs no hooks, and has neither slots nor groups in its state."""

    def state_dict(self):
        return {"lr": self.param_groups[0]["lr"]}

    def load_state_dict(self, state_dict):
        (self.param_groups[0]["lr"],) = state_dict.values()


class Passing(torch.optim.Adam):
    def state_dict(self):
        return super().state_dict()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


def eight_bit(parameters, lr):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters, lr, min_8bit_size=16)


def make(kind=torch.optim.Adam, steps=0, decay=(0.5, 0.9)):
    model = net()
    optimizer = kind(model.parameters(), lr=0.1)
    avg = ema.OptimizerEMA(optimizer, model, list(decay))
    for _ in range(steps):
        train_step(model, optimizer)
    optimizer.zero_grad()
    return model, optimizer, avg


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("kind", [eight_bit, OwnFormat, Passing])
def test_an_optimizer_with_its_own_saving_and_loading(kind):
    _, optimizer, avg = make(kind, steps=3)
    state = through_a_file(optimizer.state_dict())
    model, other, resumed = make(kind)
    other.load_state_dict(state)
    assert_same(resumed.state_dict(), avg.state_dict())
    train_step(model, other)
    assert resumed.step == 4

    del state["ema"]
    with pytest.warns(UserWarning, match="holds no averages") as warned:
        other.load_state_dict(state)
    assert len(warned) == 1
    resumed.detach()
    assert "ema" not in other.state_dict()


def test_a_copy_of_such_an_optimizer_has_its_own_average():
    _, optimizer, avg = make(Passing, steps=1)
    other, copied = copy.deepcopy((optimizer, avg))
    other.step()
    assert (optimizer.state_dict()["ema"]["step"], other.state_dict()["ema"]["step"]) == (1, 2)
    assert copied.step == 2


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, eight_bit])
def test_a_distributed_checkpoint(tmp_path, kind):
    model, optimizer, avg = make(kind, steps=3)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    assert avg.step == 3  # torch steps an optimizer that has no slots, to create them
    model, optimizer, resumed = make(kind)
    dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, state)
    assert_same(resumed.state_dict(), avg.state_dict())
    assert "ema" not in optimizer.param_groups[0]


@pytest.mark.filterwarnings("ignore:the loaded state changes")
@pytest.mark.parametrize("full", [False, True])
def test_a_distributed_state_dict_restores_the_names(tmp_path, full):
    options = StateDictOptions(full_state_dict=full)
    model, optimizer, avg = make(steps=3)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    torch.save({"model": model.state_dict(), "optimizer": state}, tmp_path / "file.pt")
    assert_same(ema.read_checkpoint(tmp_path / "file.pt", net()).weights, avg.weights())
    model, optimizer, resumed = make(decay=[ema.Warmup(0.1), 0.2])
    set_optimizer_state_dict(model, optimizer, through_a_file(state), options=options)
    assert_same(resumed.state_dict(), avg.state_dict())


@pytest.mark.parametrize(
    "options",
    [{}, {"full_state_dict": True}, {"flatten_optimizer_state_dict": True}],
    ids=["sharded", "full", "flat"],
)
def test_a_distributed_state_dict_without_averages_says_so(options):
    options = StateDictOptions(**options)
    model, optimizer, avg = make(steps=3)
    if not options.flatten_optimizer_state_dict:  # which has no room for them
        avg.detach()
    state = get_optimizer_state_dict(model, optimizer, options=options)
    model, optimizer, _ = make()
    with pytest.warns(UserWarning, match="holds no averages; they start"):
        set_optimizer_state_dict(model, optimizer, state, options=options)


def test_the_stored_form_in_a_group():
    settings = dict.fromkeys(["dtype", "include", "exclude", "buffers", "sync_every"])
    header = {
        "format": "ema",
        "version": 1,
        "step": 7,
        "settings": settings | {"every": 1, "start": 0, "check_finite": False},
        "schedules": {"ema-0.5": {"kind": "constant", "decay": 0.5}},
        "pending": [1.0],
        "aliases": {},
    }
    optimizer = torch.optim.SGD((model := ones()).parameters())
    state, avg = optimizer.state_dict(), ema.OptimizerEMA(optimizer, model)
    averages = [{"weight": torch.zeros(3, 3)}]
    state["param_groups"][0]["ema"] = {"ema_header": json.dumps(header), "averages": averages}
    optimizer.load_state_dict(state)
    assert_same([avg.step, avg.weights("ema-0.5")], [7, averages[0]])
