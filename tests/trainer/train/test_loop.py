"""Whole runs, from the command line."""

from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from torch.testing import assert_close

from tasks.models.vision import cnn
from tests.cli import SHORT, board, state
from tests.helpers import assert_same
from trainer.runs.weights import Weights
from trainer.store.metrics import curves
from trainer.store.run import Run
from trainer.train import lifecycle

STRATEGIES = ["state_dict", "parameter_list", "optimizer_state", "rollout"]


def with_dropout(input_shape, num_classes, **_):
    return cnn(input_shape, num_classes, width=2).append(torch.nn.Dropout(0.1))


@pytest.mark.slow
def test_the_default_run_learns_and_its_average_is_better(cli):
    assert "warning" not in cli("+ema=warmup")
    (run,) = Run.find(Path("outputs"))
    summary, losses = run.summary(), curves(run.rows(), "val", "loss")
    assert (summary["status"], summary["step"]) == ("finished", 3000)
    assert summary["metrics"]["ema-0.999"]["test"]["accuracy"] >= 0.98
    late = {
        name: sum(v for step, v in line.items() if step > 1500) for name, line in losses.items()
    }
    assert late["ema-0.999"] < late["raw"]


def test_a_run_leaves_curves_and_a_report(cli):
    cli.draws_report = True
    output = cli("+ema=warmup train.steps=100 train.eval_every=50")
    (run,) = Run.find(Path("outputs"))
    summary, losses = run.summary(), curves(run.rows(), "val", "loss")
    assert (summary["status"], summary["step"]) == ("finished", 100)
    assert summary["metrics"]["ema-0.999"]["test"]["accuracy"] >= 0.8
    assert "warning" not in output and "tensorboard --logdir outputs" in output
    assert (run.path / "report.png").read_bytes().startswith(b"\x89PNG")
    raw, average = board(run.path / "raw"), board(run.path / "ema-0.999")
    assert {"val/loss", "val/accuracy"} <= raw.keys() & average.keys()
    assert dict(average["val/loss"]) == pytest.approx(losses["ema-0.999"])
    assert dict(average["ema/decay"])[100] == pytest.approx(101 / 110)
    assert all(0 < distance < 1 for _, distance in average["ema/distance"])


def test_passive_averages_leave_training_bit_identical(cli):
    line = f"model._target_={__name__}.with_dropout train.steps=8 train.eval_every=3"
    plain = cli.train("plain", line)
    assert list(plain.summary()["metrics"]) == ["raw"]
    options = "warmup ema.buffers=recompute ema.recompute_batches=3", "swa ema.swap_in_place=true"
    for index, preset in enumerate([*STRATEGIES, "posthoc", *options]):
        run = cli.train(f"run{index}", f"{line} ema={preset}")
        assert_same(*([state(r)["model"], state(r)["optimizer"]] for r in (plain, run)))
        assert [row for row in run.rows() if row["weights"] == "raw"] == plain.rows()


def test_seed_0_is_a_seed(cli):
    first, again, other = (
        cli.train(f"run{i}", f"model=mlp train.steps=4 seed={s}").rows()
        for i, s in enumerate((0, 0, 1))
    )
    assert first == again != other


def test_a_list_of_decays_gives_the_curves_of_a_sweep(cli):
    together = cli.train("one", "model=mlp train.steps=12 +ema=warmup ema.decay=[0.5,0.7]")
    cli(f"-m {SHORT} model=mlp train.steps=12 +ema=warmup ema.decay=0.5,0.7")
    swept = Run.find(Path("outputs"))
    assert curves([row for run in swept for row in run.rows()], "val", "loss") == curves(
        together.rows(), "val", "loss"
    )
    content = (
        EventAccumulator(str(swept[1].path / "ema-0.7")).Reload().PluginTagToContent("hparams")
    )
    hparams = metadata.parse_session_start_info_plugin_data(
        content[metadata.SESSION_START_INFO_TAG]
    ).hparams
    assert (hparams["ema.decay"].number_value, hparams["ema"].string_value) == (0.7, "warmup")


