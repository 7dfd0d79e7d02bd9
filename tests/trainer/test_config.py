"""Every config file, and input as people write it."""

import codecs
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir

from tests.cli import SHORT, finish, start
from trainer import build, job, overrides  # noqa: F401  (job registers the resolvers)
from trainer.config import from_hydra
from trainer.instantiate import locate
from trainer.paths import BUILT_IN
from trainer.run import Run

NEEDS = {
    "task=dataset": "task.data._target_=torch.utils.data.TensorDataset",
    "model=custom": "model._target_=torch.nn.Linear",
}


@pytest.mark.parametrize(
    "choice", sorted(f"{f.parent.name}={f.stem}" for f in BUILT_IN.glob("*/*.yaml"))
)
def test_every_config_file_composes(choice):
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        composed = compose(
            "config", [choice, *NEEDS.get(choice, "").split()], return_hydra_config=True
        )
    config = from_hydra(composed, composed.hydra.runtime.choices)
    for section in (config.task, config.model, config.optimizer, config.lr_schedule):
        assert callable(locate(choice, section["_target_"]))
    if config.ema.strategy:
        assert all(0 <= schedule(5) <= 1 for schedule in build.schedules(config).values())


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("train.stpes=5", ["train.stpes", "5", "did you mean train.steps"]),
        ("+ema=warmup +ema.decya=0.9", ["ema.decya", "0.9", "did you mean ema.decay"]),
        ("+trian.steps=5", ["trian", "did you mean train"]),
        ("+task.agument=true", ["task.agument", "did you mean task.augment"]),
        ("+optimizer.momentun=0.9 optimizer=sgd", ["did you mean optimizer.momentum"]),
        ("+ema=wormup", ["ema is 'wormup'", "warmup"]),
        ("+ema=warmup ema.strategy=nope", ["strategy is 'nope'", "parameter_list"]),
        ("+ema=warmup ema.decay=1.5", ["ema.decay is 1.5", "0 to 1"]),
        ("+ema=warmup ema.decay=nan", ["ema.decay is nan"]),
        ("+ema=warmup ema.decay=99.9", ["percentage: 0.999"]),
        ("+ema=warmup ema.decay=0,999", ["decimal point (0.999)"]),
        ("-m +ema=warmup ema.decay=0,999", ["decimal point (0.999)"]),
        ("+ema=warmup ema.decay=[0,99,0,999]", ["[0.99,0.999]"]),
        ("-m optimizer.lr=0,001", ["decimal point (0.001)"]),
        ("-m +ema=warmup ema.decay=0.9,1.5", ["ema.decay is 1.5"]),
        ("+ema=warmup ema.decay=0.9,0.99", ["add -m", "[0.9,0.99]"]),
        ("+ema=warmup ema.decay=[0.9,0.9]", ["twice"]),
        (f"+ema=warmup ema.decay=[{','.join(str(n / 100) for n in range(1, 66))}]", ["1 to 64"]),
        ("+ema=warmup 'ema.decay={raw: 0.9}'", ["'raw' cannot name"]),
        ("ema.decay=0.9", ["ema.decay is 0.9", "+ema=warmup"]),
        ("+ema=power ema.decay=0.9", ["takes ema.sigma_rel"]),
        ("+ema=swa ema.decay=0.9", ["takes no value such as 0.9"]),
        ("+ema=ramp ema.schedule.warmups=0", ["warmups is 0"]),
        ("+ema=warmup ema.sync_every=5", ["ema.sync_every", "+ema=rollout"]),
        ("+ema=warmup ema.include=[head]", ["'head', which matches nothing"]),
        ("+ema=posthoc ema.switch_every=5", ["ema.switch_every"]),
        ("train.steps=2.5", ["train.steps is 2.5", "whole number"]),
        ("train.precision=fp8", ["fp32, bf16, fp16"]),
        ("train.device=cuda:99", ["train.device is cuda:99"]),
        ("optimizer.lr=-1", ["optimizer", "-1"]),
        ("model.width=wide", ["model.width is 'wide'"]),
        ("task=image_folder", ["set task.root=FOLDER"]),
        ("model=custom", ["model._target_ has no value"]),
        ("task=diffusion model=mlp", ["suits this task"]),
        ("model=custom model._target_=nowhere.Net", ["nowhere.Net", "cannot be imported"]),
        ("model=torchvision model.name=resnet81", ["resnet18"]),
        ("seed=${nothing}", ["seed", "nothing"]),
        ("seed=" + "[" * 50, ["too big"]),
        ("resum", ["no command"]),
        ("sweep=joblib", ["needs -m"]),
        ("train.init_from=nothing.pt", ["train.init_from", "nothing.pt"]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_bad_settings_end_with_one_line_and_leave_nothing(cli, line, parts):
    message = cli.fails(line)
    assert all(part in message for part in parts), message
    assert "\n" not in message and "step " not in cli.output
    assert not [path for path in Path().rglob("*") if path != Path("outputs")]


def test_a_real_process_prints_no_traceback_and_help_needs_no_torch(tmp_path):
    output = finish(start("+ema=warmup ema.decay=2", cwd=tmp_path), code=1)
    assert output.startswith("error: ema.decay is 2") and output.count("\n") == 1
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    assert "ema: constant" in finish(start("--help", cwd=tmp_path))


def test_averages_that_cannot_fit_are_refused(cli, monkeypatch):
    monkeypatch.setattr("trainer.advice._capacity", lambda device: 50_000)
    assert "3 averages need" in cli.fails("+ema=constant ema.decay=[0.5,0.9,0.99]")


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


def test_counts_and_paths_as_people_write_them(cli):
    clean = cli.train("clean", "model=mlp model.width=20")
    cli(f"{SHORT.replace('=30', '=3e1')} model=mlp model.width=2e1 'hydra.run.dir=été (2), fin'")
    assert Run(Path("été (2), fin")).rows() == clean.rows()


def test_no_value_moves_a_run_out_of_outputs(cli):
    for value in ("../../../up", "/" + "long/" * 100):
        cli(f"train.steps=1 model=mlp task.root={value}")
    cli("-m train.steps=1 model=mlp task.root=../../../up")
    depths = sorted(
        len(run.path.relative_to(Path("outputs").resolve()).parts) for run in Run.find(Path())
    )
    assert depths == [1, 1, 2]
    assert overrides.slug("..") == overrides.slug("/") == "default"
