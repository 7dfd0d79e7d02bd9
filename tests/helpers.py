import copy

import torch
from torch import nn


def ones(dtype=torch.float32, size=3):
    model = nn.Linear(size, size, bias=False).to(dtype)
    nn.init.ones_(model.weight)
    return model


def net():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(first, second, path=""):
    """Bit-equality of any nested state."""
    if isinstance(first, dict):
        assert first.keys() == second.keys(), path
        for key in first:
            assert_same(first[key], second[key], f"{path}/{key}")
    elif isinstance(first, list | tuple):
        assert len(first) == len(second), path
        for index, (a, b) in enumerate(zip(first, second, strict=True)):
            assert_same(a, b, f"{path}/{index}")
    elif isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype and torch.equal(first, second), path
    elif hasattr(first, "shape"):
        assert (first == second).all(), path
    else:
        assert first == second, path


def train_step(model, optimizer, inputs=None):
    optimizer.zero_grad()
    model(torch.randn(8, 4) if inputs is None else inputs).square().mean().backward()
    optimizer.step()
