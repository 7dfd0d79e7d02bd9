"""The posthoc command."""

import json

import pytest
import torch

import ema
from tests.cli import board
from tests.helpers import assert_same


def test_posthoc(cli):
    run = cli.train(
        "run",
        "+ema=posthoc ema.decay=0.97 train.steps=200 train.eval_every=50 "
        "ema.snapshot_every=10 checkpoint.every=1000",
    )
    assert "20 snapshots will take about" in cli.output
    output = cli("posthoc run --decay 0.3 0.97 --sigma-rel 0.05,0.2")
    results = run.read_json("posthoc.json")
    rows = {row["weights"]: row for row in results["results"]}
    for name, live in run.summary()["metrics"].items():
        assert rows["raw" if name == "raw" else f"posthoc-{name}"]["val"] == pytest.approx(
            live["val"], rel=1e-3
        )
    assert not rows["posthoc-ema-0.3"]["reliable"] and "cannot be rebuilt" in output
    assert results["selected"] == min(
        (n for n in rows if rows[n]["reliable"]), key=lambda n: rows[n]["val"]["loss"]
    )
    assert json.loads(cli("evaluate run --weights posthoc --json"))["test"] == pytest.approx(
        results["test"], rel=1e-5
    )
    assert (
        len(board(run.path / "posthoc/sigma_rel")["posthoc/loss"]) == 2
        and (run.path / "posthoc.png").exists()
    )
    cli("export run --weights posthoc-power-0.1 -o rebuilt.pt")
    assert_same(
        torch.load("rebuilt.pt"), ema.posthoc.reconstruct("run/snapshots", ema.Power(0.1)).weights
    )
    assert "cannot be rebuilt" in cli.fails("export run --weights posthoc-ema-0.3 -o x.pt")
    assert "--decay: decay is 99.9" in cli.fails("posthoc run --decay 99.9")
    assert "posthoc-ema-0.99 " in cli("posthoc run")
