"""The files that other projects write."""

import argparse
import copy
import os

import ema_pytorch
import lightning
import numpy as np
import pytest
import torch
import torch_ema
from diffusers.training_utils import EMAModel
from omegaconf import OmegaConf
from safetensors.torch import save_file
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn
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


def read(tmp_path, content, model=None, **options):
    torch.save(content, tmp_path / "file.pt")
    return ema.read_checkpoint(tmp_path / "file.pt", model or net(), **options)


def parameters(state):
    return {name: state[name].data for name, _ in net().named_parameters()}


def prefixed(prefix, model):
    return {prefix + name: value for name, value in snapshot(model).items()}


def in_order(model):
    return [p.detach() for p in model.parameters()]


def lsgm(average):
    optimizer = torch.optim.Adam(average.parameters()).state_dict()
    return optimizer | {"state": {i: {"ema": p} for i, p in enumerate(in_order(average))}}


def lit_ema(average, updates=7):
    shadows = {n.replace(".", ""): p.data for n, p in average.named_parameters() if p.requires_grad}
    counts = {"decay": torch.tensor(0.9999), "num_updates": torch.tensor(updates)}
    return {f"model_ema.{name}": value for name, value in (counts | shadows).items()}


def with_our_average(model):
    optimizer = torch.optim.SGD(model.parameters())
    _kept = ema.OptimizerEMA(optimizer, model, 0.9)
    return optimizer.state_dict()


NAMESPACE = argparse.Namespace(ema_decay=0.9, model_ema_decay=0.8)
MMENGINE = {"meta": {}, "message_hub": {}}
LIGHTNING = {"pytorch-lightning_version": "2.6", "global_step": 7}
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
        lambda r, a: {"state_dict": snapshot(a), "ema_state_dict": snapshot(r)} | MMENGINE,
        True,
        None,
        None,
    ),
    (
        "ema_state_dict",
        lambda r, a: {"state_dict": snapshot(r), "ema_state_dict": snapshot(a)} | LIGHTNING,
        True,
        7,
        None,
    ),
    (
        "ema_state_dict",
        lambda r, a: {"model_state_dict": snapshot(r), "ema_state_dict": parameters(snapshot(a))},
        True,
        None,
        None,
    ),
    (
        "ema_state_dict",
        lambda r, a: {
            "state_dict": snapshot(r),
            "ema_state_dict": swa_utils.AveragedModel(a).state_dict(),
        },
        True,
        0,
        None,
    ),
    (
        "model_ema",
        lambda r, a: {"model": snapshot(r), "model_ema": snapshot(a), "args": NAMESPACE},
        True,
        None,
        0.8,
    ),
    (
        "model_ema",
        lambda r, a: {
            "model": snapshot(r),
            "model_ema": swa_utils.AveragedModel(a).state_dict(),
            "args": NAMESPACE,
        },
        True,
        0,
        None,
    ),
    (
        "latent_diffusion",
        lambda r, a: {"state_dict": prefixed("model.", r) | lit_ema(a) | {"betas": torch.ones(3)}},
        True,
        7,
        0.9999,
    ),
    ("latent_diffusion", lambda r, a: snapshot(r) | lit_ema(a, updates=-1), True, None, 0.9999),
    (
        "ema",
        lambda r, a: {
            "state_dict": snapshot(r),
            "callbacks": {"Timer": {}, "Mine{'n': 1}": ema.ParameterListEMA(a, 0.9).state_dict()},
        },
        True,
        0,
        0.9,
    ),
    (
        "ema",
        lambda r, a: {"model": snapshot(r), "optimizer": with_our_average(a)},
        True,
        0,
        0.9,
    ),
]


@pytest.mark.filterwarnings("ignore:the .* state has no step", "ignore:the loaded state changes")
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


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_users_own_average(tmp_path, trained):
    raw, average = trained

    class Module(lightning.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config, logger=False)
            self.model = raw

        def on_save_checkpoint(self, checkpoint):
            checkpoint["ema_state_dict"] = snapshot(average)

    module = Module(OmegaConf.create({"ema": {"decay": 0.9}}))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    found = ema.read_checkpoint(tmp_path / "last.ckpt", net())
    assert_same([found.weights, found.raw], [snapshot(average), snapshot(raw)])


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


@pytest.mark.filterwarnings("ignore:the loaded state changes")
@pytest.mark.parametrize("options", [{}, {"decay": ema.Debiased(0.999), "start": 5}])
def test_an_average_without_a_step_does_not_warm_up_again(options):
    avg = ema.StateDictEMA({"w": torch.ones(2)}, **options)
    avg.load_state_dict({"ema": {"w": torch.zeros(2)}})
    avg.update()
    assert avg.weights("ema-0.999")["w"].tolist() == pytest.approx([0.001, 0.001])


