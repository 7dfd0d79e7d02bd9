"""Weights out of a run, and into one."""

import shutil
from pathlib import Path

import pytest
import torch
import torch_ema
import transformers
from safetensors.torch import load_file

from tasks.models.vision import cnn, mlp
from tests.cli import state
from tests.ema.checkpoints import kinds
from tests.helpers import assert_same
from trainer.store.metrics import curves

BRIEF = "train.steps=3"


def test_export_and_evaluate(cli):
    run = cli.train("run", "+ema=constant ema.decay=[0.5,0.9] train.steps=6 train.eval_every=3")
    summary, saved = run.summary(), state(run)
    for name, metrics in summary["metrics"].items():
        cli(f"export run --weights {name} -o out/{name}.safetensors")
        weights = load_file(f"out/{name}.safetensors")
        cnn((1, 8, 8), 10).load_state_dict(weights)
        assert_same(weights, saved["model"] | saved["ema"]["averages"].get(name, {}))
        for source in (name, f"out/{name}.safetensors"):
            scores = cli.json(f"evaluate run --weights {source}")
            assert {"val": scores["val"], "test": scores["test"]} == metrics
    assert summary["selected"] in cli("export run -o half.pt --dtype bfloat16")
    assert {t.dtype for t in torch.load("half.pt", weights_only=True).values()} == {
        torch.bfloat16,
        torch.int64,
    }
    best = min(
        value for line in curves(run.rows(), "val", "loss").values() for value in line.values()
    )
    assert cli.json("evaluate run --weights best")["val"]["loss"] == best
    assert "raw, ema-0.5, ema-0.9, best" in cli.fails("export run --weights ema-0.7 -o x.pt")
    assert ".safetensors or .pt" in cli.fails("export run -o x.onnx")
    assert "+ema=posthoc" in cli.fails("posthoc run")


def test_tied_weights_export_without_the_data(cli, tiny_lm):
    shutil.copy(tiny_lm / "text.txt", "text.txt")
    run = cli.train(
        "run",
        f"task=language model.name={tiny_lm} task.root=text.txt "
        "+ema=parameter_list model.dtype=bfloat16 train.steps=2",
    )
    Path("text.txt").rename("moved.txt")
    cli("export run --weights ema-0.999 -o model.safetensors")
    weights = load_file("model.safetensors")
    transformers.AutoModelForCausalLM.from_pretrained(tiny_lm).load_state_dict(weights)
    assert_same(
        weights["lm_head.weight"],
        state(run)["ema"]["averages"]["ema-0.999"]["transformer.wte.weight"],
    )
    assert "perplexity" in cli("evaluate run task.root=moved.txt")
    Path("text.txt").write_text("Another text. " * 100)
    assert "the data has changed since this run began" in cli.fails("resume run train.steps=40")
    assert run.summary()["status"] == "finished"


@pytest.mark.parametrize("choice", ["averaged", "raw"])
def test_starting_from_a_foreign_file(cli, choice):
    models = {"averaged": mlp(64, 10), "raw": mlp(64, 10)}
    peer = torch_ema.ExponentialMovingAverage(models["averaged"].parameters(), 0.9)
    peer.store(models["raw"].parameters())
    torch.save(peer.state_dict(), "theirs.pt")
    line = f"train.init_from=theirs.pt train.init_weights={choice} +ema=constant ema.decay=1"
    run = cli.train("run", f"model=mlp {line} {BRIEF}")
    assert_same(state(run)["ema"]["averages"]["ema-1"], models[choice].state_dict())
    assert "found 6 parameters in order" in cli.fails(line)


def test_starting_from_a_file_with_two_readings(cli):
    states = {"state_dict": mlp(64, 10).state_dict(), "ema_state_dict": mlp(64, 10).state_dict()}
    torch.save(states, "theirs.pt")
    line = "model=mlp train.init_from=theirs.pt +ema=constant ema.decay=1"
    assert "train.init_format=mmengine takes state_dict" in cli.fails(line)
    run = cli.train("run", f"{line} {BRIEF} train.init_format=ema_state_dict")
    assert_same(state(run)["ema"]["averages"]["ema-1"], states["ema_state_dict"])


def quick_or_slow(save):
    """The library's tests read every kind too."""
    quick = save in (kinds.sharded_folder, kinds.distributed)
    return save if quick else pytest.param(save, marks=pytest.mark.slow)


@pytest.mark.parametrize("save", [quick_or_slow(save) for save in kinds.KINDS])
def test_starting_from_every_kind_of_checkpoint(cli, save):
    Path("saved").mkdir()
    path = save(model := mlp(64, 10), Path("saved"))
    line = "model=mlp +ema=constant ema.decay=1 train.steps=1"
    run = cli.train("run", f"{line} train.init_from={path}")
    assert_same(state(run)["ema"]["averages"]["ema-1"], model.state_dict())


@pytest.mark.parametrize(
    "optimizer", ["sgd optimizer.momentum=0", pytest.param("adamw", marks=pytest.mark.slow)]
)
def test_an_average_that_is_not_finite(cli, optimizer):
    line = f"optimizer={optimizer} {BRIEF} +ema=constant"
    line += " imports=[tests.user_code] ema.strategy=spoilt"
    cli.train("weight", f"{line} +ema.options.spoilt=0.weight")
    message = cli.fails("export weight --weights ema-0.99 -o out.pt")
    assert "0.weight is not finite in ema-0.99" in message and not Path("out.pt").exists()
    run = cli.train("buffer", f"{line} +ema.options.spoilt=1.running_var")
    cli("export buffer --weights ema-0.99 -o out.pt")
    assert_same(torch.load("out.pt")["1.running_var"], state(run)["model"]["1.running_var"])


@pytest.mark.parametrize("strategy", ["last_part", "listed", "tree"])
def test_a_strategy_that_takes_a_part_of_the_model(cli, strategy):
    own = "imports=[tests.user_code] model=custom model._target_=tests.user_code.Nested"
    run = cli.train("run", f"{own} {BRIEF} +ema=constant ema.decay=0.9 ema.strategy={strategy}")
    scores = cli.json("evaluate run --weights ema-0.9")
    assert scores["val"] == run.summary()["metrics"]["ema-0.9"]["val"]


def test_best_weights_that_hold_a_nan(cli):
    run = cli.train("run", f"model=mlp {BRIEF}")
    file = run.path / "checkpoints" / run.summary()["best"]["file"]
    torch.save(torch.load(file) | {"1.bias": torch.full((128,), torch.nan)}, file)
    assert "1.bias is not finite" in cli.fails("export run --weights best -o out.pt")


def test_an_average_of_what_is_no_tensor_of_the_model_is_refused(cli):
    line = "imports=[tests.user_code] model=mlp +ema=constant ema.strategy=rows"
    cli.train("run", f"{line} {BRIEF}")
    assert "has no rows" in cli.fails("export run --weights ema-0.99 -o out.pt")
