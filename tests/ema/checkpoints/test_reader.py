"""What one part of the library opens, all open."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import ema
from ema.checkpoints import ArgumentError, UndecidedError, open_checkpoint
from tests.ema.checkpoints.kinds import KINDS
from tests.helpers import assert_same, net, snapshot


@pytest.mark.parametrize("save", KINDS)
def test_every_kind_is_opened_read_and_averaged(tmp_path, save):
    models, paths = [net(), net()], []
    for step, model in enumerate(models, start=1):
        (folder := tmp_path / f"step-{step}").mkdir()
        paths.append(save(model, folder))
    first, second = map(snapshot, models)

    opened = open_checkpoint(paths[0])
    assert_same({name: opened.get(name).load() for name in sorted(opened.keys())}, first)
    assert_same(ema.read_checkpoint(paths[0], net()).raw, first)

    mean = {name: ((first[name] + t) / 2).to(t.dtype) for name, t in second.items()}
    average = ema.average_checkpoints(paths)
    torch.testing.assert_close(average.weights, mean)
    average.save(tmp_path / "mean")
    torch.testing.assert_close(ema.read_checkpoint(tmp_path / "mean", net()).raw, mean)


def test_a_recordings_files_are_checkpoints_too(tmp_path):
    recorder = ema.posthoc.Recorder(model := net(), tmp_path, snapshot_every=1)
    recorder.update()
    assert_same(ema.read_checkpoint(tmp_path / "raw.safetensors", net()).raw, snapshot(model))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_average_in_a_distributed_checkpoint(tmp_path):
    raw, average = snapshot(net()), snapshot(net())
    dcp.save({"model": raw, "ema": average, "step": 7}, checkpoint_id=tmp_path)
    found = ema.read_checkpoint(tmp_path, net())
    assert_same([found.weights, found.raw, found.step], [average, raw, 7])


@pytest.mark.filterwarnings("ignore:Validating sparse")
def test_a_sparse_tensor_is_read_but_not_averaged(tmp_path):
    model = net()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    for step in (1, 2):
        torch.save(model.state_dict(), tmp_path / f"{step}.pt")
    assert ema.read_checkpoint(tmp_path / "1.pt", model).raw["graph"].to_dense().equal(torch.eye(3))
    with pytest.raises(ValueError, match=r"1\.pt: graph is sparse"):
        ema.average_checkpoints(tmp_path)


def test_errors_have_fields_for_another_program_to_word(tmp_path):
    for name in "ab":
        content = {"state_dict": snapshot(net()), "ema_state_dict": snapshot(net())}
        torch.save(content, tmp_path / f"{name}.pt")
    with pytest.raises(UndecidedError, match=r"a\.pt: the average could be in") as undecided:
        ema.read_checkpoint(tmp_path / "a.pt", net())
    assert list(undecided.value.choices) == ["mmengine", "ema_state_dict"]
    with pytest.raises(ArgumentError, match="give `steps`") as lacking:
        ema.average_checkpoints(tmp_path, 0.9)
    assert lacking.value.argument == "steps" and "give --at," in lacking.value.message("--at")


@pytest.mark.filterwarnings("ignore:torch.distributed")
@pytest.mark.parametrize("save", [torch.save, lambda state, to: dcp.save(state, checkpoint_id=to)])
@pytest.mark.parametrize("key", ["ema", "optimizer", "optim"])
def test_our_average_is_found_beside_the_model_or_in_its_optimizer(tmp_path, save, key):
    optimizer = torch.optim.Adam((model := torch.nn.Linear(4, 2)).parameters())
    avg = ema.OptimizerEMA(optimizer, model, decay=[0.9, 0.5])
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    states = {
        "ema": avg.state_dict(),
        "optimizer": get_optimizer_state_dict(model, optimizer),
        "optim": optimizer.state_dict(),
    }
    save({"model": model.state_dict(), key: states[key]}, tmp_path / "saved")
    found = ema.read_checkpoint(tmp_path / "saved", model)
    assert_same([found.weights, found.raw], [avg.weights(), dict(model.state_dict())])
    assert (found.step, found.decay) == (3, 0.9)
