"""What the loop asks of an accelerator, as far as that shows without one."""

import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from benchmarks import counts
from tasks import Context, DatasetTask, Needs
from tasks.data.batches import send
from tasks.models.vision import cnn
from tests.cli import FAULTY, SHORT, state
from tests.helpers import assert_same, snapshot
from trainer.config.schema import Phase, Train
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.parallel.runtime import Runtime
from trainer.store.run import Run
from trainer.train import optimizers
from trainer.train.step import BufferGuard


@pytest.mark.parametrize("name", counts.STEPS)
def test_a_step_waits_once(name):
    assert counts.step(counts.STEPS[name].replace("resnet50", "resnet18")).waits == 1


def test_every_kind_of_wait_is_counted():
    value = torch.ones(2, device="meta")
    with counts.counting() as found:
        float(value.sum()), value.tolist(), value.cpu(), value.new_tensor([1])
        torch.ones(2).to("meta"), torch.ones(2).to("meta", non_blocking=True)
    assert found.waits == 5


def test_the_guard_takes_a_call_for_each_type():
    buffers, found = counts.guard()
    assert (buffers, found.calls) == (159, 2)


def test_the_guard_follows_buffers_that_change():
    guard = BufferGuard(model := nn.Sequential(nn.LazyBatchNorm1d(), nn.BatchNorm1d(3)))
    guard.save()
    model(torch.randn(4, 3))
    model[1].running_mean = torch.ones(3)
    model[1].running_var.data = torch.ones(5)
    for _ in range(2):
        guard.save()
        before = snapshot(model)
        model[0](torch.full((4, 3), torch.nan))
        model[1].running_mean = torch.zeros(7)
        guard.restore()
        assert_same(snapshot(model), before)


@pytest.mark.parametrize(
    ("device", "chosen", "fused"),
    [("cuda", {}, True), ("cuda", {"foreach": True}, None), ("cpu", {}, True), ("meta", {}, None)],
)
def test_adamw_is_fused_where_it_can_be(device, chosen, fused):
    with FakeTensorMode():
        model = nn.ParameterList([nn.Parameter(torch.empty(2, device=device))])
    shared = Phase(
        optimizer={"_target_": "torch.optim.AdamW", **chosen},
        lr_schedule={"_target_": "torch.optim.lr_scheduler.ConstantLR"},
    )
    task, runtime = SimpleNamespace(needs=Needs()), Runtime(Train(device="cpu"))
    (phase,) = optimizers.build_phases({}, shared, "min", task, model, [], runtime, True)
    assert phase.optimizer.defaults["fused"] is fused


def test_weights_with_gaps_are_not_fused():
    assert not optimizers._suits_fused(nn.Parameter(torch.ones(4, 4)[:, ::2]))
    assert optimizers._suits_fused(nn.Parameter(torch.ones(4, 4).t()))


def is_fused(run):
    return state(run)["optimizer"]["param_groups"][0]["fused"]


def test_a_fused_run_may_move_to_a_device_that_cannot_fuse(cli, monkeypatch):
    assert is_fused(run := cli.train("run", "model=mlp train.steps=2"))
    monkeypatch.setattr(optimizers, "_suits_fused", lambda _: False)
    cli("resume run train.steps=4")
    assert not is_fused(run)


