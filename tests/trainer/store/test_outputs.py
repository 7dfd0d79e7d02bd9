"""No command replaces a user's file unasked, or ever something that a run needs."""

import os
from pathlib import Path

import pytest
import torch

from tests.cli import SHORT
from tests.helpers import save_tiny_lm

LORA = "task=language model=lora model.name=lm task.root=lm/text.txt task.block=8 train.steps=2"


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_export_replaces_only_with_force(cli):
    cli.train("run", "model=mlp train.steps=1")
    Path("mine.pt").write_text("mine")
    assert "add --force" in cli.fails("export run -o mine.pt")
    assert Path("mine.pt").read_text() == "mine"
    cli("export run -o mine.pt --force")
    assert len(torch.load("mine.pt")) == 6


def test_what_a_run_needs_is_never_written(cli):
    save_tiny_lm(Path("lm"))
    cli.train("outputs/run", LORA)
    cli.train("other", "model=mlp train.steps=1")
    Path("link.safetensors").symlink_to("lm/model.safetensors")
    Path("notes").mkdir()
    Path("notes/config.json").write_text("{}")
    before = files()
    for command, cause in [
        ("export outputs/run -o lm/model.safetensors", "needs as its model.name"),
        ("export outputs/run -o lm/new.safetensors", "needs as its model.name"),
        ("export outputs/run -o lm --merge", "needs as its model.name"),
        ("export outputs/run -o link.safetensors", "needs as its model.name"),
        ("export other -o lm/model.safetensors", "the run outputs/run needs"),
        ("export other -o outputs/run/checkpoints/x.pt", "own files of the run outputs/run"),
        ("export outputs/run -o outputs", "holds the run outputs/run"),
        ("export outputs/run -o notes", "a folder of other files"),
        ("compare other --json other/summary.json", "own files of the run other"),
        ("compare outputs/run --csv lm/text.txt", "needs as its"),
    ]:
        assert cause in cli.fails(f"{command} --force")
    assert "needs as its" in cli.fails("average outputs/run -o lm/pytorch_model.bin")
    assert files() == before


def test_a_folders_model_is_replaced_and_has_the_umasks_modes(cli):
    save_tiny_lm(Path("lm"))
    cli.train("run", LORA)
    before = os.umask(0o027)
    try:
        cli("export run -o out")
        Path("out/notes.txt").write_text("mine")
        cli("export run -o out --merge --force")
        cli("export run -o out.safetensors")
    finally:
        os.umask(before)
    assert not Path("out/adapter_config.json").exists() and not list(Path().glob(".*"))
    assert Path("out/notes.txt").read_text() == "mine"
    written = [Path("out.safetensors"), *Path("out").iterdir()]
    assert {path.stat().st_mode & 0o777 for path in written} == {0o640}


def test_nothing_of_an_earlier_export_is_left(cli):
    save_tiny_lm(Path("lm"))
    cli.train("chatty", LORA)
    cli("export chatty -o out --merge")
    assert Path("out/chat_template.jinja").exists()
    Path("lm/chat_template.jinja").unlink()
    cli.train("plain", LORA)
    cli("export plain -o out --merge --force")
    cli("export plain -o fresh --merge")
    assert {f.name for f in Path("out").iterdir()} == {f.name for f in Path("fresh").iterdir()}


def test_compare_draws_its_own_files_again(cli):
    cli.train("run", "model=mlp train.steps=1")
    paths = {"csv": Path("out.csv"), "json": Path("out.json"), "plot": Path("out.png")}
    for flag, path in paths.items():
        path.write_text("mine")
        assert "add --force" in cli.fails(f"compare run --{flag} {path}")
    flags = " ".join(f"--{flag} {path}" for flag, path in paths.items())
    cli(f"compare run {flags} --force")
    cli(f"compare run {flags}")
    assert all(path.read_bytes() != b"mine" for path in paths.values())


@pytest.mark.parametrize("name", ["run.json", "model.json", "report.png", "posthoc/notes.txt"])
def test_a_run_does_not_take_over_a_users_files(cli, name):
    (path := Path("mine", name)).parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    assert "is no run but holds" in cli.fails(f"{SHORT} hydra.run.dir=mine")
    assert path.read_text() == '{"mine": 1}'
