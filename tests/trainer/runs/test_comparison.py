"""The compare command."""

import csv
import json
import os
from pathlib import Path

import pytest
from scipy import stats

from tests.cli import FAULTY, SHORT
from trainer.store.run import Run


def test_compare(cli):
    common = f"{SHORT} {FAULTY} model=mlp ema.decay=0.9 train.steps=6 train.eval_every=2"
    cli(f"-m {common} +ema=constant,warmup seed=0,1 hydra.sweep.dir=sweep")
    Path("term-5").touch()
    cli.fails(f"{common} +ema=warmup optimizer.lr=0.1 hydra.run.dir=stopped")
    for scores in Path("sweep").glob("*warmup*/test_scores.npz"):
        scores.unlink()  # as in an older run
    output = cli("compare sweep stopped --csv out.csv --json out.json")
    records = {(r["settings"], r["weights"]): r for r in json.loads(Path("out.json").read_text())}
    warm = records["+ema=warmup optimizer.lr=0.003", "ema-0.9"]
    metrics = [run.summary()["metrics"] for run in Run.find(Path("sweep"))[2:]]
    ours, raw = ([m[name]["test"]["loss"] for m in metrics] for name in ("ema-0.9", "raw"))
    interval = (test := stats.ttest_rel(ours, raw)).confidence_interval()
    assert (
        warm["difference"] - warm["margin"],
        warm["difference"] + warm["margin"],
    ) == pytest.approx(interval)
    assert (warm["seeds"], warm["test_std"], warm["within_noise"]) == (
        2,
        pytest.approx(stats.tstd(ours)),
        test.pvalue > 0.05,
    )
    constant = records["+ema=constant optimizer.lr=0.003", "ema-0.9"]
    assert (warm["samples"], constant["samples"], constant["task"][:6]) == (None, 360, "digits")
    stopped = records["+ema=warmup optimizer.lr=0.1", "raw"]
    assert (stopped["step"], stopped["test_mean"], stopped["selected"]) == (4, None, False)
    finished = [record for record in records.values() if record["finished"]]
    assert min(finished, key=lambda record: record["val_mean"])["selected"]
    assert "unfinished" in output and Path("sweep/compare.png").exists()
    assert next(csv.DictReader(Path("out.csv").read_text().splitlines()))["settings"].startswith(
        "'+ema=constant"
    )
    assert "holds no runs" in cli.fails("compare nothing")


def test_one_seed_by_another_metric(cli):
    run = cli.train("run", "model=mlp +ema=warmup train.steps=10")
    output = cli("compare run --metric accuracy --json out.json")
    _, average = json.loads(Path("out.json").read_text())
    expected = run.summary()["minus_raw"]["ema-0.999"]["accuracy"]
    assert [average[key] for key in ("difference", "low", "high")] == list(expected.values())
    assert average["direction"] == "max" and "Its run on digits: run" in output
    assert "none of these runs has a validation bleu" in cli.fails("compare run --metric bleu")
    assert "it has no bleu, but loss, accuracy" in cli.output


@pytest.mark.slow
def test_damaged_runs_do_not_stop_it(cli):
    cli(f"-m {SHORT} model=mlp +ema=warmup seed=0,1,2,3,4 hydra.sweep.dir=sweep")
    runs = Run.find(Path("sweep"))
    cli(f"compare {runs[3]} {runs[4]} --json expected.json")
    for run, name in zip(runs, ["summary.json", "run.json", "config.yaml"], strict=False):
        os.truncate(run.path / name, 40)
    metrics = runs[3].path / "metrics.jsonl"
    os.truncate(metrics, metrics.stat().st_size - 150)
    output = cli("compare sweep --json found.json")
    assert all(f"{run} is left out" in output for run in runs[:3])
    assert f"{runs[3]}/metrics.jsonl is cut" in output
    assert Path("found.json").read_text() == Path("expected.json").read_text()


def test_jobs_are_found_in_their_order(tmp_path):
    for name in ("10_a", "9_a", "2_b"):
        (tmp_path / name).mkdir()
        for file in ("run.json", "config.yaml"):
            (tmp_path / name / file).touch()
    assert [run.path.name for run in Run.find(tmp_path)] == ["2_b", "9_a", "10_a"]
