"""What the library writes has the permissions of any other new file."""

import os
import stat

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ema
from ema.files import save_tensors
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
