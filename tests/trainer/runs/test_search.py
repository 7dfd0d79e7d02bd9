"""The posthoc command."""

import os
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ema
from tests.cli import board, finish, start
from tests.helpers import assert_same


def test_posthoc(cli):
    run = cli.train(
        "run",
        "model=mlp +ema=posthoc ema.decay=0.97 train.steps=200 train.eval_every=50 "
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
    assert not rows["posthoc-ema-0.3"]["reliable"] and "approximate" in output
    assert results["selected"] == min(rows, key=lambda n: rows[n]["val"]["loss"])
    assert cli.json("evaluate run --weights posthoc")["test"] == pytest.approx(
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
    assert "cannot be rebuilt" in cli.fails("export run --weights posthoc-ema-0.4 -o x.pt")
    scored = cli.json("evaluate run --weights posthoc-ema-0.3")["val"]
    assert scored == pytest.approx(rows["posthoc-ema-0.3"]["val"])
    assert "--decay: decay is 99.9" in cli.fails("posthoc run --decay 99.9")


RECORDED = "model=mlp +ema=posthoc train.steps=60 ema.snapshot_every=20 checkpoint.every=60"


@pytest.mark.usefixtures("no_pictures")
def test_raw_is_a_candidate_without_the_last_snapshot(cli):
    run = cli.train("run", RECORDED)
    assert "posthoc-mean@40 " in cli("posthoc run")
    max(run.path.glob("snapshots/step-*")).unlink()
    output = cli("posthoc run --decay 0.98")
    assert "the averages end there" in output and "raw at step 60 on test" in output
    results, live = run.read_json("posthoc.json"), run.summary()["metrics"]["raw"]
    assert (results["selected"], results["test"]) == ("raw", live["test"])
    assert cli.json("evaluate run --weights posthoc")["val"] == live["val"]
    shutil.rmtree("run/snapshots")
    assert "Wrote raw at step 60" in cli("export run --weights posthoc -o raw.pt")


@pytest.mark.slow
def test_a_read_only_run_gives_its_tables(cli):
    run = cli.train("run", RECORDED)
    run.path.chmod(0o555)
    # Root writes anywhere, unless it gives that right up.
    bound = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    try:
        searched = finish(start("posthoc run --sigma-rel 0.1", prefix=bound))
        compared = finish(start("compare run", prefix=bound))
    finally:
        run.path.chmod(0o755)
    assert "<- selected" in searched and "not saved in run (Permission denied)" in searched
    assert "<- selected" in compared and "--plot" in compared


def test_snapshots_follow_a_registered_strategy(cli):
    own = "model=cnn imports=[tests.user_code] ema.strategy=kernels"
    run = cli.train("run", f"{RECORDED} {own} train.steps=20 ema.snapshot_every=5")
    for name in ("power-0.05", "posthoc-power-0.05"):
        cli(f"export run --weights {name} -o {name}.pt")
    live, rebuilt = torch.load("power-0.05.pt"), torch.load("posthoc-power-0.05.pt")
    torch.testing.assert_close(rebuilt, live, atol=1e-5, rtol=0)

    last = max(run.path.glob("snapshots/step-*"))
    with safe_open(last, "pt") as file:
        tensors, metadata = load_file(last), file.metadata()
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["live/8.weight"][0, 0] = torch.nan
    save_file(tensors, last, metadata)
    assert "8.weight is not finite" in cli.fails("export run --weights posthoc-power-0.05 -o x.pt")
