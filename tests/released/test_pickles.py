"""Averages that a release pickled open, and go on as they would have there."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.cli import ROOT
from tests.helpers import assert_same
from tests.released.store import go_on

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
