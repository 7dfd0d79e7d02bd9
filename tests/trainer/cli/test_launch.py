"""The command line as people type it, and the folders that it names."""

from pathlib import Path

from tests.cli import SHORT, finish, start
from trainer.cli import folders
from trainer.store.run import Run


def test_a_real_process_prints_no_traceback_and_help_needs_no_torch(tmp_path):
    output = finish(start("+ema=warmup ema.decay=2", cwd=tmp_path), code=1)
    assert output.startswith("error: ema.decay is 2") and output.count("\n") == 1
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    assert "ema: constant" in finish(start("--help", cwd=tmp_path))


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
    assert folders.slug("..") == folders.slug("/") == "default"
