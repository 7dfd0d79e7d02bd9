"""Against other libraries where they define the same thing, and on the files that they write."""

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
from torch import nn
from torch.optim import swa_utils
from torch.testing import assert_close

import ema
from tests.helpers import assert_same, net, snapshot, train_step


def torch_ema_peer(model, warm):
    peer = torch_ema.ExponentialMovingAverage(model.parameters(), 0.8, use_num_updates=warm)
    return peer, peer.update, lambda: peer.shadow_params


def diffusers_peer(model, **options):
    peer = EMAModel(model.parameters(), 0.8, **options)
    return peer, lambda: peer.step(model.parameters()), lambda: peer.shadow_params


def averaged_model_peer(model, **options):
    peer = swa_utils.AveragedModel(model, **options)
    return peer, lambda: peer.update_parameters(model), lambda: list(peer.parameters())


PEERS = {
    "torch_ema": (lambda m: torch_ema_peer(m, False), {"decay": 0.8}),
    "torch_ema warm": (lambda m: torch_ema_peer(m, True), {"decay": ema.Warmup(0.8)}),
    "diffusers": (diffusers_peer, {"decay": ema.Warmup(0.8), "start": 1}),
    "diffusers power": (
        lambda m: diffusers_peer(
            m, use_ema_warmup=True, inv_gamma=2, power=0.75, update_after_step=3
        ),
        {"decay": ema.InversePower(0.8, 2, 0.75), "start": 3},
    ),
    "swa": (averaged_model_peer, {"decay": ema.Uniform()}),
    "averaged_model": (
        lambda m: averaged_model_peer(m, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)),
        {"decay": 0.8, "start": 1},
    ),
}


def agree(r, theirs):
    weights = r.avg.weights()
    assert_close(
        [weights[name] for name, _ in r.model.named_parameters()], [t.data for t in theirs]
    )


@pytest.mark.parametrize("peer", PEERS)
def test_the_same_averages_also_after_switching_in_mid_training(rig, peer):
    make, options = PEERS[peer]
    r = rig(net(), **options)
    theirs, update, values = make(r.model)
    for step in range(50):
        r.wander(1)
        update()
        agree(r, values())
        if step == 10:
            getattr(r.avg, "detach", lambda: None)()
            # These two save their settings; AveragedModel's rule is code.
            r = rig(r.model, **({"decay": 0.1} if peer.startswith(("torch", "diff")) else options))
            r.avg.load_state_dict(theirs.state_dict())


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


@pytest.mark.parametrize("warm", [False, True])
def test_compat_is_torch_ema(warm):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    kinds = ema.compat.ExponentialMovingAverage, torch_ema.ExponentialMovingAverage
    ours, theirs = (kind(model.parameters(), 0.9, use_num_updates=warm) for kind in kinds)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))
    for step in range(12):
        train_step(model, optimizer)
        if step == 4:
            ours.decay = theirs.decay = 0.5
        if step == 6:
            states = ours.state_dict(), copy.deepcopy(theirs.state_dict())
            ours, theirs = (kind(model.parameters(), 0.1) for kind in kinds)
            ours.load_state_dict(states[1])
            theirs.load_state_dict(states[0])
        if step == 8:
            ours.shadow_params[0].zero_()
            theirs.shadow_params[0].zero_()
            ours = copy.deepcopy(ours)
        ours.update(model.parameters() if step % 2 else None)
        theirs.update()
        assert_close(ours.state_dict(), theirs.state_dict())
    raw = snapshot(model)
    with ours.average_parameters(), ours.average_parameters():
        assert_close(in_order(model), theirs.shadow_params)
        with pytest.raises(RuntimeError, match="leave the block"):
            ours.update()
    ours.store()
    ours.copy_to()
    ours.restore()
    assert_same(snapshot(model), raw)


def test_compat_averages_half_precision_in_float32():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    avg = ema.compat.ExponentialMovingAverage([weight], 0.9999, use_num_updates=False)
    avg.to(dtype=torch.bfloat16)
    weight.data.fill_(2)
    for _ in range(2000):
        avg.update()
    assert avg.shadow_params[0][0].item() == pytest.approx(1.1813, abs=1e-4)
