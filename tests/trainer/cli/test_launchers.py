"""Hydra's plugins, really run."""

import math
from pathlib import Path

import optuna
import pytest
import yaml

from tests.cli import FAULTY, SHORT, assert_same_run, finish, start
from trainer.store.run import Run

LINE = f"{SHORT} model=mlp +ema=warmup"


@pytest.mark.slow
def test_joblib(cli):
    finish(start(f"-m sweep=joblib {LINE} seed=0,1"))
    assert_same_run(Run.find(Path("outputs"))[1], cli.train("alone", f"{LINE} seed=1"))


@pytest.mark.slow
def test_a_job_that_submitit_requeues_resumes(cli):
    clean = cli.train("clean", f"{LINE} {FAULTY}")
    Path("tasks.py").write_text("raise SystemExit('the wrong tasks')")  # first on a worker's path
    Path("usr2-15").touch()  # the signal that Slurm sends before a time limit
    finish(start(f"-m hydra/launcher=submitit_local {LINE} {FAULTY}"))
    log = "".join(file.read_text() for file in Path("outputs").rglob("*_log.out"))
    assert "from step 15" in log
    assert_same_run(clean, *Run.find(Path("outputs")))


@pytest.mark.slow
def test_optuna_searches_on_the_returned_metric(cli):
    cli(
        f"-m sweep=optuna hydra.sweeper.n_trials=3 {LINE} "
        "'optimizer.lr=tag(log,interval(1e-5,1e-2))'"
    )
    summaries = [run.summary() for run in Run.find(Path("outputs"))]
    found = yaml.safe_load(next(Path("outputs").rglob("optimization_results.yaml")).read_text())
    assert len(summaries) == 3
    assert found["best_value"] == min(s["metrics"][s["selected"]]["val"]["loss"] for s in summaries)
    assert "direction=maximize" in cli.fails("-m sweep=optuna hydra.sweeper.n_trials=1 task=ppo")


SEARCH = f"-m sweep=optuna {LINE} optimizer=sgd"


@pytest.mark.slow
def test_a_search_goes_on_past_diverging_trials_and_is_stored(cli):
    stored = "hydra.sweeper.storage=sqlite:///study.db hydra.sweeper.study_name=rates"
    output = cli(f"{SEARCH} hydra.sweeper.n_trials=4 {stored} 'optimizer.lr=choice(1e30,0.01)'")
    trials = optuna.load_study("rates", "sqlite:///study.db").trials
    diverged = [trial.params["optimizer.lr"] > 1 for trial in trials]
    assert len(trials) == 4 and 0 < sum(diverged) < 4
    assert [trial.value > 1e30 for trial in trials] == diverged
    assert f"{sum(diverged)} of 4 jobs failed" in output
    found = yaml.safe_load(next(Path("outputs").rglob("optimization_results.yaml")).read_text())
    assert found["best_params"] == {"optimizer.lr": 0.01} and math.isfinite(found["best_value"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("'optimizer.lr=interval(1e30,1e31)'", "2 of 2 jobs failed"),
        ("'optimizer.lr=interval(0.1,0.2)' +model.depht=2", "1 of 1 jobs failed"),
        ("'optimizer.lr=interval(0.1,0.2)' +train.stepz=2", "train.stepz"),
    ],
)
def test_a_search_with_no_result_says_why(cli, line, message):
    assert message in cli.fails(f"{SEARCH} hydra.sweeper.n_trials=2 {line}")
