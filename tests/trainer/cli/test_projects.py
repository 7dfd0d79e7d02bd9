"""Running beside a user's own code and configs."""

import shutil
import subprocess
import sys

import pytest

from tests.cli import ROOT, SHORT, finish, start, state
from trainer.store.run import Run


@pytest.mark.slow
def test_the_example_project(tmp_path):
    shutil.copytree(ROOT / "examples/own_project", project := tmp_path / "project")
    (project / "tasks.py").write_text("raise SystemExit('the wrong tasks')")
    finish(start("--config-dir conf experiment=waves hydra.run.dir=run", cwd=project))
    run = Run(project / "run")
    assert list(state(run)["ema"]["averages"]["ema-0.99"]) == ["0.weight", "2.weight"]
    assert run.summary()["metrics"]["ema-0.99"]["test"]["loss"] < 0.15
    assert "absolute_error" in finish(start("evaluate project/run", cwd=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("source", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_installed_it_runs_beside_the_users_own_conf_and_tasks(tmp_path, source):
    site, work = tmp_path / "site", tmp_path / "work"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source],
        check=True,
    )
    (work / "conf").mkdir(parents=True)
    for name in ("conf/__init__.py", "conf/config.yaml", "tasks.py", "ema.py"):
        (work / name).write_text("raise SystemExit('the wrong file')")
    for program in (["-m", "trainer"], [site / "bin/ema-trainer"]):
        command = [sys.executable, *program, "+ema=warmup", *SHORT.split()]
        subprocess.run(command, cwd=work, env={"PYTHONPATH": str(site)}, check=True)
    assert (site / "trainer/conf/config.yaml").exists()
    assert [run.summary()["status"] for run in Run.find(work)] == ["finished"] * 2
