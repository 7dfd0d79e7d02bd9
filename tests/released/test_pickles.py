"""Averages that a release pickled open, and go on as they would have there."""

import io
import pickle
from pathlib import Path

import pytest
import torch

import ema
from tests.cli import ROOT
from tests.helpers import assert_same
from tests.released.store import AVERAGES, go_on

STORED = {
    f"{file.parent.name}-{name}": case
    for file in sorted(ROOT.glob("tests/fixtures/*/pickles.pt"))
    for name, case in torch.load(file, weights_only=True).items()
}


@pytest.mark.parametrize("name", STORED)
def test_a_pickled_average_opens_and_goes_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer, average = pickle.loads(STORED[name]["pickle"])
    if name.endswith("-stored"):
        with pytest.raises(RuntimeError, match="call restore"):
            average.update()
        average.restore()
    assert_same(average.state_dict(), STORED[name]["state"])
    go_on(model, optimizer, average, steps=2)
    assert_same(average.state_dict(), STORED[name]["later"])
    assert getattr(average, "tag", None) == ("mine" if name.endswith("-subclass") else None)
    assert any(Path().glob("snapshots/step-*")) == name.endswith("-recorder")


@pytest.mark.parametrize("name", AVERAGES)
def test_a_new_pickle_names_nothing_of_the_engine(name):
    class Noting(pickle.Unpickler):
        def find_class(self, module, kind):
            named.add(module)
            return super().find_class(module, kind)

    named = set()
    Noting(io.BytesIO(pickle.dumps(pickle.loads(STORED[f"0.1.0-{name}"]["pickle"])))).load()
    ours = {module for module in named if module.startswith("ema.")}
    assert ours <= {"ema.strategies", "ema.posthoc.recorder"}


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(ema.pickles, "VERSION", 99)
        content = pickle.dumps(ema.StateDictEMA(torch.nn.Linear(1, 1)))
    with pytest.raises(ValueError, match="version 99; upgrade"):
        pickle.loads(content)
