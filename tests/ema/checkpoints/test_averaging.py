"""Each kind of checkpoint is averaged into one that its own library opens."""

import argparse
import json
import os
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import ema
from ema.checkpoints.lazy import CHUNK_SIZE
from tests.cli import finish, start
from tests.ema.checkpoints.kinds import saved_as
from tests.helpers import assert_same, net, snapshot, train_step

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.usefixtures("in_an_empty_folder"),
]
STEPS = 500, 1000, 1500
SLOW_TYPES = [pytest.param(t, marks=pytest.mark.slow) for t in (torch.float16, torch.float64)]


def saved_run(model, save):
    """Moves the model and calls `save` at each step. Returns the true mean, rounded once."""
    states = []
    for step in STEPS:
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.data += 0.1 * torch.randn_like(parameter)
        save(step)
        states.append(snapshot(model))
    return mean(states)


def mean(states):
    def of(tensors):
        if not tensors[-1].is_floating_point():
            return tensors[-1]
        return torch.stack(tensors).double().mean(0).to(tensors[-1].dtype)

    return {name: of([state[name] for state in states]) for name in states[-1]}


def assert_close(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=2e-7, atol=1e-9)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*.*")}


def save_bin_shards(model, folder):
    """As transformers did before safetensors."""
    model.config.save_pretrained(folder)
    state = model.state_dict()
    places = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(places.values()):
        torch.save({k: v for k, v in state.items() if places[k] == file}, f"{folder}/{file}")
    index = json.dumps({"metadata": {}, "weight_map": places})
    Path(folder, "pytorch_model.bin.index.json").write_text(index)


@pytest.mark.parametrize("layout", ["whole", "sharded", "resharded", "bin"])
def test_a_trainers_checkpoints(tiny_lm, layout):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(tiny_lm)

    def save(step):
        folder = Path(f"run/checkpoint-{step}")
        size = {"sharded": "9KB", "resharded": f"{step // 100}KB"}.get(layout, "1GB")
        if layout == "bin":
            save_bin_shards(model, folder)
        else:
            model.save_pretrained(folder, max_shard_size=size)
        AutoTokenizer.from_pretrained(tiny_lm).save_pretrained(folder)
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step + 1}))
        for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth"):
            torch.save({"state": torch.ones(3)}, folder / name)

    expected = saved_run(model, save)
    model.save_pretrained("run")  # the final model, which is the last checkpoint again
    before, average = contents("run"), ema.average_checkpoints("run")
    average.save("out")
    assert average.steps == [501, 1001, 1501] and contents("run") == before
    loaded = AutoModelForCausalLM.from_pretrained("out")
    assert_close(loaded.state_dict(), expected)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert AutoTokenizer.from_pretrained("out").chat_template
    dropped = {"optimizer.pt", "scheduler.pt", "rng_state_0.pth", "trainer_state.json"}
    assert contents("out").keys() == contents("run/checkpoint-1500").keys() - dropped


def test_a_diffusers_pipeline():
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(8, block_out_channels=[8], norm_num_groups=4, layers_per_block=1, **blocks)
    pipeline = DDPMPipeline(unet, DDPMScheduler(num_train_timesteps=7))
    expected = saved_run(unet, lambda step: pipeline.save_pretrained(f"run/step_{step}"))
    ema.average_checkpoints("run").save("out")
    loaded = DDPMPipeline.from_pretrained("out")
    assert_close(loaded.unet.state_dict(), expected)
    assert loaded.scheduler.config.num_train_timesteps == 7


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_keeps_all_but_its_optimizer(zipped):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())

    def save(step):
        train_step(model, optimizer)
        content = {"model": model.state_dict(), "opt": optimizer.state_dict(), "step": step}
        content |= {"args": argparse.Namespace(lr=0.1, data=Path("x")), "loss": torch.rand([])}
        torch.save(content, f"{step * 7 % 11}.pth", _use_new_zipfile_serialization=zipped)

    expected = saved_run(model, save)
    (average := ema.average_checkpoints("*.pth")).save("out.pth")
    assert_close(average.weights, expected)
    written, last = (torch.load(p, weights_only=False) for p in ("out.pth", average.paths[-1]))
    assert_close(written.pop("model"), expected)
    assert_same(written, {key: last[key] for key in ("step", "args", "loss")})
    assert expected["1.num_batches_tracked"] == 3 and zipfile.ZipFile("out.pth").testzip() is None


