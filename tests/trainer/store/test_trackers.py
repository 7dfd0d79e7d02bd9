"""Real MLflow on SQLite, W&B offline, and a user's own logger."""

import json
import struct
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image

from tests.cli import FAULTY, SHORT, assert_same_run, board, finish, start
from trainer.store import trackers
from trainer.store.metrics import curves
from trainer.store.run import Run

DIFFUSION = (
    "task=diffusion model.width=8 task.samples=16 task.sampling_steps=1 train.batch_size=16 "
    "+ema=warmup"
)
NAMES = ("raw", "ema-0.999")


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")},
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_mlflow_has_one_record_for_each_of_the_weights_across_a_crash(cli):
    from mlflow import MlflowClient

    line = f"{SHORT} {FAULTY} model=mlp +ema=warmup loggers=[mlflow] hydra.run.dir=run"
    Path("raise-27").touch()
    with pytest.raises(RuntimeError, match="a bug in the task"):
        cli(line)
    client = MlflowClient()
    experiment = [client.get_experiment_by_name("ema-trainer").experiment_id]
    assert [record.info.status for record in client.search_runs(experiment)] == ["FAILED"] * 2
    Path("run").rename("moved")
    assert "warning: the logger" not in cli("resume moved train.steps=40")

    rows, records = Run(Path("moved")).rows(), client.search_runs(experiment)
    assert sorted(record.info.run_name for record in records) == ["run ema-0.999", "run raw"]
    for record in records:
        weights, own = record.data.params["ema.weights"], record.info.run_id
        assert record.info.status == "FINISHED" and record.data.params["optimizer.lr"] == "0.003"
        for split in ("val", "test", "train" if weights == "raw" else "val"):
            points = sorted(
                (p.step, p.value) for p in client.get_metric_history(own, f"{split}/loss")
            )
            assert points == list(curves(rows, split, "loss")[weights].items())

    cli.train("pictures", f"{DIFFUSION} loggers=mlflow")
    (record,) = client.search_runs(experiment, "attributes.run_name = 'pictures raw'")
    folder = Path(client.download_artifacts(record.info.run_id, ""))
    assert (folder / "config.yaml").read_text() == Path("pictures/config.yaml").read_text()
    assert (
        Image.open(folder / "samples/0000000030.png").tobytes()
        == Image.open("pictures/raw/samples.png").tobytes()
    )


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, with records that may span several."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : (at := at + 7 + size)]
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(record)
            record = b""


@pytest.mark.slow
def test_wandb_goes_on_under_the_same_ids(cli):
    # In processes of their own, since W&B leaves a service running until Python ends.
    output = finish(start(f"{SHORT} {DIFFUSION} loggers=[wandb] hydra.run.dir=run"))
    output += finish(start("resume run train.steps=40"))
    assert "warning: the logger" not in output
    run, logged, configs = Run(Path("run")), defaultdict(dict), defaultdict(dict)
    files = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    for file in files:
        for record in wandb_records(file):
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
            if "val/frechet" in row:
                logged[file.stem][row["step"]] = row["val/frechet"]
            configs[file.stem] |= {i.key: i.value_json for i in record.config.update}
        assert list(file.parent.glob("files/media/images/samples*.png"))
    expected = curves(run.rows(), "val", "frechet")
    assert len(files) == 4
    assert logged == {f"run-{run.record_id(name)}": expected[name] for name in NAMES}
    assert configs[f"run-{run.record_id('ema-0.999')}"]["ema.decay"] == "0.999"


def test_a_logger_of_the_users_gets_what_tensorboard_gets_and_changes_nothing(cli):
    run = cli.train("run", f"{DIFFUSION} loggers=[tensorboard,tests.user_code.Diary]")
    assert_same_run(run, cli.train("plain", DIFFUSION))
    for name in NAMES:
        *calls, last = (run.path / f"{name}.diary").read_text().splitlines()
        told = {(int(c.split()[0]), tag) for c in calls for tag in c.split("(")[0].split()[1:]}
        shown = {
            (step, tag) for tag, points in board(run.path / name).items() for step, _ in points
        }
        assert told == shown and (30, "samples") in told and last == "finished"


def test_a_logger_that_fails_warns_once(cli):
    run = cli.train(
        "run", "+ema=warmup 'loggers=[{_target_: tests.user_code.Diary, fails_at: 20}]'"
    )
    assert cli.output.count("the server is away") == 1 and run.summary()["status"] == "finished"


@pytest.mark.slow
def test_a_tracker_that_cannot_start_warns_once(cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://like/it")
    run = cli.train("run", "model=mlp +ema=warmup loggers=[mlflow]")
    assert cli.output.count("the logger mlflow failed") == 1
    assert run.summary()["status"] == "finished"


def test_long_names_stay_apart_and_within_the_limits_of_wandb(monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "init", init := mock.Mock())
    for middle in "ab":
        trackers.WandB(Path(middle.center(240, "x")), "ema-" + "y" * 80, "id", {})
    first, second = (call.kwargs for call in init.call_args_list)
    assert first["group"] != second["group"]
    assert max(len(first["group"]), len(first["name"])) <= 128 and len(first["job_type"]) <= 64
