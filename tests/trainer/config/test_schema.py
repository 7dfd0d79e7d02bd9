"""Every config file, and settings that are refused."""

import re
from itertools import chain, zip_longest
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from hydra import compose, initialize_config_dir

import ema
from tasks import Task
from tasks.classification import Classification
from trainer.config import values
from trainer.config.instantiate import locate
from trainer.config.paths import BUILT_IN
from trainer.config.schema import DEFAULTS, from_hydra
from trainer.train.averaging import build_schedules

OWN = "tests.user_code"
NEEDS = {
    "task=dataset": "task.data._target_=torch.utils.data.TensorDataset",
    "task=regression": "task.data._target_=torch.utils.data.TensorDataset",
    "model=custom": "model._target_=torch.nn.Linear",
}


class Uncalibrated(Classification):
    calibration_batches = Task.calibration_batches


def options(group):
    return sorted(f"{group}={file.stem}" for file in (BUILT_IN / group).glob("*.yaml"))


def choices():
    """Tasks and experiments choose from other groups, so they go alone. The rest share lines."""
    alone = ["task", "experiment"]
    others = sorted({folder.name for folder in BUILT_IN.glob("*/")} - set(alone))
    shared = zip_longest(*map(options, others), fillvalue="")
    return [*chain(*map(options, alone)), *(" ".join(line).strip() for line in shared)]


@pytest.mark.parametrize("choice", choices())
def test_every_config_file_composes(choice):
    overrides = choice.split() + [NEEDS[option] for option in choice.split() if option in NEEDS]
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        composed = compose("config", overrides, return_hydra_config=True)
    config = from_hydra(composed, composed.hydra.runtime.choices)
    for section in (config.task, config.model, config.optimizer, config.lr_schedule):
        assert callable(locate(choice, section["_target_"]))
    if config.ema.strategy:
        assert all(0 <= schedule(5) <= 1 for schedule in build_schedules(config.ema, 32).values())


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
        (f"model._target_={OWN}.Nett", ["has no attribute 'Nett'"]),
        ("lr_schedule._target_=torch.optim.lr_scheduler.StepLR", ["'~lr_schedule.warmup'"]),
        ("model=unet", ["UNet fails on the first batch", "'times'", "suits this task"]),
        ("model=residual_mlp +ema=posthoc", ["ResidualMLP fails on the first batch"]),
        ("model=mlp +model.in_features=3", ["shapes cannot be multiplied", "suits this task"]),
        ("model=timm model.model_name=test_vit", ["fails on the first batch", "patch_embed.py"]),
        (f"optimizer._target_={OWN}.two_optimizers", ["gave a list", "one torch optimizer"]),
        ("lr_schedule._target_=builtins.repr ~lr_schedule.warmup", ["gave a str"]),
        ("optimizer._target_=torch.optim.LBFGS ~optimizer.weight_decay", ["needs closure"]),
        (
            "lr_schedule._target_=timm.scheduler.StepLRScheduler ~lr_schedule.warmup "
            "+lr_schedule.decay_t=5",
            ["StepLRScheduler", "needs epoch"],
        ),
        (f"+ema=warmup imports=[{OWN}] ema.strategy=nothing", ["must give an ema.Average"]),
        ("+ema=warmup +ema.options.rate=1", ["rate is no option of state_dict"]),
        ("+ema=warmup 'ema.decay={power-0.1: 0.9}' ema.sigma_rel=0.1", ["named power-0.1"]),
        ("+ema=warmup 'ema.sigma_rel={ema-0.999: 0.1}'", ["named ema-0.999"]),
        ("+ema=warmup ema.strategy=null", ["ema.strategy is null"]),
        ("train.epochs=2 train.steps=5", ["would replace your train.steps"]),
        ("train.epochs=2 model.width=${train.steps}", ["model.width refers to train.steps"]),
        ("lr_schedule=plateau lr_schedule.patience=2ep", ["patience is '2ep'", "whole number"]),
        ("task=semi_supervised", ["needs an average as its teacher; add +ema=teacher"]),
        ("task=semi_supervised +ema=teacher task.labels=5", ["labels is 5; use 10 to 1077"]),
        (
            f"+ema=warmup ema.buffers=recompute task._target_={__name__}.Uncalibrated",
            ["Uncalibrated has no calibration_batches"],
        ),
        ("task=reward +ema=rollout", ["add train.init_from=RUN"]),
        ("task=reward", ["add +ema=rollout_linear"]),
        (
            f"task=reward +ema=warmup model._target_={OWN}.from_pretrained",
            ["use +ema=rollout_linear"],
        ),
        ("task=gan model=residual_mlp", ["needs a model with the submodule 'discriminator'"]),
        ("task=gan task._target_=tasks.generation.Generation", ["lacks measure and pictures_from"]),
        (f"task=gan task._target_={OWN}.Confused", ["no parameter of the phase discriminator"]),
        ("task=gan phases.discrminator.steps=2", ["did you mean discriminator"]),
        ("task=gan phases.generator.stpes=2", ["did you mean phases.generator.steps"]),
        ("task=gan phases.generator.steps=0", ["phases.generator.steps is 0"]),
        ("task=gan phases.generator.optimizer.rl=1", ["phases.generator.optimizer.rl"]),
        ("phases.generator.steps=2", ["no phase of Classification; drop it"]),
        ("train.epochs=many", ["train.epochs is 'many'"]),
        ("train.eval_every=1e", ["train.eval_every is '1e'", "as in 2ep"]),
        ("task=ppo train.eval_every=1ep", ["PPO has no epochs"]),
        ("train.metric=acuracy", ["train.metric is 'acuracy'", "train.direction"]),
        ("lr_schedule=plateau +lr_schedule.mode=max", ["set it to min"]),
        ("'train.groups=[{match: bias, lr: 1}]'", ["matches nothing", "did you mean '*bias'"]),
        ("'train.groups=[{match: [0.*, head.*]}]'", ["'head.*', which matches nothing"]),
        ("'train.groups=[{match: *}, {match: 0.*}]'", ["all in earlier groups"]),
        ("'train.groups=[{match: *, frozen: true}]'", ["freezes the whole model"]),
        ("'train.groups=[{match: *, wieght_decay: 0}]'", ["did you mean weight_decay"]),
        ("'train.groups=[{match: *, lr: fast}]'", ["set lr to a number"]),
        ("'train.groups=[{lr: 1}]'", ["give each group a match"]),
        ("'train.groups={match: *}'", ["train.groups"]),
        ("task.transform=randaug", ["use randaugment"]),
        (
            "task.transform=[{_target_:torchvision.transforms.v2.Normalize,mean:[0],std:[1]}]",
            ["transform has Normalize", "task.mean"],
        ),
        ("task.label_smoothing=10", ["label_smoothing from 0"]),
        ("task=diffusion task.mixup=1", ["task.mixup", "no setting of Diffusion"]),
        ("task=diffusion model=diffusers model.width=12", ["multiples of"]),
        ("loggers=[mlfow]", ["did you mean mlflow"]),
        ("train.init_from=nothing.pt", ["train.init_from", "nothing.pt"]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_bad_settings_end_with_one_line_and_leave_nothing(cli, line, parts):
    message = cli.fails(line)
    assert all(part in message for part in parts), message
    assert "\n" not in message and "step " not in cli.output
    assert not [path for path in Path().rglob("*") if path != Path("outputs")]


def test_averages_that_cannot_fit_are_refused(cli, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=50_000))
    assert "3 averages need" in cli.fails("+ema=constant ema.decay=[0.5,0.9,0.99] train.device=cpu")


