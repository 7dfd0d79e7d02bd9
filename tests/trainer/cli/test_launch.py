"""The command line as people type it, and the folders that it names."""

from pathlib import Path

import pytest
import yaml
from omegaconf import ListConfig

from tests.cli import SHORT, finish, start
from trainer.__main__ import COMMANDS
from trainer.cli import folders
from trainer.store.run import Run


def test_a_real_process_prints_no_traceback_and_help_needs_no_torch(tmp_path):
    output = finish(start("+ema=warmup ema.decay=2", cwd=tmp_path), code=1)
    assert output.startswith("error: ema.decay is 2") and output.count("\n") == 1
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    assert "ema: auto, constant" in finish(start("--help", cwd=tmp_path))


def test_counts_and_paths_as_people_write_them(cli):
    clean = cli.train("clean", "model=mlp model.width=20 train.steps=10")
    cli(f"{SHORT.replace('=30', '=1e1')} model=mlp model.width=2e1 'hydra.run.dir=été (2), fin'")
    assert Run(Path("été (2), fin")).rows() == clean.rows()


def test_no_value_moves_a_run_out_of_outputs(cli):
    for value in ("../../../up", "/" + "long/" * 100):
        cli(f"train.steps=1 model=mlp task.root={value}")
    cli("-m train.steps=1 model=mlp task.root=../../../up")
    depths = sorted(
        len(run.path.relative_to(Path("outputs").resolve()).parts) for run in Run.find(Path())
    )
    assert depths == [1, 1, 2]
    assert folders.slug("..") == folders.slug("/") == "default"


def test_flags_and_overrides_in_any_order(cli):
    assert (
        yaml.safe_load(cli("seed=3 --cfg job +ema=swa --package train train.steps=7"))["steps"] == 7
    )
    assert "ema/swa" in finish(start("--info +ema=swa"))


def test_commands_read_overrides_as_a_launch_does(cli):
    run = cli.train("run", "model=mlp")
    cli("resume run train.compile=no")
    cli("resume run train.steps=4e1 'task.root=été (2), fin' ++checkpoint.keep='int(1.0)'")
    config = run.config()
    assert (config.train.steps, config.checkpoint.keep) == (40, 1)
    assert config.task["root"] == str(Path("été (2), fin").resolve())
    assert "give one value" in cli.fails("resume run train.steps=50,60")
    assert "cannot change" in cli.fails("resume run ~train.clip")


@pytest.mark.slow
def test_a_jobs_folder_is_named_by_what_varies(cli):
    def sweep(line):
        before = set(Path("sweep").glob("*/"))
        cli.output = cli(f"-m train.steps=1 model=mlp hydra.sweep.dir=sweep {line}")
        return sorted(path.name for path in set(Path("sweep").glob("*/")) - before)

    line = "optimizer.lr=0.1,0.01 +ema=constant ema.decay=[0.5,0.9],0.7"
    assert sweep(line) == [
        *("0_lr=0.1_decay=0.5_0.9", "1_lr=0.1_decay=0.7"),
        *("2_lr=0.01_decay=0.5_0.9", "3_lr=0.01_decay=0.7"),
    ]
    assert "tensorboard --logdir sweep\n" in cli.output and "tagFilter=%5Eval%2F" in cli.output
    assert sweep(line) == [] and cli.output.count("finished already") == 4
    # Another sweep into the same folder, and one whose folders release 0.1.0 named.
    assert sweep("seed=1,2") == ["0_seed=1", "1_seed=2"]
    assert sweep("seed=1,3 +ema=swa") == ["0_ema=swa_model=mlp_seed=1_train.steps=1", "1_seed=3"]
    Path("sweep/1_seed=2").rename("sweep/1_model=mlp_seed=2_train.steps=1")
    assert sweep("seed=1,2") == [] and cli.output.count("finished already") == 2
    assert sweep("ema.decay=[0.5,0.9] +ema=constant optimizer.lr=0.1") == []


def test_long_values_keep_the_part_that_differs(monkeypatch):
    monkeypatch.setenv("EMA_TRAINER_SWEPT", "task.root,optimizer.lr,recipe.lr")
    overrides = [f"task.root=/{'long/' * 40}cats", "optimizer.lr=0.0012345678901234", "recipe.lr=1"]
    assert folders.job_folder(7, ListConfig(overrides), "", "nowhere") == (
        "7_root=long_long_long_long_cats_optimizer.lr=0.00123457_recipe.lr=1"
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_imports_nothing_slow(tmp_path, command):
    lines = ["import runpy, sys", "try: runpy.run_module('trainer', run_name='__main__')"]
    lines += ["finally: print({'torch', 'hydra', 'pydantic', 'matplotlib'} & set(sys.modules))"]
    (tmp_path / "watch.py").write_text("\n".join(lines))
    assert finish(start(f"{command} --help", module="watch", cwd=tmp_path)).endswith("set()\n")
