"""`+ema=auto` searches a run's snapshots when it ends."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ema
from tests.cli import FAULTY, SHORT, assert_same_run, finish, start
from tests.helpers import assert_same
from trainer.runs import comparison, comparison_text
from trainer.store.run import Run

# A high rate makes the raw weights noisy, so that an average wins.
AUTO = "+ema=auto model=mlp optimizer.lr=0.05 train.steps=100 checkpoint.every=100"
BRIEF = f"{AUTO} train.steps=40 train.eval_every=20 ema.snapshot_every=10"


def scores(cli, run, options=""):
    found = cli.json(f"evaluate {run} {options}")
    return {split: pytest.approx(found[split], rel=1e-4) for split in ("val", "test")}


@pytest.mark.parametrize(
    "more",
    [
        "checkpoint.best_of_each=false ema.snapshot_every=30",
        pytest.param("", marks=pytest.mark.slow),
    ],
)
def test_the_best_average_is_selected_and_exported(cli, more):
    run = cli.train("run", f"{AUTO} {more}")
    summary, search = run.summary(), run.read_json("posthoc.json")
    losses = {row["weights"]: row["val"]["loss"] for row in search["results"]}
    assert 20 <= len(losses) <= 30 and summary["auto"] == min(losses, key=losses.get)
    assert summary["selected"] == "auto" and f"auto is {summary['auto']}" in cli.output
    assert summary["metrics"]["auto"] == scores(cli, run)
    assert (run.path / "posthoc.png").exists()
    assert "Selected on validation: auto" in comparison_text.verdict(*comparison.compare([run]))

    cli("export run -o model.pt")
    row = next(row for row in search["results"] if row["weights"] == summary["auto"])
    schedule = ema.schedules.decode(row["schedule"])
    rebuilt = ema.posthoc.reconstruct("run/snapshots", schedule, row["step"])
    assert_same(torch.load("model.pt"), rebuilt.weights)


@pytest.mark.usefixtures("no_pictures")
def test_on_a_run_that_over_fits_it_ends_early_and_beats_every_evaluation(cli):
    line = f"{AUTO} task.augment=false train.steps=600 train.eval_every=20 ema.snapshot_limit=8"
    run = cli.train("run", line)
    summary, evaluated = run.summary(), [row for row in run.rows() if row["split"] == "val"]
    assert summary["metrics"]["auto"]["val"]["loss"] == min(row["loss"] for row in evaluated)
    assert int(summary["auto"].partition("@")[2]) == summary["auto_step"] < 600
    assert cli.json("evaluate run --weights auto")["step"] == summary["auto_step"]
    ((*_, found),) = comparison.compare([run])
    assert found.step == summary["auto_step"] and "Plot:" in cli("compare run")
    assert found.best_raw_low == pytest.approx(summary["verdict"]["minus_best_raw"]["loss"]["low"])
    assert "raw's best step" in comparison_text.verdict([replace(found, selected=True)])
    assert "at most 8 snapshots" in cli.output and len(list(run.path.glob("snapshots/step*"))) == 8
    cli("posthoc run")
    assert run.read_json("posthoc.json")["selected"] == summary["auto"]
    for name in ("posthoc", summary["auto"]):
        assert summary["metrics"]["auto"] == scores(cli, run, f"--weights {name}")


@pytest.mark.usefixtures("no_pictures")
def test_weights_that_the_run_evaluated_can_win(cli):
    run = cli.train("run", f"{AUTO} train.steps=40 train.direction=max ema.snapshot_every=40")
    summary = run.summary()
    (name, step), best = summary["auto"].split("@"), summary["best"]
    assert (name, int(step)) == (best["weights"], best["step"])
    cli("posthoc run")
    assert summary["metrics"]["auto"] == scores(cli, run, "--weights posthoc")


@pytest.mark.usefixtures("no_pictures")
def test_it_changes_no_training_and_a_longer_run_searches_again(cli):
    plain, short = cli.train("plain", f"{BRIEF} ema.search=false"), cli.train("short", BRIEF)
    assert [row for row in short.rows() if row["weights"] != "auto"] == plain.rows()
    cli("resume short train.steps=60")
    assert_same_run(short, cli.train("long", f"{BRIEF} train.steps=60"))
    assert len(list(short.path.glob("checkpoints/best-*-auto.pt"))) == 1


@pytest.mark.usefixtures("no_pictures")
def test_a_run_that_stops_early(cli):
    run = cli.train("run", f"{AUTO} train.steps=5000 train.patience=2")
    summary = run.summary()
    assert summary["step"] < 5000 and run.read_json("posthoc.json")["step"] == summary["step"]
    assert summary["metrics"]["auto"] == scores(cli, run, "--weights auto")
    assert summary["metrics"][summary["selected"]] == scores(cli, run)


@pytest.mark.usefixtures("no_pictures")
def test_fresh_batch_norm_statistics_are_kept(cli):
    run = cli.train("run", "+ema=auto ema.buffers=recompute ema.recompute_batches=1 train.steps=10")
    cli("export run --weights auto -o model.pt")
    assert run.summary()["metrics"]["auto"] == scores(cli, run, "--weights model.pt")


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "code"), [("term", 143), ("kill", -9)])
def test_a_run_that_is_stopped_in_its_search_resumes(cli, fault, code):
    clean = cli.train("clean", f"{AUTO} {FAULTY} checkpoint.every=10")
    Path(f"{fault}-eval25").touch()  # ten evaluations of two weights, and two on test, come before
    finish(start(f"{SHORT} {AUTO} {FAULTY} checkpoint.every=10 hydra.run.dir=run"), code)
    cli("resume run")
    assert_same_run(clean, Run(Path("run")))


@pytest.mark.slow
def test_on_two_ranks(cli):
    line = f"{SHORT} {AUTO} optimizer=sgd optimizer.lr=0.3 task.augment=false"
    finish(start(f"-m {line} train.parallel=ddp,fsdp hydra.sweep.dir=many", ranks=2))
    alone = cli.train("alone", line).summary()
    for run in Run.find(Path("many")):
        assert run.summary()["auto"] == alone["auto"]
        assert run.summary()["metrics"]["auto"] == scores(cli, run, "--weights auto")


def test_a_search_needs_snapshots(cli):
    assert "ema.snapshot_every" in cli.fails("+ema=warmup ema.search=true")
