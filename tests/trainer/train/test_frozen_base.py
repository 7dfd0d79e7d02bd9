"""A frozen base is named in a run's files, and not stored."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import ema
from tests.cli import state
from tests.helpers import assert_same, save_tiny_lm

LORA = "task=language model=lora model.rank=1 model.name=lm task.root=lm/text.txt task.block=8"
LORA += " task.eval_blocks=4 train.batch_size=4 train.steps=10 checkpoint.every=30"


@pytest.fixture
def base(cli):
    return save_tiny_lm(Path("lm"), width=128) / "model.safetensors"


@pytest.mark.parametrize(
    "line",
    [
        "+ema=warmup ema.decay=[0.5,0.9] model.dtype=bfloat16",
        pytest.param("+ema=parameter_list", marks=pytest.mark.slow),
    ],
)
def test_a_run_is_smaller_than_its_base_and_exports_whole(cli, base, line):
    run = cli.train("run", f"{LORA} {line}")
    stored = sum(f.stat().st_size for f in (run.path / "checkpoints").rglob("*") if f.is_file())
    assert stored < base.stat().st_size
    for name in ("best", *run.summary()["metrics"]):
        cli(f"export run --weights {name} -o out.safetensors --force")
        found = load_file("out.safetensors")["base_model.model.lm_head.weight"]
        expected = load_file(base)["transformer.wte.weight"]
        assert_same(found.float(), (expected.bfloat16() if "bfloat" in line else expected).float())


def test_a_changed_base_is_noticed_and_a_moved_one_is_found(cli, base):
    line = f"{LORA} +ema=warmup"
    straight, run = cli.train("straight", f"{line} train.steps=20"), cli.train("run", line)
    shutil.copytree("lm", "moved")
    weights = load_file(base)
    weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"].flip(1)
    save_file(weights, base, {"format": "pt"})
    for command in (
        "resume run train.steps=20",
        "export run -o x.pt",
        "evaluate run --weights best",
    ):
        message = cli.fails(command)
        assert "the frozen base has changed" in message and "wpe.weight" in message
    shutil.rmtree("lm")
    cli("export run -o adapter model.name=moved")
    config = Path("moved/config.json")
    config.write_text((good := config.read_text()).replace('"n_head": 2', '"n_head": 4'))
    resume = "resume run train.steps=20 model.name=moved task.root=moved/text.txt"
    assert "n_head from 2 to 4" in cli.fails(resume)
    config.write_text(good)
    cli(resume)
    assert state(run)["progress"]["step"] == 20
    assert run.rows() == straight.rows()


def test_what_cannot_be_loaded_again_is_stored(cli, base):
    """One tensor is missing from the base, and another comes from other weights."""
    weights = load_file(base)
    del weights["transformer.wpe.weight"]
    save_file(weights, base, {"format": "pt"})
    cli.train("first", LORA)
    cli("export first -o start.pt")
    start = torch.load("start.pt")
    start["base_model.model.transformer.ln_f.bias"] += 1
    torch.save(start, "start.pt")
    run = cli.train("run", f"{LORA} train.init_from=start.pt")
    best = torch.load(run.path / "checkpoints" / run.summary()["best"]["file"])
    kept = {k for k, v in best.items() if torch.is_tensor(v) and "lora_" not in k}
    assert kept == {f"base_model.model.transformer.{k}" for k in ("wpe.weight", "ln_f.bias")}
    file = run.path / "checkpoints" / run.summary()["best"]["file"]
    scores = cli.json(f"evaluate run --weights {file}")
    assert scores["val"]["loss"] == run.summary()["best"]["value"]
    cli("export run -o end.pt")
    assert_same(*({k: w[k] for k in kept} for w in (start, torch.load("end.pt"))))


def test_what_a_builder_changes_after_loading_is_stored(cli, base):
    run = cli.train(
        "run", f"{LORA} model._target_=tests.user_code.rescaled_lora model.dtype=bfloat16"
    )
    cli("export run -o out.pt")
    stored = {k for k, v in state(run)["model"].items() if torch.is_tensor(v) and "lora_" not in k}
    assert stored == {"base_model.model.transformer.wpe.weight"}


def test_a_run_with_snapshots_is_smaller_than_its_base(cli, base):
    weights = load_file(base)
    weights["transformer.h.0.mlp.c_fc.weight"][0, 0] = -0.0  # which an average turns into 0.0
    save_file(weights, base, {"format": "pt"})
    run = cli.train("run", f"{LORA} +ema=auto ema.snapshot_every=5")
    assert sum(f.stat().st_size for f in run.path.rglob("*") if f.is_file()) < base.stat().st_size
    rebuilt = ema.posthoc.reconstruct("run/snapshots", 0.9)
    assert rebuilt.references and all("lora_" in name for name in rebuilt.weights)
    cli("export run --weights posthoc-power-0.05 -o rebuilt.pt")
    cli("export run --weights power-0.05 -o live.pt")
    assert_close(torch.load("rebuilt.pt"), torch.load("live.pt"), atol=1e-5, rtol=0)
    scores = cli.json("evaluate run --weights auto")
    assert scores["test"] == pytest.approx(run.summary()["metrics"]["auto"]["test"])


def test_a_part_of_the_base_that_changes_later_is_rebuilt_too(cli, base):
    line = "+ema=posthoc task._target_=tests.user_code.Unfreezing"
    cli.train("run", f"{LORA} {line} ema.snapshot_every=10 train.steps=30 train.eval_every=30")
    with pytest.raises(ValueError, match=r"ln_f.bias has changed.*pass resolve"):
        ema.posthoc.reconstruct("run/snapshots", 0.9)
    cli("export run --weights posthoc-power-0.05 -o rebuilt.pt")
    cli("export run --weights power-0.05 -o live.pt")
    assert torch.load("live.pt")["base_model.model.transformer.ln_f.bias"].min() > 0.1
    assert_close(torch.load("rebuilt.pt"), torch.load("live.pt"), atol=1e-5, rtol=0)
