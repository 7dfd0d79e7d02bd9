"""FSDP against one process, and what happens between nodes. All on loopback."""

import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from benchmarks import sharding
from tests.cli import FAULTY, SHORT, assert_same_run, finish, free_port, start, state
from trainer.store.run import Run

pytestmark = pytest.mark.slow
FSDP = "train.parallel=fsdp"


def models(*names):
    targets = ",".join(f"tests.trainer.parallel.shardable.{name}" for name in names)
    return f"model=custom model._target_={targets}"


def alone_and_sharded(cli, line, only_sharded=""):
    """The pairs of a sweep's runs, and what the ranks printed."""
    process = start(f"-m {SHORT} {line} {FSDP} {only_sharded} hydra.sweep.dir=many", ranks=2)
    cli(f"-m {SHORT} {line} hydra.sweep.dir=one")
    output = finish(process)
    return list(zip(Run.find(Path("one")), Run.find(Path("many")), strict=True)), output


def test_awkward_models_match_one_process(cli):
    """AdamW's decay and momentum would move an expert that got zeros in place of no gradient."""
    line = models("Experts", "Tied", "Hiding", "Recurrent")
    line += " +ema=warmup task.augment=false"
    line += " train.batch_size=4 train.accumulate=2 optimizer.weight_decay=1 ema.device=cpu"
    pairs, output = alone_and_sharded(cli, line)
    assert len(pairs) == 4 and output.count("Each rank builds the whole model") == 2
    assert Path("built-1-meta").exists() and not Path("built-1-cpu").exists()
    for alone, sharded in pairs:
        for part in ("model", "optimizer"):
            assert_close(
                *(state(r)[part].get("state", state(r)[part]) for r in (alone, sharded)),
                atol=1e-4,
                rtol=0,
            )
        assert_close(*(state(r)["ema"]["averages"] for r in (alone, sharded)), atol=1e-4, rtol=0)
    steps = {
        name: int(slots["step"]) for name, slots in state(pairs[0][1])["optimizer"]["state"].items()
    }
    assert "layers.0.choices.3.weight" not in steps and 0 < steps["layers.0.choices.2.weight"] < 30


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("Branching", "the ranks use different blocks"),
        ("Choosing", "the ranks use different blocks"),
        ("Reaching", "uses a block's weights outside it"),
    ],
)
def test_blocks_that_cannot_be_units_stop_the_run(cli, model, message):
    output = finish(start(f"{SHORT} {FSDP} {models(model)}", ranks=2), code=1)
    assert message in output and "train.blocks" in output


def test_a_wrong_declaration_stops_every_rank(cli):
    line = f"{SHORT} {FSDP} {models('Hiding')} train.build_on_meta=true"
    assert "set train.build_on_meta=false" in finish(start(line, ranks=2), code=1)


def test_norms_with_buffers_in_bf16(cli):
    pairs, _ = alone_and_sharded(cli, f"{models('Normed')} task.augment=false train.precision=bf16")
    alone, sharded = (run.summary()["metrics"]["raw"]["val"]["loss"] for run in pairs[0])
    assert sharded == pytest.approx(alone, rel=0.05)


def test_mixed_precision_recomputation_and_a_start_from_a_run(cli):
    cli.train("first", "+ema=warmup")
    line = "+ema=warmup task.augment=false train.init_from=first train.precision=bf16,fp16"
    pairs, _ = alone_and_sharded(
        cli, line, "train.activation_checkpointing=true train.blocks=[0,1]"
    )
    for alone, sharded in pairs:  # each rank normalises with its own half of a batch
        losses = (run.summary()["metrics"]["raw"]["val"]["loss"] for run in (alone, sharded))
        assert next(losses) == pytest.approx(next(losses), rel=0.2)
        assert state(sharded)["model"]["1.num_batches_tracked"] == 60


def test_a_language_model_in_bf16_resumes_exactly(cli, tiny_lm):
    line = f"{SHORT} {FSDP} task=language model.name={tiny_lm} task.root={tiny_lm}/text.txt"
    line += " model=lora +ema=posthoc ema.device=cpu train.precision=bf16 checkpoint.keep=3"
    line += " train.activation_checkpointing=true task.eval_blocks=3 hydra.run.dir=run"
    assert "builds the whole model" not in finish(start(line, ranks=2))
    shutil.copytree("run", "again")
    shutil.rmtree("again/checkpoints/step-0000000030")
    Path("again/summary.json").unlink()
    assert "from step 20" in finish(start("resume again", ranks=2))
    assert_same_run(Run(Path("run")), Run(Path("again")))
    assert "base://" in state(Run(Path("run")))["model"]["base_model.model.transformer.wte.weight"]


def test_no_rank_but_the_first_holds_much_more_than_its_share():
    assert max(sharding.peaks(sharding.CASES["FSDP, SGD"][0])[1:]) < 1.15


def test_two_nodes_meet_after_one_has_restarted_more_often(cli):
    """Rank 1 dies. Rank 0 does not notice, and is started again without that being counted."""
    line = f"{SHORT} {FAULTY} +ema=warmup model=mlp task.augment=false {FSDP}"
    Path("kill-15-1").touch()
    Path("stall-15").touch()
    nodes = f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"
    nodes += " --local-addr 127.0.0.1 --rdzv-conf is_host="
    agents = [start(line, 1, restarts=1, nodes=f"{nodes}{host}") for host in (1, 0)]
    try:
        assert "from step 10" in "".join(map(finish, agents))
    finally:
        for agent in agents:
            agent.terminate()
    assert [Path(f"restarts-{rank}").read_text() for rank in (0, 1)] == ["0", "1"]
    (run,) = Run.find(Path("outputs"))
    assert_close(*(state(r)["model"] for r in (run, cli.train("one", line))), atol=1e-4, rtol=0)


def test_the_timeout_ends_a_stalled_run_but_not_a_download(cli):
    Path("stall-15").touch()
    line = f"{SHORT} task._target_=tests.faults.Downloading train.timeout=10 hydra.run.dir=run"
    output = finish(start(line, ranks=2), code=1)
    # DDP has two collectives in flight, and Gloo gives the one that times out second other words.
    assert "Timed out waiting 10000ms" in output or "timeout caused pair closure" in output
    assert state(Run(Path("run")))["progress"]["step"] == 10
