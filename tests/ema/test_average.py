"""Nothing inside applied() harms an average, and no setting changes in silence."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn

import ema
from tests.helpers import assert_same, net, ones, snapshot


def big():
    return nn.Sequential(nn.Embedding(1100, 1000, max_norm=0.1), nn.Linear(1000, 1100))


WRITES = {
    "load": lambda model: model.load_state_dict(big().state_dict()),
    "assign": lambda model: model.load_state_dict(big().state_dict(), assign=True),
    "through data": lambda model: model[1].weight.data.mul_(2),
    "new data": lambda model: setattr(model[1].weight, "data", torch.zeros(3)),
    "renormalise": lambda model: model(torch.arange(1100)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("given", ["module", "list"])
def test_a_write_inside_a_block_changes_nothing(write, given):
    model = big()
    parameters = list(model.parameters())
    avg = ema.ParameterListEMA(model if given == "module" else parameters, 0.5)
    for parameter in parameters:
        parameter.data.add_(1)
    avg.update()
    raw, state = [p.detach().clone() for p in parameters], avg.state_dict()
    with avg.applied():
        WRITES[write](model)
    assert_same([[p.detach() for p in parameters], avg.state_dict()], [raw, state])
    assert given == "list" or all(map(torch.Tensor.is_set_to, model.parameters(), parameters))


def test_merging_adapters(rig):
    r = rig(peft.get_peft_model(net().eval(), peft.LoraConfig(target_modules=["0", "3"])), 0.5)
    r.wander()
    inputs, averages, raw = torch.randn(8, 4), r.avg.state_dict()["averages"], snapshot(r.model)
    with r.avg.applied():
        expected = r.model(inputs)
    torch.testing.assert_close(r.avg.module().merge_and_unload()(inputs), expected)
    assert_same(snapshot(r.model), raw)

    with pytest.warns(UserWarning, match=r"lora_A.*do it on module\(\)"), r.avg.applied():
        r.model.merge_and_unload()
    assert_same([r.avg.state_dict()["averages"], r.avg.weights()], [averages, averages["ema-0.5"]])
    with pytest.raises(RuntimeError, match="left the model"):
        r.avg.module()


@pytest.mark.parametrize("option", ["decay", "every", "start", "dtype", "device", "exclude"])
def test_an_option_cannot_be_assigned(rig, option):
    with pytest.raises(AttributeError, match=f"pass {option}="):
        setattr(rig(ones()).avg, option, 0.5)


def test_a_subclass_may_declare_attributes_of_those_names():
    class Own(ema.StateDictEMA):
        decay = None

        def __init__(self, model, decay):
            self.decay = decay
            super().__init__(model, decay)
            self._lock = None

    (avg := Own(ones(), 0.5)).update()
    assert avg.decay == 0.5


def test_loading_warns_of_the_settings_that_it_replaces(rig):
    state = rig(ones(), 0.9, every=3).avg.state_dict()
    r = rig(ones(), 0.5, every=2)
    with pytest.warns(UserWarning, match=r"decay=0\.5.*decay=0\.9.*every from 2 to 3") as caught:
        r.avg.load_state_dict(state)
    assert r.avg.decays == {"ema-0.9": 0.9} and caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        r.avg.load_state_dict(state)
        for kind in (ema.ParameterListEMA, ema.RolloutEMA):
            kind(r.model).load_state_dict(state)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("saved", "kept", "expected"),
    [
        (0.5, 0.25, [4.25]),
        (0.5, [0.25, 1], [4.25, 2]),
        ([0.5, 0], [0.25, 1], [4.25, 3]),
        ([0.5, 0], [0, 0.25], [5, 4.25]),
        ({"a": 0.5, "b": 0}, {"b": 0.5, "c": 1}, [4, 2]),
        ({"a": 0.5, "b": 0}, {"b": 0.5}, [4]),
    ],
)
def test_keep_settings(rig, saved, kept, expected):
    first = rig(ones(), saved)
    first.fill(3)
    first.step()
    r = rig(copy.deepcopy(first.model), kept, keep_settings=True)
    r.optimizer.load_state_dict(first.optimizer.state_dict())
    r.avg.load_state_dict(first.avg.state_dict())
    r.fill(5)
    r.step()
    assert [r.value(name=name) for name in r.avg.names] == expected and r.avg.step == 2


def test_settings_that_cannot_be_kept(rig):
    state = rig(model := net(), [0.5, 0.9]).avg.state_dict()
    with pytest.raises(ValueError, match="give as many decays"):
        rig(model, 0.1, keep_settings=True).avg.load_state_dict(state)
    with pytest.raises(ValueError, match="exclude=None"):
        rig(model, 0.5, exclude="*.bias", keep_settings=True).avg.load_state_dict(state)
