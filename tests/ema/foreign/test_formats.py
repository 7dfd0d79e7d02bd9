"""The files that other projects write."""

import argparse
import copy
import os

import ema_pytorch
import pytest
import torch
import torch_ema
from diffusers.training_utils import EMAModel
from safetensors.torch import save_file
from timm.utils import CheckpointSaver, ModelEmaV3
from torch.optim import swa_utils
from torch.testing import assert_close

import ema
from tests.helpers import assert_same, net, snapshot, train_step


def agree(r, theirs):
    weights = r.avg.weights()
    assert_close(
        [weights[name] for name, _ in r.model.named_parameters()], [t.data for t in theirs]
    )


@pytest.fixture
def trained():
    """Raw and averaged weights that differ from each other and from a new model's."""
    models = net(), net()
    for model in models:
        train_step(model, torch.optim.SGD(model.parameters(), 0.1))
    return models


def read(tmp_path, content, model=None):
    torch.save(content, tmp_path / "file.pt")
    return ema.read_checkpoint(tmp_path / "file.pt", model or net())


def parameters(state):
    return {name: state[name].data for name, _ in net().named_parameters()}


def prefixed(prefix, model):
    return {prefix + name: value for name, value in snapshot(model).items()}


def in_order(model):
    return [p.detach() for p in model.parameters()]


def lsgm(average):
    optimizer = torch.optim.Adam(average.parameters()).state_dict()
    return optimizer | {"state": {i: {"ema": p} for i, p in enumerate(in_order(average))}}


NAMESPACE = argparse.Namespace(ema_decay=0.9)
LAYOUTS = [  # format, content, has raw, step, decay
    ("onetrainer", lambda r, a: {"decay": 0.9, "ema_parameters": in_order(a)}, False, None, 0.9),
    ("openfold", lambda r, a: {"params": snapshot(a), "decay": 0.9}, False, None, 0.9),
    (
        "openfold",
        lambda r, a: {
            "ema": {"params": snapshot(a), "decay": 0.9},
            "state_dict": prefixed("model.", r),
            "global_step": 7,
        },
        True,
        7,
        0.9,
    ),
    ("lsgm", lambda r, a: lsgm(a), False, None, None),
    (
        "lsgm",
        lambda r, a: {
            "optimizerG": lsgm(a),
            "netG_dict": prefixed("module.", r),
            "global_step": 7,
            "args": NAMESPACE,
        },
        True,
        7,
        0.9,
    ),
    (
        "lsgm",
        lambda r, a: {"dae_optimizer": lsgm(a), "dae_state_dict": snapshot(r), "global_step": 7},
        True,
        7,
        None,
    ),
    ("rt_detr", lambda r, a: {"module": snapshot(a), "updates": 7}, False, 7, None),
    (
        "rt_detr",
        lambda r, a: {
            "ema": {"module": snapshot(a), "updates": 7, "warmups": 9},
            "model": prefixed("module._orig_mod.", r),
        },
        True,
        7,
        None,
    ),
    (
        "mmengine",
        lambda r, a: {
            "state_dict": snapshot(a),
            "ema_state_dict": prefixed("module.", r) | {"steps": torch.tensor(7)},
        },
        True,
        7,
        None,
    ),
    (
        "mmengine",
        lambda r, a: {"state_dict": snapshot(a), "ema_state_dict": snapshot(r)},
        True,
        None,
        None,
    ),
]


@pytest.mark.filterwarnings("ignore:the .* state has no step")
@pytest.mark.parametrize(("format", "content", "has_raw", "step", "decay"), LAYOUTS)
def test_layouts(tmp_path, trained, rig, format, content, has_raw, step, decay):
    raw, average = trained
    found = read(tmp_path, content(raw, average))
    assert (found.format, found.step, found.decay) == (format, step, decay)
    assert_same(parameters(found.weights), parameters(snapshot(average)))
    assert_same(found.raw, snapshot(raw) if has_raw else None)
    net().load_state_dict(found.weights)
    r = rig(raw)
    r.avg.load_state_dict(content(raw, average))
    agree(r, average.parameters())


