"""A secret reaches the object that takes it, and nothing else."""

import os
from pathlib import Path
from unittest import mock

import pytest

from tests.cli import SHORT
from trainer.config import secrets

SECRET = "hf_s3cr3tValue"
GATED = f"{SHORT} model=custom model._target_=tests.user_code.gated train.steps=2"


@pytest.fixture(autouse=True)
def _environment(tmp_path):
    offline = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")},
    }
    with mock.patch.dict(os.environ, offline | {"MINE": SECRET}):
        yield


def assert_nowhere(output):
    assert SECRET not in output
    for path in Path().rglob("*"):
        assert SECRET not in path.name
        if path.is_file() and path.parts[0] != "conf":
            assert SECRET.encode() not in path.read_bytes(), path


def as_a_new_process():
    for name in [name for name in os.environ if name.startswith("EMA_TRAINER_SECRET")]:
        del os.environ[name]


def the_run():
    return next(Path("outputs").rglob("run.json")).parent


@pytest.mark.parametrize(
    "given",
    [
        "'+model.token=${oc.env:MINE}'",
        "'+model.other=Bearer ${oc.env:MINE}'",
        "'+model.other=${oc.env:MINE}' '+model.token=${model.other}'",
        pytest.param("-m '+model.token=${oc.env:MINE}' seed=0,1", marks=pytest.mark.slow),
    ],
)
def test_from_the_environment(cli, given):
    output = cli(f"{GATED} {given}")
    output += cli(f"resume {the_run()} train.steps=4") + cli("compare outputs")
    assert_nowhere(output)


@pytest.mark.parametrize(
    "given",
    [
        f"+model.token={SECRET}",
        f"'+model.other={{apiKey: {SECRET}, sizes: [1, 2.5, null], name: \"a b\"}}'",
        f"+model.other=https://me:{SECRET}@localhost/data",
        f"'+model.other=\"https://localhost/data?a=1&access_token={SECRET}\"'",
        f"+model.other={{hf_key:{SECRET}}}",
        f"-m +model.token={SECRET},{SECRET}2",
        "--config-dir conf experiment=gated",
        pytest.param("-m --config-dir conf experiment=gated seed=0,1", marks=pytest.mark.slow),
    ],
)
def test_written_out(cli, given):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/gated.yaml").write_text(
        f"# @package _global_\nmodel:\n  token: {SECRET}\n"
    )
    assert_nowhere(cli(f"{GATED} {given}"))


def test_a_run_resumes_with_its_secret_given_again(cli):
    line = f"{GATED} +model.token={SECRET} hydra.run.dir=run"
    output = cli(line)
    as_a_new_process()
    assert "has finished already" in cli(line)
    as_a_new_process()
    assert "no access" in cli.fails("resume run train.steps=4")
    assert "set it, or add model.token=..." in cli.output
    output += cli(f"resume run train.steps=4 model.token={SECRET}")
    as_a_new_process()
    assert_nowhere(output + cli("export run -o out.safetensors"))


def test_a_secret_that_an_older_run_stored_leaves_its_settings(cli):
    run = cli.train("run", f"{GATED} +model.token={SECRET}")
    config = run.config()
    run.save_config(config.model_copy(update={"model": config.model | {"token": SECRET}}))
    as_a_new_process()
    assert_nowhere(cli("resume run train.steps=4"))


def test_a_variable_may_change_only_if_it_is_named_as_a_secret(cli):
    cli.train("named", f"{GATED} '+model.token=${{oc.env:MINE}}'")
    cli.train("unnamed", f"{GATED} '+model.other=${{oc.env:MINE}}'")
    os.environ["MINE"] += "renewed"
    assert "from step 2" in cli("resume named train.steps=4")
    for command in ("resume unnamed train.steps=4", "evaluate unnamed"):
        assert "MINE has another value than when the run began" in cli.fails(command)


def test_an_error_does_not_quote_it(cli):
    message = cli.fails(f"-m {GATED} +model.token={SECRET} +model.refuse=true seed=0,1")
    assert "no access with ***" in message
    assert_nowhere(message + cli.output)


@pytest.mark.slow
def test_trackers_do_not_get_it(cli):
    output = cli(f"{GATED} '+model.token=${{oc.env:MINE}}' loggers=[mlflow,wandb]")
    output += cli(f"resume {the_run()} train.steps=4 model.token={SECRET}")
    assert "the logger" not in output and Path("mlflow.db").exists()
    assert_nowhere(output)


def test_what_is_no_secret_is_recorded(cli, monkeypatch):
    monkeypatch.setenv("RATE", "0.01")
    monkeypatch.setenv("DATA", "digits")
    rate = 'optimizer.lr=\\"${oc.decode:${oc.env:RATE}}\\"'
    run = cli.train("run", f"\"{rate}\" 'task.data=${{oc.env:DATA}}' model=mlp")
    assert (run.config().optimizer["lr"], run.config().task["data"]) == (0.01, "digits")


@pytest.mark.parametrize("key", ["pad_token", "eos_token", "unk_token", "tokenizer", "author"])
def test_keys_that_only_look_like_secrets(key):
    assert secrets.concealed({key: "some text"}, "model") == {key: "some text"}


@pytest.mark.parametrize(
    ("key", "value", "is_secret"),
    [
        ("key", "measurements_2024", False),
        ("key", "9f86d081884c7d659a2feaa0", True),
        ("sos_token", "GO", False),
        ("separator_token", "<|im_sep|>", False),
        ("hub_token", "hf_madeUp", True),
        ("url", "https://madeUp@example.invalid/a.git", True),
        ("url", "ssh://git@example.invalid/a.git", False),
    ],
)
def test_values_tell_secrets_from_settings(cli, key, value, is_secret):
    assert (value not in secrets.concealed({key: value}, "model")[key]) == is_secret
