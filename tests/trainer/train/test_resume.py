"""Exact resume, and faults that really happen."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cli import FAULTY, SHORT, assert_same_run, board, finish, start, state, wait_for
from tests.helpers import assert_same
from trainer.store.run import Run

TASKS = {
    "digits": "",
    "diffusion": (
        "task=diffusion model.width=8 task.samples=16 task.sampling_steps=2 train.batch_size=16"
    ),
    "ppo": "task=ppo task.envs=2 task.horizon=16 task.epochs=2 task.episodes=1 train.batch_size=8",
    "language": (
        "task=language model.name={0} task.root={0}/text.txt task.block=16 task.eval_blocks=2"
    ),
}
OTHERS = {
    "chats": "task=language model.name={0} task.root={0}/chats.jsonl task.field=messages",
    "gan": "task=gan model.width=8 task.samples=16 train.batch_size=8",
    "teacher": "task=semi_supervised model.width=4 task.confidence=0.1 train.batch_size=8",
    "reward": (
        "task=reward model.width=8 task.samples=16 task.sampling_steps=1 train.batch_size=8 "
        "task.rollout=16 task.steps_per_rollout=3 model._target_=tests.user_code.from_pretrained"
    ),
}
ACTIVE = ["gan +ema=optimizer_state", "teacher +ema=teacher", "reward +ema=rollout_linear"]
STRATEGIES = ["state_dict", "parameter_list", "optimizer_state", "rollout"]
# Each task and each strategy once. The slow tests have every pair, and further options.
CASES = [
    "diffusion +ema=parameter_list",
    "ppo +ema=rollout",
    "language +ema=optimizer_state",
    "digits +ema=posthoc ema.snapshot_every=4 task.workers=2 train.accumulate=2",
    (
        "digits +ema=warmup ema.dtype=bfloat16 ema.every=3 ema.switch_every=13 "
        "ema.buffers=recompute ema.recompute_batches=3"
    ),
    "digits model=mlp train.precision=fp16 lr_schedule=cosine lr_schedule.warmup=5",
    *ACTIVE,
]
VARIATIONS = [
    *(f"{task} +ema={strategy}" for task in TASKS for strategy in STRATEGIES),
    "ppo +ema=rollout ema.decay=1 ema.sync_every=8 task.env=Pendulum-v1",
    "language +ema=parameter_list model=lora model.dtype=bfloat16",
    "digits +ema=warmup task.transform=randaugment task.mixup=0.4 task.cutmix=1 task.workers=2",
    "chats +ema=warmup model=lora",
    "gan +ema=posthoc ema.snapshot_every=4 phases.discriminator.steps=2 train.precision=fp16",
]


@pytest.mark.parametrize(
    "case",
    CASES + [pytest.param(c, marks=pytest.mark.slow) for c in VARIATIONS if c not in CASES],
)
def test_resuming_is_bit_equal(cli, tiny_lm, case):
    task, _, rest = case.partition(" ")
    line = f"{(TASKS | OTHERS)[task].format(tiny_lm)} {rest} checkpoint.every=13 train.steps=20"
    straight = cli.train("straight", line)
    # As after a crash: logs and snapshots are ahead of the last checkpoint, which is in mid-epoch.
    shutil.copytree("straight", "resumed")
    for newer in sorted(Path("resumed/checkpoints").glob("step-*"))[1:]:
        shutil.rmtree(newer)
    Path("resumed/summary.json").unlink()
    assert "from step 13" in cli("resume resumed" + " task.workers=0" * ("workers" in case))
    assert_same_run(straight, Run(Path("resumed")))
    assert_same(
        *(
            torch.load(run / "checkpoints" / straight.summary()["best"]["file"])
            for run in map(Path, ("straight", "resumed"))
        )
    )
    if "posthoc" in case:
        assert_same(
            *(
                {f.name: load_file(f) for f in Path(r, "snapshots").iterdir()}
                for r in ("straight", "resumed")
            )
        )


SETTINGS = f"{FAULTY} +ema=warmup model.width=2"
LINE = f"{SHORT} {SETTINGS} hydra.run.dir=run"


@pytest.fixture
def clean(cli, tmp_path_factory):
    """A run without faults. It is trained once, and each test gets a copy."""
    kept = tmp_path_factory.getbasetemp() / "clean-run"
    if not kept.exists():
        cli.train(kept, SETTINGS)
    run = Run(shutil.copytree(kept, Path("clean")))
    run.write_json("run.json", run.origin() | {"folders": [str(Path.cwd())]})
    return run


def test_a_finished_run_can_be_made_longer(cli, clean):
    run = cli.train("run", f"{SETTINGS} train.steps=17")
    cli("resume run train.steps=3e1")
    assert_same(state(run)["ema"], state(clean)["ema"])
    assert run.rows() == clean.rows()


def test_changes_that_would_falsify_a_run_are_refused(cli):
    run = cli.train("run", "model=mlp +ema=warmup lr_schedule=cosine")
    before = {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}
    for change in (
        "seed=1",
        "ema.decay=0.5",
        "optimizer.lr=1",
        "train.steps=20",
        "train.batch_size=8",
    ):
        assert f"change {change.partition('=')[0]} from" in cli.fails(f"resume run {change}")
    assert "lr_schedule.steps=30" in cli.fails("resume run train.steps=60")
    same = f"{SHORT} hydra.run.dir=run model=mlp +ema=warmup lr_schedule=cosine"
    assert "finished already" in cli(same)
    assert "seed from 0 to 1" in cli.fails(f"{same} seed=1")
    assert "has finished" in cli.fails(f"{same} train.steps=60 lr_schedule.steps=30")
    assert before == {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}
    assert "is no run" in cli.fails("resume .")
    Path("other/checkpoints").mkdir(parents=True)
    assert "is no run but holds" in cli.fails("hydra.run.dir=other")


@pytest.mark.parametrize(("fault", "code", "step"), [("int-15", 130, 15), ("term-eval2", 143, 11)])
def test_a_signal_finishes_the_step_and_saves(cli, clean, fault, code, step):
    Path(fault).touch()  # the second evaluation is that of the average
    assert cli.fails(LINE) == str(code)
    assert f"after step {step}. To go on: python -m trainer resume run" in cli.output
    assert Run(Path("run")).summary()["status"] == "interrupted"
    cli("resume run")
    assert_same_run(clean, Run(Path("run")))


@pytest.mark.slow
def test_kill_9_before_the_first_checkpoint_and_during_a_save(cli, clean):
    Path("kill-5").touch()
    finish(start(LINE), code=-signal.SIGKILL)
    process = start("resume run")
    folder = Path("run/checkpoints")
    wait_for(
        lambda: any(folder.glob("step-*")) and (folder / ".partial/state.pt").exists(), process
    )
    process.kill()
    finish(process, code=-signal.SIGKILL)
    assert "Resuming" in cli(LINE)  # the same command again, as a requeued job gives it
    assert_same_run(clean, Run(Path("run")))


@pytest.mark.slow
def test_ctrl_c_with_workers_and_a_second_writer(cli):
    process = start(f"{LINE} train.steps=1e6 task.workers=1 checkpoint.every=1e6", process_group=0)
    try:
        wait_for(lambda: len(Run(Path("run")).rows()) > 3, process)
        assert "another process is writing" in cli.fails("resume run")
    finally:
        os.killpg(process.pid, signal.SIGINT)
    output = finish(process, code=130)
    assert "To go on" in output and "Traceback" not in output


@pytest.mark.slow
def test_a_full_disk(cli, clean):
    Path("full-15").touch()
    output = finish(start(LINE), code=1)
    assert "checkpoint of step 10 is intact" in output and "Traceback" not in output
    assert "from step 10" in cli("resume run")
    assert_same_run(clean, Run(Path("run")))


@pytest.mark.parametrize(
    "damage", ["flip", "manifest", pytest.param("truncate", marks=pytest.mark.slow)]
)
def test_a_damaged_checkpoint_is_passed_over(cli, clean, damage):
    Path("term-25").touch()
    cli.fails(LINE)
    older, newest = sorted(Path("run/checkpoints").glob("step-*"))
    file = newest / "manifest.json" if damage == "manifest" else next(newest.glob("*.distcp"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content if damage == "flip" else content[:100])
    shutil.copytree("run", "hopeless")
    assert f"falling back to {older.name}" in cli("resume run")
    assert_same_run(clean, Run(Path("run")))
    Path("hopeless/checkpoints", older.name, "state.pt").unlink()
    assert "no checkpoint of hopeless is whole" in cli.fails("resume hopeless")


def test_resume_repairs_a_finished_run(cli, clean):
    run = Run(shutil.copytree("clean", Path("run")))
    os.truncate(max(run.path.glob("checkpoints/step-*")) / "state.pt", 10)
    assert "from step 20" in cli("resume run")
    assert_same_run(clean, run)


@pytest.mark.parametrize("strategy", ["state_dict", "optimizer_state"])
def test_non_finite_steps_are_skipped_and_never_averaged(cli, strategy):
    for fault in ("nan-5", "gradient-6", "nan-20"):
        Path(fault).touch()
    run = cli.train("run", f"{FAULTY} +ema={strategy} model.width=2 train.max_skips=3")
    saved = state(run)
    assert (
        run.summary()["skipped"],
        saved["ema"]["step"],
        saved["model"]["1.num_batches_tracked"],
    ) == (3, 30, 30)
    assert all(
        t.isfinite().all()
        for t in [*saved["model"].values(), *saved["ema"]["averages"]["ema-0.999"].values()]
    )


def test_several_in_a_row_stop_the_run(cli):
    for batch in (15, 16, 17):
        Path(f"nan-{batch}").touch()
    message = cli.fails(f"{LINE} train.max_skips=3")
    assert "3 times in a row" in message and "step 10 is intact" in message
    assert state(Run(Path("run")))["progress"]["step"] == 10


def test_a_failing_job_does_not_end_a_sweep(cli):
    Path("raise-3").touch()
    message = cli.fails(f"-m {SHORT} {FAULTY} model=mlp train.steps=5 optimizer.lr=0.1,-1,0.01")
    assert "2 of 3 jobs failed" in message and "a bug in the task" in message and "-1" in message
    assert [run.summary()["status"] for run in Run.find(Path("outputs"))] == [
        "failed",
        "failed",
        "finished",
    ]


def test_only_the_last_checkpoints_are_kept(clean):
    assert [path.name[-2:] for path in sorted(clean.path.glob("checkpoints/step-*"))] == [
        "20",
        "30",
    ]


@pytest.mark.parametrize("steps", [8, 10])
def test_a_row_keeps_the_figures_that_the_task_does_not_save(cli, steps):
    line = "model=mlp task._target_=tests.user_code.Noting"
    run = cli.train("run", f"{line} train.steps={steps}")
    cli("resume run train.steps=14")
    assert run.rows() == cli.train("straight", f"{line} train.steps=14").rows()
    assert board("run/raw")["train/label"] == board("straight/raw")["train/label"]
    assert all(row["label"] for row in run.rows() if row["split"] == "train")


@pytest.mark.parametrize("lines", [3, -1])
def test_a_cut_line_of_the_metrics_is_dropped(cli, clean, lines):
    run = cli.train("run", f"{SETTINGS} train.steps=20")
    file = run.path / "metrics.jsonl"
    whole = file.read_text().splitlines(keepends=True)
    file.write_text("".join(whole[:lines]) + whole[lines][:30])
    assert "run/metrics.jsonl is cut, and is dropped" in cli("resume run train.steps=30")
    after = [row for row in clean.rows() if row["step"] >= 20]
    before = [row for row in clean.rows() if row["step"] < 20]
    expected = before[: 3 if lines == 3 else None] + after
    assert list(map(json.loads, file.read_text().splitlines())) == expected


def test_metrics_that_an_editor_saved_again_and_a_damaged_summary(cli, clean):
    run = Run(shutil.copytree("clean", Path("run")))
    file = run.path / "metrics.jsonl"
    file.write_bytes(file.read_text().rstrip().replace("\n", "\r\n").encode("utf-8-sig"))
    os.truncate(run.path / "summary.json", 20)
    assert "resume run writes it again" in cli.fails("export run -o model.pt")
    assert "warning: line" not in cli("resume run")
    assert_same_run(clean, run)


def test_without_a_checkpoint_there_is_no_advice_to_resume(cli):
    Path("missing-2").touch()
    message = cli.fails(LINE)
    assert "There is no checkpoint yet" in message and "resume" not in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        *((case, 2) for case in ACTIVE),
        (ACTIVE[0], 0),
        (f"{ACTIVE[1]} model._target_=tests.user_code.Centred", 2),
    ],
)
def test_a_task_with_an_active_average_is_killed_and_goes_on(cli, case, ranks):
    task, _, preset = case.partition(" ")
    line = f"{SHORT} {OTHERS[task]} {preset} train.accumulate=2 imports=[tests.killing]"
    Path("kill").touch()
    # The first job of this sweep is killed and restarted, and the second runs through.
    sweep = f"-m {line} train.max_skips=10,11 hydra.sweep.dir=runs"
    output = finish(start(sweep, ranks, restarts=1), code=0 if ranks else -signal.SIGKILL)
    assert "from step 10" in (output if ranks else finish(start(sweep)))
    assert_same_run(*Run.find(Path("runs")))
