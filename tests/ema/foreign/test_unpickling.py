"""Objects in a file neither run nor stop its tensors from being read."""

import argparse
import collections
import datetime
import enum
import functools
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import ema
from tests.helpers import assert_same, net, snapshot


class Split(enum.Enum):
    TRAIN = 1


class Settings(dict):
    class Nested:
        pass


class History(list):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_that_are_not_needed(tmp_path, monkeypatch, zipped):
    gone = types.ModuleType("not_installed")
    gone.Config = type("Config", (), {"__module__": gone.__name__})
    raw, average = snapshot(net()), snapshot(net())
    content = Settings(
        model=raw,
        model_ema=average,
        global_step=np.int64(7),
        args=Settings(model_ema_decay=np.float32(0.5), root=Path("data")),
        config=OmegaConf.create({"a": {"b": [1, "${c}"]}, "c": 2}),
        others=[gone.Config(), Settings.Nested()],
        lists=[History([1, 2]), collections.deque([1])] if torch.__version__ >= "2.10" else [],
        by_split={Split.TRAIN: collections.defaultdict(list, a=[1]), gone.Config: {Split.TRAIN}},
        more=[
            np.random.get_state(),
            np.str_("a"),
            datetime.date.today(),
            functools.partial(max, 1),
        ],
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, gone.__name__, gone)
        torch.save(content, tmp_path / "file.pt", _use_new_zipfile_serialization=zipped)
    allowed = set(torch.serialization.get_safe_globals())
    found = ema.read_checkpoint(tmp_path / "file.pt", net())
    assert_same([found.weights, found.raw, found.step, found.decay], [average, raw, 7, 0.5])
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_an_object_never_runs(tmp_path):
    marker, weights = tmp_path / "ran", snapshot(net())
    calls = [
        Calls(marker.touch),
        Calls(exec, f"open({str(marker)!r}, 'w')"),
        Calls(subprocess.call, ["touch", str(marker)]),
    ]
    torch.save({"state_dict": weights, "extras": calls}, tmp_path / "file.pt")
    assert_same(ema.read_checkpoint(tmp_path / "file.pt", net()).raw, weights)
    assert not marker.exists()


def test_an_object_that_the_model_needs_is_refused(tmp_path):
    class WithState(torch.nn.Linear):
        def get_extra_state(self):
            return {"settings": argparse.Namespace(size=1)}

    torch.save(WithState(1, 1).state_dict(), tmp_path / "file.pt")
    with pytest.raises(ValueError, match=r"pickled argparse\.Namespace in _extra_state"):
        ema.read_checkpoint(tmp_path / "file.pt", WithState(1, 1))
