"""Muon with AdamW beside it, and optimizers that have evaluation weights."""

import copy
from pathlib import Path

import pytest
import schedulefree
import torch
from torch import nn

from tasks.models.vision import cnn
from tests.cli import FAULTY, SHORT, assert_same_run, finish, start, state
from tests.helpers import assert_same
from trainer.optim import Muon
from trainer.store.run import Run

FREE = "optimizer=schedule_free optimizer.warmup_steps=0 ema.recompute_batches=2 +ema=warmup"


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_muon_is_torchs_for_hidden_weights_and_adamw_for_the_rest(layout):
    layers = nn.Embedding(5, 3), nn.Conv2d(2, 4, 3), nn.Linear(4, 6), nn.Linear(6, 2)
    model = nn.Sequential(*layers).to(memory_format=layout)
    hidden = ("1.weight", "2.weight")
    twins = {n: p.detach().clone() for n, p in model.named_parameters()}
    twins["1.weight"] = twins["1.weight"].flatten(1)
    ours = Muon(model.parameters(), model, lr=0.1)
    muon = torch.optim.Muon([twins[name] for name in hidden], lr=0.1)
    adamw = torch.optim.AdamW(
        [t for n, t in twins.items() if n not in hidden], 0.1, weight_decay=0.1
    )
    for _ in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = torch.randn_like(parameter)
            twins[name].grad = parameter.grad.reshape(twins[name].shape).clone()
        for optimizer in (ours, muon, adamw):
            optimizer.step()
        ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    for name, parameter in model.named_parameters():
        assert_same(parameter.detach(), twins[name].view(parameter.shape))


@pytest.mark.parametrize(
    "line",
    [
        FREE,
        pytest.param("optimizer=muon lr_schedule=wsd lr_schedule.warmup=2", marks=pytest.mark.slow),
        pytest.param("optimizer._target_=torch.optim.Muon", marks=pytest.mark.slow),
    ],
)
def test_a_stopped_run_resumes_exactly(cli, line):
    clean = cli.train("clean", line := f"{line} {FAULTY} train.steps=20")
    Path("term-13").touch()
    cli.fails(f"{SHORT} {line} hydra.run.dir=run")
    cli("resume run")
    assert_same_run(clean, Run(Path("run")))


def test_schedule_free_is_scored_and_exported_at_its_evaluation_weights(cli):
    target = "optimizer._target_=schedulefree.AdamWScheduleFree"
    run = cli.train("run", f"{FREE} {target} ema.snapshot_every=10")
    saved, model = state(run), cnn((1, 8, 8), 10)
    model.load_state_dict(saved["training"])
    optimizer = schedulefree.AdamWScheduleFree(model.parameters())
    slots = {
        n: saved["optimizer"]["state"][name]
        for n, name in enumerate(dict(model.named_parameters()))
    }
    optimizer.load_state_dict(saved["optimizer"] | {"state": slots})
    optimizer.eval()
    cli("export run --weights raw -o raw.pt")
    exported = torch.load("raw.pt")
    assert all(exported[name].equal(value) for name, value in model.named_parameters())
    raw = run.summary()["metrics"]["raw"]
    assert cli.json("evaluate run --weights raw")["test"] == raw["test"]
    assert cli.json("evaluate run --weights raw ema.buffers=recompute")["test"] == raw["test"]
    cli("posthoc run --sigma-rel 0.1")
    assert run.read_json("posthoc.json")["results"][0]["val"] == raw["val"]
    rarely = cli.train("rarely", f"{FREE} train.eval_every=30 checkpoint.every=30")
    assert_same(state(rarely)["training"], saved["training"])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [FREE, "optimizer=muon model.hidden=7 +ema=warmup"])
def test_on_two_ranks(cli, optimizer):
    line = f"{SHORT} {optimizer}"
    finish(start(f"-m {line} train.parallel=ddp,fsdp hydra.sweep.dir=many", ranks=2))
    ddp, fsdp = Run.find(Path("many"))
    losses = [run.summary()["metrics"]["raw"]["test"]["loss"] for run in (ddp, fsdp)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)
    found = cli.json(f"evaluate {fsdp} --weights raw")["test"]["loss"]
    assert found == pytest.approx(losses[1], rel=1e-4)
    finish(start(f"{line} train.parallel=fsdp train.steps=20 hydra.run.dir=run", ranks=2))
    finish(start("resume run train.steps=30", ranks=2))
    assert_same(state(Run(Path("run")))["model"], state(fsdp)["model"])
