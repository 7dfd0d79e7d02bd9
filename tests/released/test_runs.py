"""Runs that a release stored open whole, and a fixed seed still gives the same curves."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from tests.cli import ROOT
from tests.released.store import LONGER
from trainer.store.run import Run

RUNS = sorted(file.parent for file in ROOT.glob("tests/fixtures/*/runs/*/run.json"))
NEWEST = {path.name: path for path in RUNS}


# One of each release. `make test-slow` runs the others.
QUICK = {"0.1.0-diffusion", "0.2.0-classification", "0.3.0-auto", "0.4.0-photos", "0.5.0-lora_auto"}
QUICK |= {"0.8.0-auto"}


def cases(paths):
    names = {f"{path.parents[1].name}-{path.name}": path for path in paths}
    return [
        pytest.param(path, id=name, marks=[] if name in QUICK else pytest.mark.slow)
        for name, path in names.items()
    ]


@pytest.fixture(params=cases(RUNS))
def run(request, cli):
    shutil.copytree(request.param.parent, os.curdir, dirs_exist_ok=True)
    return Run(Path(request.param.name))


def close_to(figures):
    """Another processor rounds differently."""
    if isinstance(figures, dict):
        return {name: close_to(value) for name, value in figures.items()}
    return pytest.approx(figures, rel=1e-3, abs=1e-5) if isinstance(figures, float) else figures


def assert_curves_of_the_longer_run(run, name):
    expected = list(map(json.loads, Path(f"{name}-longer.jsonl").read_text().splitlines()))
    rows = run.rows()
    if run.version < 5:  # the search of its release had other candidates
        rows, expected = ([r for r in each if r["weights"] != "auto"] for each in (rows, expected))
    assert rows == [close_to(row) for row in expected]


def test_it_exports_and_is_read_by_posthoc_and_compare(cli, run):
    summary = run.summary()
    for name, metrics in summary["metrics"].items():
        cli(f"export {run} --weights {name} -o out.safetensors --force")
        scores = cli.json(f"evaluate {run} --weights out.safetensors")
        assert scores["test"] == close_to(metrics["test"])
    best = cli.json(f"evaluate {run}")
    assert best["val"][summary["metric"]] == close_to(summary["best"]["value"])
    cli(f"posthoc {run} --sigma-rel 0.05")
    raw, rebuilt = run.read_json("posthoc.json")["results"]
    assert raw["val"] == close_to(summary["metrics"]["raw"]["val"]) and rebuilt["reliable"]
    assert f"Selected on validation: {summary['selected']}," in cli(f"compare {run}")


def test_it_resumes(cli, run):
    assert "from step 8" in cli(f"resume {run} train.steps={LONGER}")
    assert_curves_of_the_longer_run(run, run.path.name)


@pytest.mark.parametrize("run", cases(NEWEST.values()), indirect=True)
def test_its_command_gives_the_same_curves(cli, run):
    """A release that changes these says so in CHANGELOG.md, and stores the run anew."""
    cli(f"{shlex.join(run.origin()['overrides'])} train.steps={LONGER} hydra.run.dir=again")
    assert_curves_of_the_longer_run(Run(Path("again")), run.path.name)
