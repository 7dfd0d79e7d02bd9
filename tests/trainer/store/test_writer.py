import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem

from tests.helpers import assert_same
from trainer.store import writer


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_host_holds_one_tensor_at_a_time_and_pins_none(tmp_path, monkeypatch):
    tensors = {name: torch.randn(size) for name, size in zip("abc", (9, 300, 70), strict=True)}
    expected, written, held = {name: t.clone() for name, t in tensors.items()}, [], []
    save = torch.save

    def watched(tensor, *arguments):
        written.append(tensor)
        held.append(sum(each.untyped_storage().nbytes() for each in written))
        save(tensor, *arguments)

    with monkeypatch.context() as on_cuda:
        on_cuda.setattr(torch.cuda, "is_available", lambda: True)
        on_cuda.delattr(filesystem, "_OverlappingCpuLoader")  # it is the one that pins
        on_cuda.setattr(torch, "save", watched)
        writer.save(tensors, tmp_path, no_dist=True)
    assert sorted(held) == [36, 280, 1200]
    loaded = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert_same([tensors, loaded], [expected, expected])