def test_a_pickled_module():
    model = net()
    expected = saved_run(model, lambda step: torch.save(model, f"model_{step}.pt"))
    ema.average_checkpoints(".").save("out.pt")
    loaded = torch.load("out.pt", weights_only=False)
    assert_close(loaded.state_dict(), expected)
    assert loaded(torch.ones(2, 4)).shape == (2, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, *SLOW_TYPES])
def test_ties_strides_and_tensors_of_many_chunks(dtype):
    states = []
    for step in STEPS:
        # Whole numbers, so that the mean has one right rounding.
        flat, big = (torch.randint(-99, 99, [n]).to(dtype) for n in (40, 3 * 5 * (CHUNK_SIZE // 4)))
        state = {"a": flat[3:23].view(4, 5), "odd": flat[25::2], "empty": flat[:0]}
        state |= {"tied": state["a"], "turned": big.view(5, -1).clone().T, "wide": big.view(3, -1)}
        state |= {"channels_last": big.view(3, 5, 8, -1).to(memory_format=torch.channels_last)}
        state |= {"mask": torch.tensor([0, -torch.inf], dtype=dtype), "n": torch.tensor(step)}
        states.append(state | {"expanded": flat[:2].expand(3, 2), "on": torch.tensor([step > 999])})
        torch.save(OrderedDict(states[-1]), f"step{step}.pt")
    average = ema.average_checkpoints(".")
    average.save("out.pt")
    average.save("out.safetensors")
    written = torch.load("out.pt")
    of_the_sum = 2e-5 if dtype.itemsize == 2 else 1e-13  # in float32 or float64; it shows near 0
    for weights in (written, load_file("out.safetensors"), average.weights):
        torch.testing.assert_close(dict(weights), mean(states), rtol=0, atol=of_the_sum)
    assert written["tied"].data_ptr() == written["a"].data_ptr()
    assert written["channels_last"].stride() == states[0]["channels_last"].stride()


def test_safetensors_become_a_torch_file():
    model = net()
    expected = saved_run(model, lambda step: save_file(model.state_dict(), f"{step}.safetensors"))
    ema.average_checkpoints(".").save("out.pt")
    assert_close(torch.load("out.pt"), expected)


def test_a_distributed_checkpoint():
    model = net()
    optimizer = torch.optim.Adam(model.parameters())

    def save(step):
        train_step(model, optimizer)
        state = {"model": model.state_dict(), "opt": optimizer.state_dict(), "step": step + 1}
        dcp.save(state, checkpoint_id=f"run/checkpoint/step-{step}")

    expected = saved_run(model, save)
    (average := ema.average_checkpoints("run")).save("out")
    dcp.load(loaded := {"model": net().state_dict(), "step": 0}, checkpoint_id="out")
    for weights in (loaded["model"], average.weights):
        assert_close(weights, expected)
    assert average.steps == [501, 1001, 1501] and loaded["step"] == 1501
    keys = dcp.FileSystemReader("out").read_metadata().state_dict_metadata
    assert not any("opt" in key for key in keys)


@pytest.mark.slow
def test_a_distributed_checkpoint_in_shards():
    finish(start("", ranks=2, module="tests.ema.checkpoints.on_two_ranks"))
    expected = mean([torch.load(f"whole-{step}.pt") for step in (1, 2, 3)])
    ema.average_checkpoints("sharded-*").save("out")
    dcp.load(loaded := {k: torch.empty_like(v) for k, v in expected.items()}, checkpoint_id="out")
    assert_close(loaded, expected)


class Marks:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_no_file_runs_code():
    for step in STEPS:
        torch.save({"model": net().state_dict(), "hook": Marks()}, f"{step}.pt")
        dcp.save(net().state_dict(), checkpoint_id=f"step-{step}")
    ema.average_checkpoints("*.pt").save("out.pt")
    Path("step-500/.metadata").write_bytes(pickle.dumps(Marks()))
    with pytest.raises(ValueError, match=r"step-500/.metadata: .* would run code"):
        ema.average_checkpoints("step-*")
    assert not Path("ran").exists()


@pytest.mark.parametrize("shard", ["consolidated.0{}.pth", "mp_rank_0{}/model.pt"])
def test_a_checkpoints_shards_are_not_averaged_with_each_other(shard):
    saved_as(" ".join(f"step-{step}/{shard.format(rank)}" for step in (1, 2) for rank in (0, 1)))
    ema.average_checkpoints("step-*").save("out")
    assert [torch.load(f"out/{shard.format(rank)}")["weight"][0] for rank in (0, 1)] == [1, 2]
    for sources in ("step-1", "step-*/*"):
        with pytest.raises(ValueError, match="parts of one checkpoint"):
            ema.average_checkpoints(sources)


def test_what_is_left_out_or_copied_is_named():
    optimizer = torch.optim.Adam(net().parameters())
    saved_as("step-1/model.pt step-1/ema.pt step-2/model.pt step-2/ema.pt")
    for folder in Path().iterdir():
        torch.save(optimizer.state_dict(), folder / "opt.pt")
        (folder / "scaler.pkl").write_bytes(pickle.dumps(range(3)))
    Path("step-3").mkdir()
    (average := ema.average_checkpoints(".")).save("out")
    assert contents("out").keys() == {"model.pt", "ema.pt", "scaler.pkl"}
    assert torch.load("out/ema.pt")["weight"][0] == torch.load("out/model.pt")["weight"][0] == 1
    assert all(name in str(average.notes) for name in ("step-3", "opt.pt", "scaler.pkl", "ema.pt"))


def test_single_numbers_and_numpy():
    def content(index):
        model, value = net(), torch.tensor(float(index))
        model.scale = nn.Parameter(value.clone(), requires_grad=False)
        learned = {"alpha": OrderedDict(log=value.clone()), "beta": nn.Parameter(value.clone())}
        others = {
            "loss": value,
            "table": np.full(2, index),
            "seed": np.uint32(7),
            "a": np.str_("b"),
        }
        return {"net": model, **learned, **others}

    (average := ema.average_checkpoints(saved_as("1.pt 2.pt", content))).save("out.pt")
    out = torch.load("out.pt", weights_only=False)
    assert out["net"].scale == out["alpha"]["log"] == out["beta"] == 0.5
    assert [out["loss"], out["table"][0], out["seed"], out["a"]] == [1, 1, 7, "b"]
    assert "Not averaged, but taken from the last checkpoint: loss, table." in average.notes


def test_a_tensor_that_cannot_be_copied_is_not_written_as_zeros():
    weight = nn.Parameter(torch.ones(2))
    weight.mask = torch.ones(2)
    average = ema.average_checkpoints(saved_as("1.pt 2.pt", lambda _: {"weight": weight}))
    with pytest.raises(ValueError, match="write the weights alone"):
        average.save("out.pt")
    average.save("out.safetensors")


def rewritten(change):
    def damage(path):
        save_file(change({k: v.clone() for k, v in load_file(path).items()}), path)

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rewritten(lambda w: {k: v for k, v in w.items() if k != "0.bias"}), "lacks 0.bias"),
        (rewritten(lambda w: w | {"more": torch.ones(1)}), "lacks more"),
        (rewritten(lambda w: w | {"0.bias": torch.ones(7)}), r"0.bias is .* shape \(7,\)"),
        (rewritten(lambda w: w | {"3.bias": torch.tensor([0, torch.nan])}), "3.bias is not finite"),
        (rewritten(lambda w: w | {"3.bias": torch.tensor([0, torch.inf])}), "3.bias is not finite"),
        (lambda path: os.truncate(path, path.stat().st_size - 4), "cut short"),
        (lambda path: os.truncate(path, 20), "cut short"),
        (lambda path: os.truncate(path, 0), "damaged"),
    ],
)
@pytest.mark.parametrize("step", STEPS)
def test_a_bad_checkpoint_is_named_and_nothing_is_written(damage, message, step):
    model = net()
    for each in STEPS:
        Path(f"run/checkpoint-{each}").mkdir(parents=True)
    saved_run(
        model, lambda s: save_file(model.state_dict(), f"run/checkpoint-{s}/model.safetensors")
    )
    damage(Path(f"run/checkpoint-{step}/model.safetensors"))
    before = contents("run")
    with pytest.raises(ValueError, match=message) as error:
        ema.average_checkpoints("run").save("out")
    assert f"checkpoint-{step}" in str(error.value)
    assert list(Path().iterdir()) == [Path("run")] and contents("run") == before


