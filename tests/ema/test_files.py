"""What the library writes has the permissions of any other new file, and leaves nothing behind."""

import os
import signal
import stat
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ema
from ema.files import atomic_output, save_tensors, scratch_beside
from tests.cli import ROOT
from tests.helpers import net

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(params=[0o022, 0o002, 0o077])
def umask(request):
    before = os.umask(request.param)
    yield request.param
    os.umask(before)


def test_everything_written_follows_the_umask(tmp_path, umask):
    out, model = tmp_path / "out", net()
    recorder = ema.posthoc.Recorder(model, out / "snapshots", snapshot_every=1)
    recorder.update()
    save_tensors(out / "export.safetensors", model.state_dict(), {})
    for step in (1, 2):
        torch.save(model.state_dict(), tmp_path / f"{step}.pt")
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / f"sharded-{step}")
    files = ema.average_checkpoints([tmp_path / "1.pt", tmp_path / "2.pt"])
    files.save(out / "mean.safetensors")
    files.save(out / "mean.pt")
    ema.average_checkpoints([tmp_path / "sharded-1", tmp_path / "sharded-2"]).save(out / "folder")
    written = list(out.rglob("*"))
    assert len(written) == 10
    for path in written:
        allowed = 0o777 if path.is_dir() else 0o666
        assert stat.S_IMODE(path.stat().st_mode) == allowed & ~umask, path


WRITER = """
import pathlib, sys
from ema.files import atomic_output
with atomic_output(pathlib.Path(sys.argv[1])) as partial:
    partial.write_text("half")
    print(partial, flush=True)
    input()
"""


def write(path):
    with atomic_output(path) as partial:
        partial.write_text("whole")


@pytest.mark.slow
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGHUP])
def test_a_partial_output_is_removed_only_once_its_writer_is_dead(tmp_path, death, monkeypatch):
    command, pipe = [sys.executable, "-c", WRITER, tmp_path / "killed"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as writer:
        partial = tmp_path / writer.stdout.readline().strip()
        write(tmp_path / "out")
        assert partial.read_text() == "half"
        writer.send_signal(death)
        writer.wait()
    with monkeypatch.context() as patch:  # another host cannot be sure that it would see the lock
        patch.setattr("platform.node", lambda: "elsewhere")
        write(tmp_path / "out")
    assert partial.exists()
    write(tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_scratch_folders_leave_each_other_and_the_users_files_alone(tmp_path):
    (tmp_path / ".mine.partial").mkdir()
    (tmp_path / ".mine.partial/lock").write_text("mine")
    (tmp_path / ".file.partial").write_text("mine")
    before = set(tmp_path.rglob("*"))
    with scratch_beside(tmp_path / "out") as scratch:
        assert not any(scratch.iterdir())
        (scratch / "candidate").write_text("kept")
        write(tmp_path / "out")
        assert (scratch / "candidate").read_text() == "kept"
    assert set(tmp_path.rglob("*")) == before | {tmp_path / "out"}
    assert (tmp_path / ".mine.partial/lock").read_text() == "mine"


def test_a_failed_output_removes_only_the_parents_that_it_made(tmp_path):
    (tmp_path / "mine").mkdir()
    with pytest.raises(KeyboardInterrupt), atomic_output(tmp_path / "mine/a/b/out") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.rglob("*")) == [tmp_path / "mine"]
    write(tmp_path / "mine/a/b/out")
    assert list((tmp_path / "mine/a/b").iterdir()) == [tmp_path / "mine/a/b/out"]