def test_the_job_returns_the_selected_metric_and_raw_is_a_candidate(cli):
    run = cli.train("run", "model=mlp +ema=constant ema.decay=0.999")
    assert run.summary()["selected"] == "raw"
    assert (
        lifecycle.execute(run, run.config(), None) == run.summary()["metrics"]["raw"]["val"]["loss"]
    )


def test_accumulation_is_a_bigger_batch(cli):
    common = "model=mlp optimizer=sgd task.augment=false +ema=warmup train.clip=0.1"
    whole, parts = (
        cli.train("a", common),
        cli.train("b", f"{common} train.batch_size=8 train.accumulate=4"),
    )
    assert_close(state(whole)["ema"]["averages"], state(parts)["ema"]["averages"])
    assert state(parts)["ema"]["step"] == 30


def test_clipping_bounds_a_step(cli):
    common = "model=mlp optimizer=sgd optimizer.momentum=0 optimizer.lr=1 train.steps=1"
    saved = state(cli.train("run", f"{common} train.clip=0.001 +ema=constant ema.decay=1"))
    moved = [
        (saved["model"][k] - v).flatten() for k, v in saved["ema"]["averages"]["ema-1"].items()
    ]
    assert torch.cat(moved).norm().item() == pytest.approx(0.001, rel=1e-2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(cli, precision):
    full, half = (
        cli.train(p, f"model=mlp +ema=warmup train.steps=10 train.precision={p}")
        for p in ("fp32", precision)
    )
    first, second = (run.summary()["metrics"]["ema-0.999"]["val"]["loss"] for run in (full, half))
    assert first != second and first == pytest.approx(second, rel=0.05)


@pytest.mark.slow
def test_compile(cli):
    eager, compiled = (
        cli.train(c, f"model=mlp +ema=warmup train.compile={c}") for c in ("False", "True")
    )
    assert_close(
        state(eager)["ema"]["averages"], state(compiled)["ema"]["averages"], atol=1e-4, rtol=0
    )


def test_switch_ema(cli):
    # The average stays at the initial weights, so after a switch the live ones are back there.
    run = cli.train(
        "run",
        "model=mlp optimizer=sgd optimizer.momentum=0 +ema=constant "
        "ema.decay=1 ema.switch_every=20 train.steps=21",
    )
    distances = curves(run.rows(), "ema", "distance")["ema-1"]
    assert distances[21] < distances[10] / 3 < distances[20] / 3


def test_recomputed_statistics_are_those_of_the_average(cli):
    run = cli.train(
        "run", "+ema=constant ema.buffers=recompute ema.recompute_batches=3 task.augment=false"
    )
    cli("export run --weights ema-0.99 -o out.pt")
    weights, task = torch.load("out.pt"), Weights(run, run.config()).evaluator.task
    images = torch.cat([batch[0] for batch in task.calibration_batches(3)])
    expected = torch.conv2d(images, weights["0.weight"], padding=1).mean((0, 2, 3))
    assert_close(weights["1.running_mean"], expected)
    assert f"{run.summary()['metrics']['ema-0.99']['test']['loss']!r}" in cli(
        "evaluate run --weights ema-0.99 --json"
    )


@pytest.mark.parametrize(
    "line",
    [
        "model=mlp optimizer._target_=torch.optim.RMSprop lr_schedule=cosine",
        pytest.param("model=timm model.model_name=test_resnet", marks=pytest.mark.slow),
        "model=mlp 'ema.decay={a: {_target_: ema.Cosine, start: 0, end: "
        "0.9, steps: 9}, b: 0.5}' ema.dtype=bfloat16",
        "model=mlp lr_schedule._target_=torch.optim.lr_scheduler.StepLR "
        "~lr_schedule.warmup +lr_schedule.step_size=5",
    ],
)
def test_any_target(cli, line):
    losses = curves(cli.train("run", f"+ema=warmup {line}").rows(), "train", "loss")["raw"]
    assert losses[28] < losses[4]


def test_diagnostics_may_be_tensors_and_cannot_spoil_a_row(cli):
    run = cli.train("run", "model=mlp task._target_=tests.user_code.Careless")
    assert curves(run.rows(), "train", "tensor") == {"raw": dict.fromkeys(range(4, 30, 4), 0.5)}
    assert "has its own step" in cli.output
