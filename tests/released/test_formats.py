"""One run that holds every format, and formats that are newer than the program."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tasks.models.vision import cnn
from tests.cli import ROOT, state
from trainer.store.run import Run


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("run-v*")), ids=lambda p: p.name
)
def test_a_run_of_a_released_version_opens_whole(cli, fixture):
    run = Run(shutil.copytree(fixture, Path("run")))
    summary = run.summary()
    for name, metrics in summary["metrics"].items():
        assert cli.json(f"evaluate run --weights {name}")["test"] == pytest.approx(
            metrics["test"], rel=1e-4
        )
    assert cli.json("evaluate run --weights best")["val"]["loss"] == pytest.approx(
        summary["best"]["value"], rel=1e-4
    )
    rebuilt = cli.json("evaluate run --weights posthoc-ema-0.9")
    assert rebuilt["val"]["loss"] == pytest.approx(
        summary["metrics"]["ema-0.9"]["val"]["loss"], rel=1e-2
    )
    assert "Selected" in cli("compare run")
    cli("resume run train.steps=30")
    fresh = cli.train(
        "fresh",
        " ".join(
            o for o in run.origin()["overrides"] if not o.startswith(("hydra", "train.steps"))
        ),
    )
    torch.testing.assert_close(
        state(run)["ema"]["averages"], state(fresh)["ema"]["averages"], atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("file", ["run.json", "checkpoints/step-0000000020/manifest.json"])
def test_a_newer_format_is_refused(cli, file):
    path = shutil.copytree(ROOT / "tests/fixtures/run-v1", Path("run")) / file
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    assert "version 99; upgrade" in cli.fails("resume run train.steps=30")


def test_a_checkpoint_of_version_1_tells_its_buffers_from_its_parameters():
    buffers = state(Run(ROOT / "tests/fixtures/run-v1"))["buffers"]
    assert buffers == [name for name, _ in cnn((1, 8, 8), 10).named_buffers()]
