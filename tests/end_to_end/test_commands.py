"""export, evaluate, posthoc and compare, and runs of released versions."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch_ema
import transformers
from safetensors.torch import load_file
from scipy import stats

import ema
from tasks.models.vision import cnn, mlp
from tests.cli import FAULTY, ROOT, SHORT, board, state
from tests.helpers import assert_same
from trainer.metrics import curves
from trainer.run import Run


def test_export_and_evaluate(cli):
    run = cli.train("run", "+ema=constant ema.decay=[0.5,0.9]")
    summary, saved = run.summary(), state(run)
    for name, metrics in summary["metrics"].items():
        cli(f"export run --weights {name} -o out/{name}.safetensors")
        weights = load_file(f"out/{name}.safetensors")
        cnn((1, 8, 8), 10).load_state_dict(weights)
        assert_same(weights, saved["model"] | saved["ema"]["averages"].get(name, {}))
        for source in (name, f"out/{name}.safetensors"):
            scores = json.loads(cli(f"evaluate run --weights {source} --json"))
            assert {"val": scores["val"], "test": scores["test"]} == metrics
    assert summary["selected"] in cli("export run -o half.pt --dtype bfloat16")
    assert {t.dtype for t in torch.load("half.pt", weights_only=True).values()} == {
        torch.bfloat16,
        torch.int64,
    }
    best = min(
        value for line in curves(run.rows(), "val", "loss").values() for value in line.values()
    )
    assert json.loads(cli("evaluate run --weights best --json"))["val"]["loss"] == best
    assert "raw, ema-0.5, ema-0.9, best" in cli.fails("export run --weights ema-0.7 -o x.pt")
    assert ".safetensors or .pt" in cli.fails("export run -o x.onnx")
    assert "+ema=posthoc" in cli.fails("posthoc run")


def test_tied_weights_export_without_the_data(cli, tiny_lm):
    shutil.copy(tiny_lm / "text.txt", "text.txt")
    run = cli.train(
        "run",
        f"task=language model.name={tiny_lm} task.root=text.txt "
        "+ema=parameter_list model.dtype=bfloat16",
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
    assert "text or its tokenizer changed" in cli.fails("resume run train.steps=40")
    assert run.summary()["status"] == "finished"


@pytest.mark.parametrize("choice", ["averaged", "raw"])
def test_starting_from_a_foreign_file(cli, choice):
    models = {"averaged": mlp(64, 10), "raw": mlp(64, 10)}
    peer = torch_ema.ExponentialMovingAverage(models["averaged"].parameters(), 0.9)
    peer.store(models["raw"].parameters())
    torch.save(peer.state_dict(), "theirs.pt")
    line = f"train.init_from=theirs.pt train.init_weights={choice} +ema=constant ema.decay=1"
    run = cli.train("run", f"model=mlp {line}")
    assert_same(state(run)["ema"]["averages"]["ema-1"], models[choice].state_dict())
    assert "found 6 parameters in order" in cli.fails(line)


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


def test_compare(cli):
    common = f"{SHORT} {FAULTY} model=mlp ema.decay=0.9"
    cli(f"-m {common} +ema=constant,warmup seed=0,1,2 hydra.sweep.dir=sweep")
    Path("term-25").touch()
    cli.fails(f"{common} +ema=warmup optimizer.lr=0.1 hydra.run.dir=stopped")
    output = cli("compare sweep stopped --csv out.csv --json out.json")
    records = {(r["settings"], r["weights"]): r for r in json.loads(Path("out.json").read_text())}
    warm = records["+ema=warmup optimizer.lr=0.003", "ema-0.9"]
    metrics = [run.summary()["metrics"] for run in Run.find(Path("sweep"))[3:]]
    ours, raw = ([m[name]["test"]["loss"] for m in metrics] for name in ("ema-0.9", "raw"))
    interval = (test := stats.ttest_rel(ours, raw)).confidence_interval()
    assert (
        warm["difference"] - warm["margin"],
        warm["difference"] + warm["margin"],
    ) == pytest.approx(interval)
    assert (warm["seeds"], warm["test_std"], warm["within_noise"]) == (
        3,
        pytest.approx(stats.tstd(ours)),
        test.pvalue > 0.05,
    )
    stopped = records["+ema=warmup optimizer.lr=0.1", "raw"]
    assert (stopped["step"], stopped["test_mean"], stopped["selected"]) == (20, None, False)
    finished = [record for record in records.values() if record["finished"]]
    assert min(finished, key=lambda record: record["val_mean"])["selected"]
    assert "unfinished" in output and Path("sweep/compare.png").exists()
    assert next(csv.DictReader(Path("out.csv").read_text().splitlines()))["settings"].startswith(
        "'+ema=constant"
    )
    assert "holds no runs" in cli.fails("compare nothing")


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("run-v*")), ids=lambda p: p.name
)
def test_a_run_of_a_released_version_opens_whole(cli, fixture):
    run = Run(shutil.copytree(fixture, Path("run")))
    summary = run.summary()
    for name, metrics in summary["metrics"].items():
        assert json.loads(cli(f"evaluate run --weights {name} --json"))["test"] == pytest.approx(
            metrics["test"], rel=1e-4
        )
    assert json.loads(cli("evaluate run --weights best --json"))["val"]["loss"] == pytest.approx(
        summary["best"]["value"], rel=1e-4
    )
    rebuilt = json.loads(cli("evaluate run --weights posthoc-ema-0.9 --json"))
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
