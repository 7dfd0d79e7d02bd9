"""Real processes under torchrun, on loopback. One launch sweeps many jobs, as starting is slow."""

from pathlib import Path

import pytest
from torch.testing import assert_close

import ema
from tests.cli import FAULTY, SHORT, assert_same_run, finish, start, state
from trainer.store.run import Run

STRATEGIES = "state_dict,parameter_list,optimizer_state,rollout"


@pytest.mark.slow
def test_one_process_ddp_and_fsdp_agree(cli):
    # Passes of 2 x 179 do not divide the 360 samples, and width 33 gives unequal shards.
    line = (
        f"{SHORT} model=mlp model.width=33 optimizer=sgd "
        "task.augment=false train.clip=1 train.accumulate=2"
    )
    line += f" task.eval_batch_size=179 ema.snapshot_every=10 +ema={STRATEGIES}"
    process = start(f"-m train.parallel=ddp,fsdp {line} hydra.sweep.dir=many", ranks=2)
    cli(f"-m {line} hydra.sweep.dir=one")
    assert finish(process).count("<- selected") == 8
    for alone, spread in zip(Run.find(Path("one")) * 2, Run.find(Path("many")), strict=True):
        assert_close(*(state(run)["ema"]["averages"] for run in (alone, spread)), atol=1e-4, rtol=0)
        assert_close(
            *(ema.posthoc.reconstruct(r.path / "snapshots", 0.95).weights for r in (alone, spread)),
            atol=1e-4,
            rtol=0,
        )
        for ours, theirs in zip(alone.rows(), spread.rows(), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-4)
    cli(f"export {spread} --weights ema-0.9 -o model.safetensors")

    # Each goes on at the other's world size.
    process = start(f"resume {alone} train.steps=40 train.parallel=fsdp", ranks=2)
    cli(f"resume {spread} train.steps=40")
    finish(process)
    assert_close(*(state(run)["ema"]["averages"] for run in (alone, spread)), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "ranks"), [("fsdp", 2), ("ddp", 2), ("ddp", 3)])
def test_a_killed_rank_and_a_signalled_one(cli, mode, ranks):
    line = f"{SHORT} {FAULTY} +ema=warmup train.parallel={mode} train.batch_size=30"
    finish(start(f"{line} hydra.run.dir=clean", ranks))
    Path("kill-15-1").touch()
    Path("term-23-1").touch()
    output = finish(start(line, ranks, restarts=2))
    assert (
        "from step 10" in output and "Stopped after step 23" in output and "from step 23" in output
    )
    assert_same_run(Run(Path("clean")), *Run.find(Path("outputs")))


@pytest.mark.slow
def test_other_tasks_on_two_ranks(cli, tiny_lm):
    language = f"task=language model.name={tiny_lm} task.root={tiny_lm}/text.txt task.eval_blocks=3"
    ppo = "task=ppo task.horizon=16 train.batch_size=32 task.episodes=3"
    for line in (
        f"{language} model=causal_lm,lora",
        "task=diffusion task.samples=33 model=residual_mlp,unet",
    ):
        finish(start(f"-m {SHORT} +ema=parameter_list {line} train.parallel=ddp,fsdp", ranks=2))
    finish(start(f"{SHORT} +ema=rollout {ppo}", ranks=2))
    for run in Run.find(Path("outputs")):
        logged = run.summary()["metrics"][run.summary()["selected"]]["val"]
        assert cli.json(f"evaluate {run}")["val"] == pytest.approx(logged, rel=1e-3)
    assert "PPO cannot run with train.parallel=fsdp" in finish(
        start(f"{ppo} train.parallel=fsdp", ranks=2), code=1
    )


@pytest.mark.slow
def test_the_library_and_batch_norm_on_two_ranks():
    assert (
        finish(start("", ranks=2, module="tests.trainer.parallel.on_two_ranks")).count(
            "all checks ran"
        )
        == 2
    )


@pytest.mark.slow
def test_a_phase_that_goes_around_ddp_is_refused(cli):
    line = f"{SHORT} task=gan task._target_=tests.user_code.Bypassing"
    assert "so DDP cannot sync gradients" in finish(start(line, ranks=2), code=1)


@pytest.mark.slow
def test_the_best_step_is_scored_on_all_ranks(cli, tiny_lm):
    line = f"task=language model=lora model.name={tiny_lm} task.root={tiny_lm}/text.txt"
    line += (
        " task.block=8 optimizer.lr=0.03 +optimizer.maximize=true train.eval_every=4 train.steps=12"
    )
    finish(start(f"-m {SHORT} {line} train.parallel=ddp,fsdp hydra.sweep.dir=both", ranks=2))
    for run in Run.find(Path("both")):
        delivered = run.summary()["delivered"]
        assert delivered["step"] < 12
        assert cli.json(f"evaluate {run}")["test"] == pytest.approx(delivered["test"], rel=1e-4)