def test_files_that_peers_write(tmp_path, trained):
    raw, average = trained
    optimizer = torch.optim.SGD(raw.parameters())
    arguments = argparse.Namespace(model="net", model_ema_decay=0.9)
    saver = CheckpointSaver(raw, optimizer, arguments, ModelEmaV3(average), checkpoint_dir=tmp_path)
    saver.save_checkpoint(0)
    found = ema.read_checkpoint(tmp_path / "last.pth.tar", net())
    assert_same(
        [found.format, found.decay, found.weights, found.raw],
        ["timm", 0.9, snapshot(average), snapshot(raw)],
    )

    peer = ema_pytorch.EMA(raw, ema_model=copy.deepcopy(average))
    found = read(tmp_path, peer.state_dict())
    assert_same(
        [found.format, found.step, found.weights, found.raw],
        ["ema_pytorch", 0, snapshot(average), snapshot(raw)],
    )

    found = read(tmp_path, swa_utils.AveragedModel(average).state_dict())
    assert_same(
        [found.format, found.weights, found.raw], ["averaged_model", snapshot(average), None]
    )

    peer = torch_ema.ExponentialMovingAverage(average.parameters(), 0.9)
    with peer.average_parameters(raw.parameters()):
        found = read(tmp_path, peer.state_dict())
    assert (found.format, found.step, found.decay) == ("torch_ema", 0, 0.9)
    assert_same(
        [parameters(found.weights), parameters(found.raw)],
        [parameters(snapshot(m)) for m in (average, raw)],
    )

    found = read(tmp_path, EMAModel(average.parameters(), 0.9).state_dict())
    assert_same(
        [found.format, parameters(found.weights)], ["diffusers", parameters(snapshot(average))]
    )

    found = read(
        tmp_path, {"model": snapshot(raw), "ema": ema.StateDictEMA(average, 0.9).state_dict()}
    )
    assert_same(
        [found.format, found.decay, found.weights, found.raw],
        ["ema", 0.9, snapshot(average), snapshot(raw)],
    )


def test_plain_weights_are_raw(tmp_path, trained):
    save_file(snapshot(trained[0]), tmp_path / "model.safetensors")
    found = ema.read_checkpoint(tmp_path / "model.safetensors", net())
    assert_same([found.format, found.weights, found.raw], ["plain", None, snapshot(trained[0])])


def test_lists_of_trainable_parameters_and_gaps(tmp_path, trained):
    raw, average = trained
    raw[0].requires_grad_(False)
    found = read(tmp_path, {"ema_parameters": in_order(average)[2:]}, raw)
    assert_same(
        [found.weights["0.bias"], found.weights["3.bias"]], [raw[0].bias.data, average[3].bias.data]
    )
    state = lsgm(average)
    del state["state"][1]
    found = read(tmp_path, {"optimizerG": state, "netG_dict": snapshot(raw)})
    assert_same(
        [found.weights["0.bias"], found.weights["3.bias"]], [raw[0].bias.data, average[3].bias.data]
    )


def test_an_lsgm_optimizer_loads_into_ours(trained):
    raw, average = trained
    optimizer = torch.optim.Adam(raw.parameters())
    train_step(raw, optimizer)
    state = copy.deepcopy(optimizer.state_dict())
    for index, value in enumerate(in_order(average)):
        state["state"][index]["ema"] = value
    avg = ema.OptimizerEMA(optimizer, raw, decay=0.9)
    optimizer.load_state_dict(state)
    assert_same(parameters(avg.weights()), parameters(snapshot(average)))
    assert "ema" not in optimizer.state_dict()["state"][0]


def test_a_list_of_parameters_loads_where_buffers_are_copied(trained):
    avg = ema.StateDictEMA(trained[0], buffers="copy")
    avg.load_state_dict({"decay": 0.9, "ema_parameters": in_order(trained[1])})
    assert_same(avg.weights(), snapshot(trained[0]) | parameters(snapshot(trained[1])))


def test_a_warm_up_that_would_wipe_the_loaded_average_warns(trained):
    with pytest.warns(UserWarning, match="no step count"):
        ema.StateDictEMA(trained[0], ema.Warmup(0.9)).load_state_dict(
            {"params": snapshot(trained[1])}
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"alpha": 1, "beta": [2]}, "unknown layout: found the keys alpha, beta"),
        ({"model": snapshot(net()), "model_ema": snapshot(net())}, "unknown layout"),
        ([1], "found a list"),
        (
            {"ema_parameters": in_order(net())[:3]},
            "found 3 parameters in order, but the model has 6",
        ),
        ({"ema_parameters": in_order(net())[::-1]}, r"shape \(2,\) for 0\.weight"),
        ({"params": snapshot(net()[:2])}, r"lack 3\.weight"),
        ({"ema": net(), "updates": 3}, r"pickled torch.*\['ema'\]\.state_dict\(\)"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_file_never_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(ValueError, match="would run code"):
        read(tmp_path, {"ema": MakesAFolder()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 5, 500])
def test_a_truncated_file(tmp_path, keep):
    torch.save(snapshot(net()), path := tmp_path / "file.pt")
    os.truncate(path, keep)
    with pytest.raises(ValueError, match="damaged"):
        ema.read_checkpoint(path, net())
