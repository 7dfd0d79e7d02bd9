"""What was best on validation is what a run reports and delivers."""

import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
from hydra.experimental.callback import Callback
from safetensors import safe_open

from tests import user_code
from tests.cli import FAULTY, SHORT, state
from tests.helpers import assert_same, save_tiny_lm
from trainer.store.metrics import curves

# At this rate the loss jumps about, so the last step is not the best.
NOISY = (
    "model=mlp optimizer.lr=0.3 train.eval_every=2 +ema=constant ema.decay=0.3 checkpoint.every=30"
)
PPO = "task=ppo +ema=rollout task.envs=2 task.horizon=16 task.episodes=1"


class WritesResult(Callback):
    """Writes down what a sweeper would be told."""

    def on_job_end(self, config, job_return, **_):
        Path("result").write_text(repr(job_return.return_value))


def test_the_best_weights_are_the_default(cli):
    run = cli.train("run", f"{NOISY} +hydra.callbacks.result._target_={__name__}.WritesResult")
    lines = curves(run.rows(), "val", "loss")
    loss, step, name = min((v, s, name) for name, line in lines.items() for s, v in line.items())
    assert step < 30 and float(Path("result").read_text()) == loss

    scores = cli.json("evaluate run")
    assert (scores["weights"], scores["step"], scores["val"]["loss"]) == (name, step, loss)
    assert scores == run.summary()["delivered"]
    row = rf"{name} +{step} .* {scores['test']['loss']:.4f} .*<- selected"
    assert re.search(row, cli.output) and cli.output.count("<- selected") == 1
    assert re.search(row, cli("resume run"))

    cli("export run -o best.safetensors")
    assert safe_open("best.safetensors", "pt").metadata()["step"] == str(step)
    assert cli.json("evaluate run --weights best.safetensors")["test"] == scores["test"]
    last = cli.json("evaluate run --weights last")
    assert (last["weights"], last["step"]) == (run.summary()["selected"], 30)
    assert cli.json("evaluate run --weights raw")["step"] == 30

    frozen = "model=mlp +ema=constant ema.decay=1 train.steps=1 train.init_from=run"
    for choice, expected in (("averaged", scores), ("last", last)):
        child = cli.train(choice, f"{frozen} train.init_weights={choice}")
        assert child.summary()["metrics"]["ema-1"]["test"] == expected["test"]


def test_a_run_whose_best_weights_were_deleted_still_finishes(cli):
    run = cli.train("run", f"{NOISY} +optimizer.maximize=true optimizer.lr=0.01")
    (run.path / "checkpoints" / run.summary()["best"]["file"]).unlink()
    assert "of step 2 is not scored on test" in cli("resume run train.steps=32")
    assert run.summary()["delivered"]["step"] == 32
    assert "such as last" in cli.fails("export run -o out.pt")


def test_the_exports_of_a_lora_run(cli):
    save_tiny_lm(Path("lm"))
    line = "task=language model=lora model.name=lm task.root=lm/text.txt task.block=8"
    run = cli.train("run", f"{line} optimizer.lr=3 train.eval_every=2 train.steps=12")
    delivered = run.summary()["delivered"]
    assert delivered["step"] < 12
    cli("export run -o adapter")
    cli("export run -o merged --merge")
    for folder in ("adapter", "merged"):
        found = cli.json(f"evaluate run --weights {folder}")["test"]["loss"]
        assert found == pytest.approx(delivered["test"]["loss"], rel=1e-4)
    assert '"base_model_name_or_path": "lm"' in Path("adapter/adapter_config.json").read_text()
    cwd = str(Path.cwd()).encode()
    assert not [file for file in Path("adapter").iterdir() if cwd in file.read_bytes()]


def test_fresh_statistics_for_any_weights(cli):
    line = "+ema=constant ema.decay=0.9 ema.recompute_batches=2 train.steps=4"
    asked = cli.train("asked", f"{line} ema.buffers=recompute")
    cli.train("run", line)
    cli("export run --weights ema-0.9 -o out.pt")
    expected = asked.summary()["metrics"]["ema-0.9"]["test"]
    assert cli.json("evaluate run --weights out.pt")["test"] != expected
    assert cli.json("evaluate run --weights out.pt ema.buffers=recompute")["test"] == expected


@pytest.mark.parametrize(
    ("groups", "batches"),
    [
        ("[]", [3, 3]),
        ("[{match: body.*, frozen: true}]", [0, 3]),
        ("[{match: *.bias, weight_decay: 0}, {match: neck.*, frozen: true}]", [3, 0]),
        ("[{match: *.bias, frozen: true}]", [3, 3]),
    ],
)
def test_a_part_trains_in_training_mode_unless_it_is_frozen(cli, groups, batches):
    line = f"model=custom model._target_=tests.user_code.WithBody 'train.groups={groups}'"
    weights = state(cli.train("run", f"{line} train.steps=3"))["model"]
    assert [weights[f"{part}.1.num_batches_tracked"] for part in ("body", "neck")] == batches


def test_a_frozen_batch_norm_without_weights_keeps_its_statistics(cli):
    line = "model=custom model._target_=tests.user_code.WithBody +model.affine=false train.steps=3"
    weights = state(cli.train("run", f"{line} 'train.groups=[{{match: neck.*, frozen: true}}]'"))
    assert_same(weights["model"]["neck.1.running_mean"], torch.zeros(2))


@pytest.mark.parametrize("line", [FAULTY, pytest.param(PPO, marks=pytest.mark.slow)])
def test_a_job_frees_its_model_for_the_next(cli, monkeypatch, line):
    models, alive = [], []

    def setup(task, model, context):
        alive.append([each() is not None for each in models])
        models.append(weakref.ref(model))
        task.model, task.context = model, context

    monkeypatch.setattr(user_code.tasks.Task, "setup", setup)
    Path("raise-2").touch()
    gc.disable()
    try:
        command = f"-m {SHORT} {line} train.steps=3 train.batch_size=16 seed=0,1"
        cli.fails(command) if line == FAULTY else cli(command)
    finally:
        gc.enable()
    assert alive == [[], [False]]
