"""Modules that remember what they computed from their weights."""

import copy

import pytest
import timm
import torch
from torch import nn

from tests.helpers import assert_same, snapshot


class ByVersion(nn.Linear):
    key = None

    def forward(self, inputs):
        if self.key != self.weight._version:
            self.key, self.doubled = self.weight._version, 2 * self.weight.detach()
        return inputs @ self.doubled.T


def uncached(model, weights, inputs):
    fresh = copy.deepcopy(model).train()
    fresh.load_state_dict(weights)
    return fresh.eval()(inputs)


@torch.no_grad()
def test_levit_gives_each_side_its_own_outputs(rig):
    r, inputs = rig(timm.create_model("levit_128s", img_size=64), 0.5), torch.randn(2, 3, 64, 64)
    for name, parameter in r.model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * (1 if "attention_biases" in name else 0.05))
    r.step()
    model = r.model.eval()
    raw, averaged = (uncached(model, w, inputs) for w in (snapshot(model), r.avg.weights()))
    assert model(inputs).equal(raw) and not raw.equal(averaged)
    assert r.avg.module()(inputs).equal(averaged)
    with r.avg.applied():
        assert model(inputs).equal(averaged)
    assert model(inputs).equal(raw)
    r.avg.store()
    r.avg.copy_to()
    assert model(inputs).equal(averaged)
    r.avg.restore()
    assert model(inputs).equal(raw) and not any(module.training for module in model.modules())


@torch.no_grad()
def test_a_cache_that_watches_the_version_counter(rig):
    r, inputs = rig(ByVersion(3, 3, bias=False), [0.5, 0.9]), torch.eye(3)
    r.wander()
    for name in r.avg.names:
        with r.avg.applied(name):
            assert_same(r.model(inputs), 2 * r.avg.weights(name)["weight"].T)
    r.model.weight.add_(1)
    assert_same(r.model(inputs), 2 * r.model.weight.T)


class Particular(nn.Sequential):
    fails = False

    def train(self, mode=True):
        if self.fails:
            raise NotImplementedError
        return super().train(mode)


def test_mixed_modes_stay_and_a_failing_train_loses_nothing(rig):
    r = rig(Particular(nn.Linear(2, 2), nn.Dropout(), Particular(nn.Dropout())).eval())
    r.wander()
    r.model[1].train()
    raw, modes = snapshot(r.model), [module.training for module in r.model.modules()]
    with r.avg.applied():
        assert [module.training for module in r.model.modules()] == modes
    assert [module.training for module in r.model.modules()] == modes
    with pytest.raises(NotImplementedError), r.avg.applied():
        r.model.fails = True
    assert_same(snapshot(r.model), raw)