def test_a_run_that_was_not_fused_resumes_exactly(cli, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(optimizers, "_suits_fused", lambda _: False)
        whole, resumed = (
            cli.train("whole", "model=mlp"),
            cli.train("resumed", "model=mlp train.steps=10"),
        )
    cli("resume resumed train.steps=30")
    assert not is_fused(resumed)
    assert_same(state(resumed)["model"], state(whole)["model"])


def test_a_group_keeps_its_choice_on_resume(cli):
    groups = "model=mlp 'train.groups=[{match: \"*.bias\", fused: false}]'"
    whole, resumed = cli.train("whole", groups), cli.train("resumed", f"{groups} train.steps=10")
    cli("resume resumed train.steps=30")
    assert {group["fused"] for group in state(resumed)["optimizer"]["param_groups"]} == {
        True,
        False,
    }
    assert_same(state(resumed)["model"], state(whole)["model"])


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gpu_gets_tf32_and_autotuning(monkeypatch, deterministic):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.benchmark
    try:
        Runtime(Train(device="cuda", tf32=True, deterministic=deterministic))
        assert matmul.allow_tf32 and cudnn.benchmark != deterministic
    finally:
        matmul.allow_tf32, cudnn.benchmark = before


class Asking(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, pictures):
        assert torch.are_deterministic_algorithms_enabled()
        return super().forward(pictures.flatten(1))


def test_determinism_lasts_for_its_run(cli):
    cli.train(
        "run",
        f"model=custom model._target_={__name__}.Asking train.steps=1 train.deterministic=true",
    )
    assert not torch.are_deterministic_algorithms_enabled()


def test_mps_gets_neither_channels_last_nor_float64(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    model, batch = cnn((3, 8, 8), 10), torch.ones(2, 8, 8, 3).double().permute(0, 3, 1, 2)
    with mock.patch.object(torch.Tensor, "to", lambda tensor, *_, **__: tensor):
        Runtime(Train(device="mps")).place(model)
        batch = send(batch, torch.device("mps"))
    assert all(tensor.is_contiguous() for tensor in (*model.parameters(), batch))
    assert batch.dtype == torch.float32


@pytest.mark.parametrize("model", ["causal_lm", "lora"])
def test_fp16_on_a_bf16_model_is_refused(cli, tiny_lm, model):
    line = f"{SHORT} task=language model={model} model.name={tiny_lm} task.root={tiny_lm}/text.txt"
    message = cli.fails(f"{line} model.dtype=bfloat16 train.precision=fp16")
    assert "train.precision is fp16, but the model is bfloat16" in message


class Drawing(torch.utils.data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index + torch.rand(()), os.getpid()


class Noting(DatasetTask):
    def measure(self, model, batch):
        return {"loss": batch[0], "in a worker": batch[1] != os.getpid()}


def test_evaluation_uses_the_workers_and_gives_the_same_scores():
    scores = []
    for workers in (0, 2):
        task = Noting(dict.fromkeys(("train", "val", "test"), Drawing()), workers, 5)
        task.setup(nn.Identity(), Context(torch.device("cpu"), 0, 4))
        scores.append(task.evaluate(task.model, "val"))
    assert [each["in a worker"] for each in scores] == [0, 1]
    assert scores[0]["loss"] == scores[1]["loss"] == pytest.approx(11.5, abs=0.3)


def test_a_signal_in_a_jobs_last_evaluation_ends_the_sweep(cli):
    Path("term-eval4").touch()
    assert cli.fails(f"-m {SHORT} {FAULTY} model=mlp seed=0,1") == "143"
    assert [run.summary()["status"] for run in Run.find(Path("outputs"))] == ["finished"]


def test_one_process_says_that_it_shards_nothing_and_checks_the_globs(cli):
    assert "start it with torchrun" in cli(f"{SHORT} train.steps=1 train.parallel=fsdp")
    assert "train.blocks has 'nope'" in cli.fails(f"{SHORT} train.blocks=[nope]")
    assert "give seconds" in cli.fails("train.timeout=30m")


@pytest.mark.parametrize("wanted", [False, True])
def test_tf32_is_set_for_convolutions_too(monkeypatch, wanted):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch, "backends", backends := mock.Mock())
    Runtime(Train(device="cuda", tf32=wanted))
    assert backends.cudnn.allow_tf32 is backends.cuda.matmul.allow_tf32 is wanted


def test_one_gpu_for_several_ranks_is_refused(monkeypatch):
    monkeypatch.setattr(ranks, "LOCAL_WORLD_SIZE", 2)
    with pytest.raises(UserError, match="cuda:0, which every rank would take"):
        Runtime(Train(device="cuda:0"))
