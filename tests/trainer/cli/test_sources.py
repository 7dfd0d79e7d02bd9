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
    ],
    ids=range(8),
)
def test_bad_config_files(cli, content, name, message):
    assert message in cli.fails(write_experiment(content.encode(), name))
