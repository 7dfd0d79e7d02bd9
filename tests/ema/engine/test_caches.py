"""Modules that remember what they computed from their weights."""

import copy

import pytest
import timm
import torch
from torch import nn

from tests.ema.conftest import one_strategy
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


@one_strategy
@torch.no_grad()
def test_levit_gives_each_side_its_own_outputs(rig):
    r, inputs = rig(timm.create_model("levit_128s", img_size=64), 0.5), torch.randn(2, 3, 64, 64)
    for name, parameter in r.model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * (1 if "attention_biases" in name else 0.05))
    r.step()
    model = r.model.eval()
    raw, averaged = (uncached(model, w, inputs) for w in (snapshot(model), r.avg.weights()))
    assert model(inputs).equal(raw) and not raw.equal(averaged)
    frozen = copy.deepcopy(model).requires_grad_(False)  # which may take other kernels
    assert r.avg.module()(inputs).equal(uncached(frozen, r.avg.weights(), inputs))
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


def test_mixed_modes_stay_and_a_module_may_refuse_to_train(rig):
    r = rig(Particular(nn.Linear(2, 2), nn.Dropout(), Particular(nn.Dropout())).eval())
    r.wander()
    r.model[1].train()
    raw, modes = snapshot(r.model), [module.training for module in r.model.modules()]
    with r.avg.applied():
        assert [module.training for module in r.model.modules()] == modes
    assert [module.training for module in r.model.modules()] == modes
    r.model.fails = True
    with r.avg.applied():
        assert_same(snapshot(r.model), r.avg.weights())
    assert_same(snapshot(r.model), raw)
    assert [module.training for module in r.model.modules()] == modes


class Merging(nn.Module):
    """Like loralib's layers, it adds its adapter to a frozen base while in eval mode."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.tensor([8.0]), requires_grad=False)
        self.adapter = nn.Parameter(torch.zeros(1))

    def train(self, mode=True):
        if mode != self.training:
            self.base.data += -self.adapter.data if mode else self.adapter.data
        self.adapter.requires_grad_(mode)
        return super().train(mode)

    def forward(self):
        return float(self.base + self.adapter.detach() * self.training)


def test_a_module_that_merges_in_eval_mode(rig):
    r = rig(Merging(), 0.5)
    r.model.adapter.data.fill_(2)
    r.step()
    model = r.model.eval()
    model.adapter.requires_grad_(True)
    with r.avg.applied():
        assert model() == 9
    assert (model(), r.avg.module()(), model.adapter.requires_grad) == (10, 9, True)
    r.avg.store()
    r.avg.copy_to()
    assert model() == 9
    r.avg.restore()
    assert model() == 10


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript(rig):
    frozen = torch.jit.freeze(torch.jit.script(nn.Tanh().eval()))
    r = rig(nn.Sequential(nn.Linear(2, 2), torch.jit.script(nn.Linear(2, 2)), frozen))
    r.wander()
    raw, weights = snapshot(r.model), r.avg.weights()
    with r.avg.applied():
        assert_same(snapshot(r.model), weights)
    assert_same(snapshot(r.model), raw)