def test_a_saved_run_takes_the_default_of_each_key_that_it_lacks(cli):
    clean = cli.train("clean", "model=mlp +ema=warmup train.steps=8")
    run = cli.train("run", "model=mlp +ema=warmup train.steps=4")
    saved = run.config().plain()
    for section in ("train", "checkpoint", "ema"):
        saved[section] = {k: v for k, v in saved[section].items() if v != DEFAULTS[section][k]}
    del saved["seed"], saved["imports"]
    assert "max_skips" not in saved["train"]
    (run.path / "config.yaml").write_text(yaml.safe_dump(saved))
    cli("resume run train.steps=8")
    assert run.rows() == clean.rows() and run.config() == clean.config()


def test_the_limits_are_the_librarys():
    for limit in ("MAX_AVERAGES", "MAX_SIGMA_REL"):
        assert getattr(values, limit) == getattr(ema.schedules, limit)


@pytest.mark.parametrize(
    ("line", "source"),
    [
        (f"model._target_={OWN}.Buggy", '"64" + 1'),
        (f"model._target_={OWN}.looks_up", '{}["missing"]'),
        (f"model._target_={OWN}.unpacks", "_, _ = (1,)"),
        (f"model._target_={OWN}.wrapped +model.inner._target_={OWN}.Buggy", '"64" + 1'),
        ("model._target_=unimportable.Net", "import nothing_like_it"),
    ],
)
def test_a_bug_in_a_constructor_names_the_users_file_and_line(cli, line, source):
    Path("unimportable.py").write_text("x = 1\nimport nothing_like_it\n")
    message = cli.fails(f"model=custom {line}")
    file, number = re.search(r"\(in (.*), line (\d+)\)$", message).groups()
    assert source in Path(file).read_text().splitlines()[int(number) - 1]


def test_a_bug_in_the_users_forward_keeps_its_traceback_and_frees_the_folder(cli):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        cli.train("run", f"model=custom model._target_={OWN}.BuggyForward +ema=swa")
    assert cli.train("run", "model=mlp train.steps=1").summary()["status"] == "finished"
    assert not Path("run/swa").exists()
