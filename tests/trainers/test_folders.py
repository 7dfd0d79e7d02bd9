"""The folders that other trainers left. with_libraries.py has those libraries open the results."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import ema
from ema import unpickling
from ema.checkpoints import open_checkpoint
from tests.cli import ROOT

FIXTURES = ROOT / "tests/fixtures/trainers"
TRAINERS = sorted(file.stem for file in FIXTURES.glob("*.json"))
COUNT_EPOCHS = ("espnet", "timm")


def assert_is_the_mean(weights, expected_file):
    """Of the names that both have: a library may leave out tied weights, or add its own."""
    expected = load_file(expected_file)
    shared = expected.keys() & weights.keys()
    assert len(shared) >= len(expected) - 1
    for name in shared:
        half = "ultralytics" in expected_file.name  # it saves in float16
        tolerance = {"rtol": 1e-3, "atol": 1e-7} if half else {"rtol": 1e-6, "atol": 1e-8}
        torch.testing.assert_close(weights[name].double(), expected[name].double(), **tolerance)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_run_as_its_trainer_left_it(tmp_path, name):
    saves = json.loads((FIXTURES / f"{name}.json").read_text())["checkpoints"]
    average = ema.average_checkpoints(FIXTURES / name)
    assert average.steps == (None if name in COUNT_EPOCHS else [save["step"] for save in saves])
    assert len(average.paths) == len(saves) and not average.is_soup
    assert_is_the_mean(average.weights, FIXTURES / f"{name}.safetensors")
    average.save(tmp_path / "like")
    average.save(tmp_path / "flat.safetensors")
    for output in ("like", "flat.safetensors"):
        written = {
            n: tensor.load() for n, tensor in open_checkpoint(tmp_path / output).weights.items()
        }
        torch.testing.assert_close(written, average.weights, rtol=0, atol=0)


def test_what_the_loaders_need_stays_and_the_optimizers_go(tmp_path):
    for name in ("fairseq", "lerobot", "speechbrain"):
        ema.average_checkpoints(FIXTURES / name).save(tmp_path / name)
    content = unpickling.load(tmp_path / "fairseq")
    assert content["optimizer_history"] and "last_optimizer_state" not in content
    assert [path.name for path in (tmp_path / "lerobot").iterdir()] == ["pretrained_model"]
    kept = {path.name for path in (tmp_path / "speechbrain").iterdir()}
    assert kept == {
        "CKPT.yaml",
        "brain.ckpt",
        "counter.ckpt",
        "dataloader-TRAIN.ckpt",
        "model.ckpt",
    }


@pytest.mark.parametrize("output", ["out.pth.tar", "out.safetensors"])
def test_timm_loads_the_average_that_was_asked_for(tmp_path, output):
    from timm.models import load_state_dict

    ema.average_checkpoints(FIXTURES / "timm").save(tmp_path / output)
    assert_is_the_mean(load_state_dict(str(tmp_path / output)), FIXTURES / "timm.safetensors")
    average = ema.average_checkpoints(FIXTURES / "timm", weights="state_dict_ema")
    average.save(path := tmp_path / f"ema-{output}")
    emas = [load_state_dict(str(source)) for source in average.paths]
    for name, tensor in load_state_dict(str(path)).items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, sum(each[name] for each in emas) / len(emas))


@pytest.mark.filterwarnings("ignore:the checkpoints differ too little")
@pytest.mark.parametrize("run", ["zero1-fp32", "zero2-bf16", "zero3-fp32"])
@pytest.mark.parametrize("in_the_trainer", [False, True])
def test_deepspeeds_save_folder(tmp_path, run, in_the_trainer):
    folder = FIXTURES / f"deepspeed-{run}/run"
    expected = ema.average_checkpoints([folder / "global_step1", folder / "global_step2"]).weights
    if in_the_trainer:
        for step in (1, 2):
            own, tag = tmp_path / f"checkpoint-{step}", f"global_step{step}"
            shutil.copytree(folder / tag, own / tag)
            (own / "latest").write_text(tag)
            (own / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    average = ema.average_checkpoints(tmp_path if in_the_trainer else folder)
    assert average.steps == [1, 2]
    torch.testing.assert_close(average.weights, expected, rtol=0, atol=0)