@pytest.mark.parametrize("options", [{"decay": ema.Uniform()}, {"keep_settings": True}])
def test_a_schedule_that_would_wipe_the_loaded_average_warns(trained, options):
    with pytest.warns(UserWarning, match="no step count"):
        ema.StateDictEMA(trained[0], **options).load_state_dict({"params": snapshot(trained[1])})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"alpha": 1, "beta": [2]}, "unknown layout: found the keys alpha, beta"),
        ({"ema": swa_utils.SWALR(torch.optim.SGD(net().parameters()), 1)}, "pickled torch.*SWALR"),
        ([1], "found a list"),
        (
            {"ema_parameters": in_order(net())[:3]},
            "found 3 parameters in order, but the model has 6",
        ),
        ({"ema_parameters": in_order(net())[::-1]}, r"shape \(2,\) for 0\.weight"),
        ({"params": snapshot(net()[:2])}, r"lack 3\.weight"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_pickled_modules_are_read_as_their_state_dicts(tmp_path, trained):
    raw, average = trained
    raw[0].register_buffer("cache", torch.ones(3), persistent=False)
    assert_same(read(tmp_path, raw).raw, snapshot(raw))
    found = read(tmp_path, {"ema": average, "model": None, "updates": 3})  # as Ultralytics saves
    assert_same([found.weights, found.raw], [snapshot(average), None])
    found = read(tmp_path, {"ema": average, "model": snapshot(raw)})
    assert_same([found.weights, found.raw], [snapshot(average), snapshot(raw)])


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


@pytest.mark.parametrize("marks", [{}, MMENGINE | LIGHTNING])
def test_a_file_with_two_readings(tmp_path, trained, marks):
    first, second = map(snapshot, trained)
    content = {"state_dict": first, "ema_state_dict": second} | marks
    with pytest.raises(ValueError, match=r"format='mmengine' takes state_dict.*'ema_state_dict'"):
        read(tmp_path, content)
    for format, expected in [
        ("mmengine", [first, second]),
        ("ema_state_dict", [second, first]),
        ("plain", [None, first]),
    ]:
        found = read(tmp_path, content, format=format)
        assert_same([found.weights, found.raw], expected)
    with pytest.raises(ValueError, match="mmengine or ema_state_dict, not timm"):
        read(tmp_path, content, format="timm")
    with pytest.raises(ValueError, match=r"state_dict or in ema_state_dict.*\{'ema': weights\}"):
        ema.StateDictEMA(net()).load_state_dict(content)


def test_a_file_with_two_averages(tmp_path, trained):
    content = {"state_dict_ema": snapshot(trained[0]), "model_ema": snapshot(trained[1])}
    with pytest.raises(ValueError, match=r"format='timm'.*format='model_ema'"):
        read(tmp_path, content)
    assert_same(read(tmp_path, content, format="model_ema").weights, snapshot(trained[1]))


class PolyakHelper:
    def __init__(self, model):
        self.values = in_order(model)


@pytest.mark.parametrize(
    ("where", "extra"),
    [
        ("netG_ema", lambda a: {"netG_ema": prefixed("other.", a)}),
        ("ema", lambda a: {"ema": in_order(a)}),
        ("ema", lambda a: {"ema": {"weights": in_order(a)}}),
        ("ema", lambda a: {"ema": {n: v.numpy() for n, v in snapshot(a).items()}}),
        ("extras/swa", lambda a: {"extras": {"swa": snapshot(a)}}),
        ("extras/0", lambda a: {"extras": [PolyakHelper(a)]}),
        ("callbacks/MyEMA", lambda a: {"callbacks": {"MyEMA": {"weights": in_order(a)}}}),
        ("optimizer/state/0/ema", lambda a: {"optimizer": lsgm(a)}),
        ("optimizer_states/0/ema", lambda a: {"optimizer_states": [{"ema": tuple(in_order(a))}]}),
    ],
)
def test_an_average_that_cannot_be_placed(tmp_path, trained, where, extra):
    content = {"state_dict": snapshot(trained[0])} | extra(trained[1])
    with pytest.raises(ValueError, match=f": {where} seems to hold an average.*format='plain'"):
        read(tmp_path, content)
    assert_same(read(tmp_path, content, format="plain").raw, snapshot(trained[0]))


def test_an_average_among_the_weights_or_beside_common_keys(tmp_path, trained):
    content = prefixed("model.", trained[0]) | prefixed("ema_model.", trained[1])
    with pytest.raises(ValueError, match=r"ema_model\.0\.bias seems to hold an average"):
        read(tmp_path, content)
    assert_same(read(tmp_path, content, format="plain").raw, snapshot(trained[0]))
    with pytest.raises(ValueError, match="params_ema seems"):
        read(tmp_path, {"params": snapshot(trained[0]), "params_ema": prefixed("g.", trained[1])})


@pytest.mark.parametrize("format", [None, "plain"])
def test_names_that_only_look_like_an_average(tmp_path, trained, format):
    model = trained[0]
    model[0].register_buffer("ema_w", torch.ones(3))
    content = {
        "state_dict": snapshot(model) | {"model_ema.decay": torch.tensor(0.9)},
        "schema": {"columns": torch.ones(2)},
        "hyper_parameters": {"ema_decay": 0.9},
        "loss_ema": torch.tensor(0.3),
        "model_ema": None,
        "callbacks": {"EMACallback": {}},
    }
    found = read(tmp_path, content, model, format=format)
    assert_same([found.format, found.weights, found.raw], ["plain", None, snapshot(model)])


def test_latent_diffusion_into_each_of_its_modules(tmp_path):
    def module():
        unet = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
        unet[1].weight = unet[0].weight
        unet[2].requires_grad_(False)
        wrapper = nn.ModuleDict({"diffusion_model": unet})
        return nn.ModuleDict({"model": wrapper, "first_stage_model": nn.Linear(2, 2)})

    raw, average = module(), module()
    content = {"state_dict": snapshot(raw) | lit_ema(average.model)}
    average.first_stage_model = raw.first_stage_model
    average.model.diffusion_model[2] = raw.model.diffusion_model[2]
    for part in ("", "model", "model.diffusion_model"):
        found = read(tmp_path, content, module().get_submodule(part))
        expected = [snapshot(whole.get_submodule(part)) for whole in (average, raw)]
        assert_same([found.weights, found.raw], expected)
    whole = module()
    whole["model_ema"] = nn.Module()
    for name, value in lit_ema(whole.model).items():
        whole.model_ema.register_buffer(name.removeprefix("model_ema."), value.clone())
    found = read(tmp_path, content, whole)
    assert_same(found.weights, content["state_dict"] | snapshot(average))


def test_latent_diffusion_names_that_collide(tmp_path):
    model = nn.ModuleDict({"11": nn.Linear(2, 2), "1": nn.ModuleDict({"1": nn.Linear(2, 2)})})
    with pytest.raises(ValueError, match="fit several weights"):
        read(tmp_path, prefixed("model.", model) | lit_ema(model), model)


def test_nemo_pairs(tmp_path, trained):
    raw, average = map(snapshot, trained)
    files = tmp_path / "last.ckpt", tmp_path / "last-EMA.ckpt"
    optimizer = {"ema": in_order(trained[1]), "current_step": 6, "decay": np.float64(0.9)}
    for file, state in zip(files, (raw, average), strict=True):
        torch.save({"state_dict": state, "optimizer_states": [optimizer]} | LIGHTNING, file)
    for file in files:
        found = ema.read_checkpoint(file, net())
        assert_same(list(vars(found).values()), [average, raw, 6, 0.9, "nemo"])
    torch.save({"state_dict": raw, "global_step": 8}, files[0])
    with pytest.raises(ValueError, match=r"last-EMA\.ckpt beside it is of another step"):
        ema.read_checkpoint(files[0], net())
    files[0].unlink()
    found = ema.read_checkpoint(files[1], net())
    assert_same([found.weights, found.raw], [average, None])


def test_averages_under_other_words_and_second_averages(tmp_path):
    raw, fast, slow = (snapshot(net()) for _ in range(3))

    def read(format=None, **saved):
        torch.save({"model": raw, **saved}, tmp_path / "file.pt")
        return ema.read_checkpoint(tmp_path / "file.pt", net(), format=format)

    moments = {"state": {0: {"exp_avg": torch.ones(2)}}}
    assert read(average_losses=torch.ones(5), optimizer=moments).format == "plain"
    assert_same(read(model_avg=fast).weights, fast)
    assert read(teacher=fast).format == "plain"
    with pytest.raises(ValueError, match="model_avg seems to hold an average"):
        read(model_avg=fast, model_swa=slow)
    with pytest.raises(ValueError, match=r"ema_slow holds a second average.*format='named'"):
        read(ema=fast, ema_slow=slow)
    assert_same(read("named", ema=fast, ema_slow=slow).weights, fast)