def test_what_a_live_average_leaves_alone_comes_from_the_last_checkpoint():
    model = nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 4)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        prune.identity(nn.Linear(4, 4), "weight"),
        nn.BatchNorm1d(4),
    )

    def save(step):
        prune.random_unstructured(model[2], "weight", amount=2)
        model(torch.randn(8, 4))
        torch.save(model.state_dict(), f"{step}.pt")

    expected = saved_run(model, save)
    copied = ema.StateDictEMA(model).state_dict()["copied"]
    assert {"0.weight_u", "1.parametrizations.weight.0._v", "2.weight_mask"} <= copied.keys()
    assert_close(ema.average_checkpoints(".").weights, expected | copied)


def test_a_learned_step_is_averaged_and_a_counter_in_floats_is_not():
    def content(index):
        names = "quantizer.step", "bn.num_batches_tracked"
        return OrderedDict({name: torch.tensor(1.0 + index) for name in names})

    weights = ema.average_checkpoints(saved_as("1.pt 2.pt 3.pt", content)).weights
    assert weights == {"quantizer.step": 2, "bn.num_batches_tracked": 3}


@pytest.mark.parametrize("twice", [0, 1, 2])
def test_a_tied_weight_may_be_stored_once_or_twice(twice):
    def content(index):
        state = {"wte.weight": torch.arange(6.0).view(3, 2) + index, "ln.bias": torch.ones(2)}
        return state | ({"lm_head.weight": state["wte.weight"].clone()} if index == twice else {})

    weights = ema.average_checkpoints(saved_as("1.pt 2.pt 3.pt", content)).weights
    assert weights.keys() == content(2).keys()
    assert all(t.equal(content(1)["wte.weight"]) for name, t in weights.items() if "weight" in name)


