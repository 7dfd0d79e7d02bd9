"""Objects in a file neither run nor stop its tensors from being read."""

import argparse
import collections
import datetime
import enum
import functools
import io
import pickle
import subprocess
import sys
import types
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from safetensors.torch import save_file

import ema
from tests.helpers import assert_same, net, ones, snapshot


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


def touching(marker):
    return Calls(exec, f"open({str(marker)!r}, 'w')")


def distributed_checkpoints(folder, **more):
    folders = [folder / f"step-{step}" for step in (1, 2)]
    for each in folders:
        weights = {f"model/{name}": value for name, value in ones().state_dict().items()}
        dcp.save(weights | more, checkpoint_id=each)
    return folders


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
class TestDistributedCheckpoints:
    def test_an_object_beside_the_weights_never_runs(self, tmp_path):
        folders = distributed_checkpoints(tmp_path)
        for folder in folders:
            state = {"random": torch.ones(3), "task": touching(tmp_path / "ran")}
            torch.save(state, folder / "state.pt")
        ema.average_checkpoints(folders).save(tmp_path / "mean.pt")
        assert_same(torch.load(tmp_path / "mean.pt"), ones().state_dict())
        assert not (tmp_path / "ran").exists()

    def test_an_object_in_the_metadata_is_refused(self, tmp_path):
        folders = distributed_checkpoints(tmp_path)
        file = folders[0] / ".metadata"
        metadata = replace(pickle.loads(file.read_bytes()), storage_meta=touching(tmp_path / "ran"))
        file.write_bytes(pickle.dumps(metadata))
        with pytest.raises(ValueError, match="would run code"):
            ema.average_checkpoints(folders)
        assert not (tmp_path / "ran").exists()

    def test_an_object_among_the_values_is_refused(self, tmp_path):
        folders = distributed_checkpoints(tmp_path, step=touching(tmp_path / "ran"))
        with pytest.raises(ValueError, match="would run code"):
            ema.average_checkpoints(folders)
        assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["pytorch_model.bin", "ema.pt", "optimizer.bin", "custom_checkpoint_0.pkl"]
)
@pytest.mark.parametrize("saved_by", ["torch", "pickle"])
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_no_file_of_a_folder_runs(tmp_path, monkeypatch, name, saved_by):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    content, buffer = (
        {"model": ones().state_dict(), "more": touching(tmp_path / "ran")},
        io.BytesIO(),
    )
    (torch.save if saved_by == "torch" else pickle.dump)(content, buffer)
    folders = [tmp_path / f"checkpoint-{step}" for step in (1, 2)]
    for folder in folders:
        folder.mkdir()
        (folder / name).write_bytes(buffer.getvalue())
        if name != "pytorch_model.bin":
            save_file(ones().state_dict(), folder / "model.safetensors")
    # Whether the object is skipped or the file refused, it must not run.
    with suppress(ValueError):
        ema.read_checkpoint(folders[0], ones())
    with suppress(ValueError):
        ema.average_checkpoints(folders).save(tmp_path / "mean")
    assert not (tmp_path / "ran").exists()
