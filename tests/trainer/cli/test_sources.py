"""Config files as people save them."""

import codecs
from pathlib import Path

import pytest
import yaml

CLEAN = "# @package _global_\ndefaults:\n  - override /ema: warmup\ntrain:\n  steps: 20000\n"


def write_experiment(content, name="mine"):
    file = Path("mes réglages (1)/experiment", f"{name}.yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    return f"--config-dir 'mes réglages (1)' +experiment={name}"


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        f"---\n{CLEAN}".encode(),
        CLEAN.replace("20000", "2e4").encode(),
    ],
)
def test_config_files_as_editors_save_them(cli, content):
    expected = yaml.safe_load(cli(f"{write_experiment(CLEAN.encode())} --cfg job"))
    assert expected["train"]["steps"] == 20000
    assert yaml.safe_load(cli(f"{write_experiment(content)} --cfg job")) == expected


BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{new}: &{new} [{','.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN, "fashion_cosine", "hidden by the built-in"),
        (BOMB, "mine", "too big"),
        ("a: &a [*a]", "mine", "too big"),
        ("a: " + "[" * 5000 + "]" * 5000, "mine", "too big"),
        ("#" * 2_000_000, "mine", "over 1,000,000 bytes"),
        ("a:\n\tb: 1", "mine", "line 2 is not valid YAML"),
        ("# @package _global_\nema:\n  decay: 0,999", "mine", "decimal point: 0.999"),
        ("train:\n  steps: 5", "mine", "@package _global_"),
        (CLEAN.partition("\n")[2], "mine", "mine.yaml needs the first line: # @package _global_"),
        (CLEAN.replace("_global_", "global"), "mine", "needs the first line"),
        (CLEAN.replace("override ", ""), "mine", "'override /ema: warmup'"),
        (f"# a note\n{CLEAN}", "mine", "mine.yaml needs the first line: # @package _global_"),
    ],
    ids=range(12),
)
def test_bad_config_files(cli, content, name, message):
    assert message in cli.fails(write_experiment(content.encode(), name))


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("w.yml", "--config-dir conf experiment=w", "w.yml to w.yaml"),
        ("w.yml", "--config-dir conf experiment=w.yml", "w.yml to w.yaml"),
        ("w.yaml.txt", "--config-dir conf -m experiment=w,fashion_unet", "w.yaml.txt to w.yaml"),
        ("w.yaml", "experiment=w", "add --config-dir conf"),
        ("wide.yml", "--config-dir conf experiment=w", "does not exist"),
    ],
)
def test_a_file_that_hydra_cannot_see(cli, file, line, message):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment", file).write_text(CLEAN)
    assert message in cli.fails(line)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("experiment/mine", f"{CLEAN}ema:\n  decay: 0.998\n"),
        ("ema/mine", "defaults: [warmup, _self_]\ndecay: 0.998\n"),
    ],
    ids=["experiment", "preset"],
)
@pytest.mark.slow
def test_a_decay_in_a_file_warns_as_on_the_command_line(cli, name, content):
    def warnings(folder, line):
        cli.train(folder, f"model=mlp train.steps=100 checkpoint.every=100 {line}")
        return [line for line in cli.output.splitlines() if line.startswith("warning")]

    (file := Path(f"conf/{name}.yaml")).parent.mkdir(parents=True)
    file.write_text(content)
    in_file = warnings("file", f"--config-dir conf {name.replace('/', '=')}")
    assert in_file == warnings("typed", "+ema=warmup ema.decay=0.998")
    assert "reaches its cap only" in in_file[0] and not warnings("preset", "+ema=warmup")
    assert "its cap" not in cli("-m model=mlp train.steps=100 +ema=warmup,constant")