def test_a_bias_of_zeros_is_not_taken_for_a_tied_one():
    states = [{"a.bias": torch.arange(2.0)}, {"a.bias": torch.zeros(2), "b.bias": torch.zeros(2)}]
    with pytest.raises(ValueError, match=r"1\.pt lacks b\.bias"):
        ema.average_checkpoints(saved_as("1.pt 2.pt", states.__getitem__))


def test_indices_masks_and_extra_state_come_from_the_last_in_any_type_and_length():
    def content(index):
        kinds = torch.int32, torch.float32, torch.int64
        state = {"fc.weight": torch.full([2, 2], float(index))}
        state |= {"position_ids": torch.arange(4).view(1, 4).to(kinds[index])}
        state |= {"attn.bias": torch.eye(2).to([torch.bool, torch.float32, torch.bool][index])}
        state |= {"fc.keep_mask": torch.tensor([[index % 2, 1]], dtype=torch.uint8)}
        state |= {"fc._extra_state": torch.full([index + 1], float(index))}
        state |= {"b._extra_state": {"scale": torch.full([2], float(index))}}
        return state | ({"dropped_later": torch.arange(3)} if index == 0 else {})

    (average := ema.average_checkpoints(saved_as("1.pt 2.pt 3.pt", content))).save("out.pt")
    assert_same(torch.load("out.pt"), content(2) | {"fc.weight": torch.ones(2, 2)})
    assert not average.notes


