"""A run's verdict, and what it records of itself."""

import subprocess
from datetime import UTC, datetime

import pytest
import torch

from tests.ema.posthoc.test_intervals import paired
from trainer.runs.weights import Weights
from trainer.store import sample_scores
from trainer.train import gains

OVERFITS = "model=mlp task.augment=false optimizer.lr=0.05 train.steps=200 checkpoint.every=200"


def losses(run, name):
    weights = Weights(run, run.config())
    model, task = weights.evaluator.model, weights.evaluator.task
    model.load_state_dict(weights.read(name)[2])
    batch = task.prepare(torch.utils.data.default_collate(list(task.splits["test"])), None)
    return task.measure(model.eval(), batch)["loss"].tolist()


def test_an_average_is_compared_with_the_last_and_the_best_raw_weights(cli):
    cli.draws_report = True
    run = cli.train("run", f"+ema=warmup {OVERFITS}")
    summary, raw = run.summary(), losses(run, "raw")
    assert gains.from_json(summary["minus_raw"]["ema-0.999"]["loss"]) == paired(
        losses(run, "ema-0.999"), raw
    )
    assert summary["minus_raw"]["ema-0.999"]["accuracy"]["low"] < 0.1
    assert sample_scores.load(run, "raw", "loss")[0] == pytest.approx(raw, abs=1e-4)
    best, verdict = summary["best_raw"], summary["verdict"]
    assert best["step"] == summary["best_of"]["raw"]["step"] < 200
    delivered = losses(run, "best")
    assert gains.from_json(verdict["minus_raw"]["loss"]) == paired(delivered, raw)
    assert gains.from_json(verdict["minus_best_raw"]["loss"]) == paired(
        delivered, losses(run, "best:raw")
    )
    assert f"raw's best step ({best['step']})" in cli.output.splitlines()[-1]
    assert "minus raw (95%)" in cli.output and (run.path / "report.png").exists()


def test_when_raw_wins_the_verdict_says_so(cli):
    cli.train("run", "model=mlp +ema=constant ema.decay=0.9")
    assert "No average beat the raw weights" in cli.output
    assert "ema-0.9 is worse than raw: test loss +" in cli.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "metric", "sizes"),
    [
        ("task=ppo task.episodes=3 train.steps=4", "return", [3]),
        (
            "task=diffusion task.samples=70 task.sampling_steps=2 model.width=8",
            "frechet",
            [70, 360],
        ),
    ],
)
def test_episodes_and_pictures_are_the_samples(cli, line, metric, sizes):
    run = cli.train("run", f"+ema=warmup {line}")
    gain = run.summary()["minus_raw"]["ema-0.999"]
    assert gain[metric]["low"] <= gain[metric]["mean"] <= gain[metric]["high"]
    assert list(map(len, sample_scores.load(run, "raw", metric))) == sizes
    assert "frechet_floor" not in gain


def test_a_run_records_its_date_commit_and_libraries(cli):
    git = ["git", "-c", "user.name=n", "-c", "user.email=n@example.org"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "m"]):
        subprocess.run([*git, *command], check=True)
    origin = cli.train("run", "model=mlp optimizer=schedule_free train.steps=1").origin()
    assert origin["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:-1]
    assert (datetime.now(UTC) - datetime.fromisoformat(origin["date"])).total_seconds() < 600
    assert origin["packages"].keys() >= {"python", "torch", "ema-trainer", "schedulefree"}
