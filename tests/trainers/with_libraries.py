"""Each trainer writes a run, and then opens our average in its default way: `make test-trainers`.

The libraries pin versions that clash, so each is installed into a folder of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ema
from tests.cli import ROOT
from tests.trainers.test_folders import FIXTURES, TRAINERS, assert_is_the_mean

HERE = ROOT / "tests/trainers"


def script(name, *arguments):
    folder, pins = Path(sys.prefix, "trainers", name), HERE / f"requirements/{name}.txt"
    if pins.exists() and not folder.exists():
        older = ["--python-version", "3.8"] if name == "fairseq" else []
        install = ["install", "--quiet", "--no-deps", *older, "--target", folder, "-r", pins]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    command = [sys.executable, HERE / f"{name}_run.py", *arguments]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(folder)})


@pytest.mark.parametrize("name", TRAINERS)
def test_the_library_opens_the_average(tmp_path, name):
    script(name, "write", tmp_path / name)
    average = ema.average_checkpoints(tmp_path / name)
    average.save(output := tmp_path / name / f"CKPT+mean{''.join(average.paths[-1].suffixes[-1:])}")
    script(name, "load", output, tmp_path / "loaded.safetensors")
    assert_is_the_mean(load_file(tmp_path / "loaded.safetensors"), tmp_path / f"{name}.safetensors")


@pytest.mark.filterwarnings("ignore:the checkpoints differ too little")
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_opens_the_average(tmp_path, stage):
    folder = FIXTURES / f"deepspeed-zero{stage}-fp32"
    ema.average_checkpoints(folder / "run").save(tmp_path / "mean")
    script("deepspeed", "load", tmp_path / "mean", tmp_path / "loaded.safetensors")
    live = load_file(folder / "expected.safetensors")
    for name, tensor in load_file(tmp_path / "loaded.safetensors").items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, (live[f"1/{name}"] + live[f"2/{name}"]) / 2)