def test_the_names_of_wrappers_mean_nothing():
    prefixes = "module.", "", "_orig_mod."
    paths = saved_as("1.pt 2.pt 3.pt", lambda i: {f"{prefixes[i]}w": torch.full([2], float(i))})
    assert_same(ema.average_checkpoints(paths).weights, {"_orig_mod.w": torch.ones(2)})


def test_a_source_without_weight_gives_nothing_to_the_output():
    paths = saved_as("a.pt b.pt", lambda i: {"w": torch.full([2], 1.0 + i), "n": torch.tensor(i)})
    assert_same(ema.average_checkpoints(paths, coefficients=[1, 0]).weights, torch.load("a.pt"))


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("change", ["replace", "overwrite", "remove"])
def test_a_source_that_changes_while_it_is_read(suffix, change):
    def save(value, path):
        (torch.save if suffix == ".pt" else save_file)(
            {n: torch.full([2], value) for n in "ab"}, path
        )

    def meanwhile(done, total):
        if done < total and change == "remove":
            paths[0].unlink()
        elif done < total:
            save(9.0, new := Path(f"new/{paths[0]}") if change == "replace" else paths[0])
            new.replace(paths[0])

    Path("new").mkdir()
    for step, path in enumerate(paths := [Path(f"step-{step}{suffix}") for step in (1, 2)]):
        save(float(step), path)
        os.utime(path, (step, step))
    with pytest.raises(ValueError, match=rf"step-1\{suffix} was changed or removed while"):
        ema.average_checkpoints(paths).save(f"out{suffix}", meanwhile)
    assert {*Path().iterdir()} <= {*paths, Path("new")}


def test_our_callbacks_shards_are_training_state():
    for step in (1, 2):
        saved_as(f"checkpoint-{step}/pytorch_model.bin", lambda _, s=step: {"w": torch.ones(2) * s})
        Path(f"checkpoint-{step}/trainer_state.json").write_text(f'{{"global_step": {step}}}')
        Path(f"checkpoint-{step}/ema-0.pt").write_bytes(b"a rank's share, which is never opened")
    ema.average_checkpoints(".").save("out")
    assert contents("out").keys() == {"pytorch_model.bin"}
    assert torch.load("out/pytorch_model.bin")["w"][0] == 1.5


def test_quantized_weights_are_refused():
    for step in STEPS:
        weights = {"weight": torch.randint(99, (4, 4), dtype=torch.int8), "scale": torch.rand(4)}
        save_file(weights, f"{step}.safetensors")
    with pytest.raises(ValueError, match="seems to be quantized"):
        ema.average_checkpoints(".").save("out.safetensors")


def test_an_output_never_replaces_anything():
    model = nn.Linear(2, 2)
    saved_run(model, lambda step: dcp.save(model.state_dict(), checkpoint_id=f"step-{step}"))
    average = ema.average_checkpoints(".")
    for path, message in {"step-500": "exists", "step-500/x.pt": "inside the checkpoint"}.items():
        with pytest.raises(ValueError, match=message):
            average.save(path)


def test_weights_that_only_the_last_checkpoint_ties_keep_their_own_means():
    shared = torch.full([2, 2], 3.0)
    states = [{"embed": shared - 2, "head": shared + 2}, {"embed": shared, "head": shared}]
    paths = saved_as("untied.pt tied.pt", states.__getitem__)
    with pytest.raises(ValueError, match=r"tied in tied.pt, but differ in untied.pt; leave"):
        ema.average_checkpoints(paths)
    assert_same(
        ema.average_checkpoints(paths[::-1]).weights, {"embed": shared - 1, "head": shared + 1}
    )
