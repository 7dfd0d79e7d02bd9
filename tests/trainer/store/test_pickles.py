"""Code that is pickled into a run's folder does not run."""

import json
import pickle
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

TIMM = "model=timm model.model_name=test_resnet task.image_size=32 train.steps=1 +ema=warmup"


class Planted:
    def __reduce__(self):
        return open, ("ran", "w")


def plant(path):
    if path.name == ".metadata":
        path.write_bytes(pickle.dumps(Planted()))
    else:
        torch.save(torch.load(path, weights_only=False) | {"planted": Planted()}, path)
    mend_checksum(path)


def mend_checksum(path):
    if (file := path.with_name("manifest.json")).exists():
        manifest = json.loads(file.read_text())
        manifest["files"][path.name] = zlib.crc32(path.read_bytes())
        file.write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", ["state.pt", "rank-0.pt", ".metadata", "best-*.pt"])
@pytest.mark.slow
def test_no_command_runs_it(cli, name):
    run = cli.train("run", f"{TIMM} train.steps=2 checkpoint.every=1")
    for path in list(run.path.rglob(name)):
        plant(path)
    for number, command in enumerate(
        [
            "export run -o best.pt",
            "export run --weights raw -o raw.pt",
            "evaluate run --weights last",
            "average run -o mean",
            f"{TIMM} train.init_from=run train.init_weights=raw",
            f"{TIMM} train.init_from=run",
            "resume run train.steps=3",
        ]
    ):
        try:
            cli(command)
        except SystemExit as refusal:
            assert "run code" in str(refusal.code) or name == ".metadata", (number, refusal.code)
        assert not Path("ran").exists(), command


def test_averaging_a_run_runs_nothing_in_its_state(cli):
    run = cli.train("run", "model=mlp train.steps=2 checkpoint.every=1")
    for path in list(run.path.rglob("state.pt")):
        plant(path)
    cli("average run -o mean.pt")
    assert len(torch.load("mean.pt")) == 6 and not Path("ran").exists()


def test_an_entry_that_is_no_tensor_is_refused(cli):
    path = next(cli.train("run", "model=mlp train.steps=1").path.rglob(".metadata"))
    metadata = pickle.loads(path.read_bytes())
    metadata.state_dict_metadata["model/1.bias"] = dcp.BytesStorageMetadata()
    path.write_bytes(pickle.dumps(metadata))
    mend_checksum(path)
    assert "would run code" in cli.fails("export run --weights raw -o out.pt")


def test_starting_from_a_run_imports_none_of_its_code(cli):
    run = cli.train(
        "run", "+ema=warmup ema.buffers=recompute ema.recompute_batches=1 train.steps=2"
    )
    Path("theirs.py").write_text("open('ran', 'w')")
    config = yaml.safe_load((file := run.path / "config.yaml").read_text())
    config["imports"], config["model"]["_target_"] = ["theirs"], "theirs.Net"
    file.write_text(yaml.safe_dump(config))
    for weights in ("averaged", "last", "raw"):
        cli.train(weights, f"train.init_from=run train.init_weights={weights} train.steps=1")
    assert not Path("ran").exists()


def test_the_users_own_state_resumes_and_does_not_stop_an_export(cli):
    line = "model=mlp train.steps=10 task._target_=tests.user_code.Counting"
    line += " optimizer._target_=tests.user_code.Projecting"
    straight, run = cli.train("straight", f"{line} train.steps=20"), cli.train("run", line)
    cli("export run --weights raw -o out.pt")
    cli("resume run train.steps=20")
    assert run.rows() == straight.rows()
