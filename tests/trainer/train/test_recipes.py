"""Epochs, the selecting metric, early stopping, plateaus and parameter groups."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from timm.optim import create_optimizer_v2
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tasks.models.vision import cnn
from tests.cli import assert_same_run, state
from tests.helpers import assert_same
from trainer.store.metrics import curves
from trainer.store.run import Run

EPOCH = 9  # steps of 2 x 64 in 1,077 samples
SMALL = "model=mlp model.width=8 train.batch_size=64 train.accumulate=2 train.device=cpu"
SCRIPTED = "model=mlp model.width=8 task._target_=tests.user_code.Scripted train.steps=200"


def test_epochs_are_steps(cli):
    line = f"{SMALL} lr_schedule=cosine +ema=posthoc"
    cli(
        f"{line} train.epochs=4 train.eval_every=1ep train.log_every=0.5ep checkpoint.every=2ep "
        "lr_schedule.warmup=1ep ema.start=1ep hydra.run.dir=epochs"
    )
    cli(
        f"{line} train.steps={4 * EPOCH} train.eval_every={EPOCH} train.log_every=4 "
        f"checkpoint.every={2 * EPOCH} lr_schedule.warmup={EPOCH} ema.start={EPOCH} "
        "hydra.run.dir=steps"
    )
    epochs, steps = Run(Path("epochs")), Run(Path("steps"))
    assert_same_run(epochs, steps)
    assert epochs.config().ema == steps.config().ema
    assert "add lr_schedule.steps=36" in cli.fails("resume epochs train.epochs=5")


def test_a_run_in_epochs_is_given_again_and_made_longer(cli):
    line = f"{SMALL} train.epochs=2 train.eval_every=1ep hydra.run.dir=run"
    assert "18 steps (2 epochs)" in cli(line)
    assert "finished already" in cli(line)
    assert "27 steps (3 epochs)" in cli("resume run train.epochs=3")
    assert "30 steps on" in cli("resume run train.steps=30")
    assert "train.steps from 30 to 9" in cli.fails("resume run train.epochs=1")


def test_the_chosen_metric_selects(cli):
    run = cli.train("run", "model=mlp +ema=constant ema.decay=0.5 train.metric=accuracy")
    summary, lines = run.summary(), curves(run.rows(), "val", "accuracy")
    assert (summary["metric"], summary["direction"]) == ("accuracy", "max")
    assert summary["best"]["value"] == max(max(line.values()) for line in lines.values())
    cli.train("other", "model=mlp checkpoint.every=30")
    assert cli("compare run other").count("Selected on validation") == 2


def test_early_stopping_ends_a_run_as_finished(cli):
    line = f"{SCRIPTED} +task.scores=[5,4,6,3,3,4,2,9,9,9] +ema=warmup checkpoint.every=1000"
    run = cli.train("run", f"{line} train.patience=2")
    summary = run.summary()
    assert (summary["status"], summary["step"], summary["best"]["step"]) == ("finished", 60, 40)
    assert "Stopped early at step 60" in cli.output and state(run)["progress"]["step"] == 60
    assert all(set(metrics) == {"val", "test"} for metrics in summary["metrics"].values())
    assert "train.patience=N" in cli("resume run")

    shutil.copytree("run", "crashed")
    Path("crashed/summary.json").unlink()
    cli("resume crashed")
    assert_same_run(run, Run(Path("crashed")))

    cli("resume run train.patience=3")
    assert run.summary()["step"] == 100
    assert_same_run(run, cli.train("patient", f"{line} train.patience=3"))


def test_too_few_evaluations_for_the_patience(cli):
    for patience, warned in ((1, False), (2, True)):
        cli.train(
            f"run{patience}",
            f"model=mlp train.steps=3 train.eval_every=1 train.patience={patience}",
        )
        assert ("train.patience can never run out" in cli.output) == warned


def test_seeds_that_stop_at_different_steps_are_compared_at_their_ends(cli):
    line = f"{SCRIPTED} +task.scores=[5,4,6,3,7,8] +ema=warmup train.patience=1 checkpoint.every=99"
    cli.train("runs/0", line)
    other = cli.train("runs/1", line.replace("5,4,6,3", "5,4,3,9") + " seed=1")
    config = other.path / "config.yaml"
    config.write_text(Path("runs/0/config.yaml").read_text().replace("seed: 0", "seed: 1"))
    cli("compare runs --json out.json")
    raw = json.loads(Path("out.json").read_text())[0]
    assert (raw["seeds"], raw["step"], raw["val_mean"]) == (2, 40, (6 + 9) / 2)


@pytest.mark.parametrize("direction", ["max", pytest.param("min", marks=pytest.mark.slow)])
def test_the_plateau_schedule_is_torchs(cli, direction):
    scores = [5, 4, 6, 6, 6, 3, 7, 7, 7, 7]
    line = f"{SCRIPTED} +task.scores={json.dumps(scores, separators=',:')} train.steps=100"
    line += f" lr_schedule=plateau lr_schedule.patience=1 train.direction={direction}"
    run = cli.train("run", f"{line} train.log_every=10 checkpoint.every=40 checkpoint.keep=3")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.003)
    schedule, expected = ReduceLROnPlateau(optimizer, direction, factor=0.3, patience=1), []
    for score in scores:
        expected.append(optimizer.param_groups[0]["lr"])
        schedule.step(score)
    assert list(curves(run.rows(), "train", "lr")["raw"].values()) == expected
    assert len(set(expected)) > 2

    shutil.copytree("run", "crashed")
    for newer in sorted(Path("crashed/checkpoints").glob("step-*"))[1:]:
        shutil.rmtree(newer)
    Path("crashed/summary.json").unlink()
    assert "from step 40" in cli("resume crashed")
    assert_same_run(run, Run(Path("crashed")))


def test_groups_set_rates_and_freeze(cli):
    groups = (
        "[{match: [0.*, 1.*], frozen: true}, {match: *.bias, lr: 0}, {match: 5.*, momentum: 0}]"
    )
    run = cli.train("run", f"optimizer=sgd +ema=warmup 'train.groups={groups}'")
    torch.manual_seed(0)
    start, saved = cnn((1, 8, 8), 10).state_dict(), state(run)
    moved = {name for name, value in saved["model"].items() if not value.equal(start[name])}
    statistics = {"5.running_mean", "5.running_var", "5.num_batches_tracked"}
    assert moved == {"4.weight", "5.weight", "8.weight"} | statistics
    found = [(len(g["params"]), g["lr"], g["momentum"]) for g in saved["optimizer"]["param_groups"]]
    assert found == [(2, 0.05, 0.9), (2, 0, 0.9), (1, 0.05, 0)]
    assert "Group '0.*', '1.*': 3 tensors, frozen" in cli.output
    cli("resume run train.steps=40")
    assert_same(state(run)["model"]["1.running_mean"], start["1.running_mean"])


TIMM = (
    "model=timm model.model_name=test_resnet train.steps=2 "
    "optimizer._target_=timm.optim.create_optimizer_v2 +optimizer.opt=adamw"
)


def test_timms_layer_decay_gets_the_model_and_takes_effect(cli):
    run = cli.train("run", f"{TIMM} +optimizer.layer_decay=0.5")
    model = timm.create_model("test_resnet", num_classes=10, in_chans=1)
    theirs = create_optimizer_v2(model, "adamw", lr=0.003, weight_decay=0.01, layer_decay=0.5)
    expected = [(0.003 * g["lr_scale"], g["weight_decay"]) for g in theirs.param_groups]
    cli("resume run train.steps=4")
    groups = state(run)["optimizer"]["param_groups"]
    assert [(g["lr"], g["weight_decay"]) for g in groups] == expected and len(groups) > 4
    assert len(state(cli.train("plain", TIMM))["optimizer"]["param_groups"]) == 1
    clash = f"{TIMM} +optimizer.layer_decay=0.5 'train.groups=[{{match: fc.*, lr: 1}}]'"
    assert "drop lr from train.groups" in cli.fails(clash)


def test_a_factory_of_the_users_gets_the_model(cli):
    run = cli.train(
        "run", "model=mlp train.steps=1 optimizer._target_=tests.user_code.for_the_head"
    )
    assert set(state(run)["optimizer"]["state"]) == {"5.weight", "5.bias"}
