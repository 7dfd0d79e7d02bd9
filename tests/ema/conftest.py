import pytest
import torch

import ema
from ema.engine import chunks, offload, plan, shadows

STRATEGIES = ["state_dict", "parameter_list", "optimizer_state", "rollout"]
PATHS = ["as shipped", "tiny chunks", "as on a GPU", "offloaded"]

# For long tests of the engine that all strategies share: `make test-slow` runs the others.
one_strategy = pytest.mark.parametrize(
    "strategy", [STRATEGIES[0], *(pytest.param(s, marks=pytest.mark.slow) for s in STRATEGIES[1:])]
)


class Rig:
    """A model under any strategy. `step` is an optimizer step that leaves the weights alone."""

    def __init__(self, strategy, model, decay=0.9, **options):
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        self.avg = ema.create(strategy, model, self.optimizer, decay=decay, **options)

    def step(self, times=1):
        for _ in range(times):
            self.optimizer.step()
            self.avg.update()

    def fill(self, value):
        for parameter in self.model.parameters():
            parameter.data.fill_(value)

    def wander(self, times=3, generator=None):
        for _ in range(times):
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    noise = torch.randn(parameter.shape, generator=generator)
                    parameter.data.add_(noise.to(parameter))
            self.step()

    def value(self, key="weight", name=None):
        return self.avg.weights(name)[key].flatten()[0].item()


# `rollout` tracks what `parameter_list` does, and has quick tests of its own.
@pytest.fixture(params=[*STRATEGIES[:-1], pytest.param("rollout", marks=pytest.mark.slow)])
def strategy(request):
    return request.param


@pytest.fixture
def rig(strategy):
    return lambda model, decay=0.9, **options: Rig(strategy, model, decay, **options)


@pytest.fixture(params=PATHS[:2])
def any_size(request, monkeypatch):
    """Sends small test models down the paths of big ones too."""
    take_path(monkeypatch, request.param)


def take_path(monkeypatch, path):
    if path == "as shipped":
        return
    if path == "as on a GPU":
        monkeypatch.setattr(chunks, "is_host", lambda _: False)
    if path == "offloaded":
        monkeypatch.setattr(offload, "suits", lambda *_: True)
    monkeypatch.setattr(shadows, "SMALL", 6)
    monkeypatch.setattr(chunks, "CHUNK", 16)
    monkeypatch.setattr(chunks, "DEVICE_CHUNK", 24)
    monkeypatch.setattr(plan, "_QUICK_CAT", 8)
