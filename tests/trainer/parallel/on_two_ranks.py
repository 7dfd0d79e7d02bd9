"""Run under torchrun by test_ranks.py."""

import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hydra import compose, initialize_config_dir
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import ema
from ema.sharding import local, whole, whole_on_host
from tests.helpers import assert_same, net, train_step
from trainer.config.paths import BUILT_IN
from trainer.config.schema import from_hydra
from trainer.parallel import ranks
from trainer.store.run import Run
from trainer.train import build, step
from trainer.train.evaluation import Evaluator
from trainer.train.step import BufferGuard


def sharded_in_a_users_loop(strategy, in_place):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 51), nn.Tanh(), nn.Linear(51, 50), nn.Linear(50, 1))
    model = copy.deepcopy(plain)
    fully_shard(model[2])
    fully_shard(model)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (plain, model)]
    reference, avg = (
        ema.create(strategy, m, o, decay=0.7)
        for m, o in zip((plain, model), optimizers, strict=True)
    )
    for inputs in torch.randn(3, 8, 4):
        train_step(plain, optimizers[0], inputs)
        train_step(model, optimizers[1], inputs)
        reference.update()
        with torch.no_grad():
            raw = model(inputs)  # leaves the root unsharded
        with CommDebugMode() as traffic:
            avg.update()
        assert traffic.get_total_counts() == 0
        with torch.no_grad():
            model(inputs)
            with avg.applied(in_place=in_place), reference.applied():
                assert_close(model(inputs), plain(inputs))
            assert_same(model(inputs), raw)
    assert_close({name: whole(t) for name, t in avg.weights().items()}, reference.weights())
    assert avg.distance() == pytest.approx(reference.distance(), rel=1e-4)
    held = sum(local(t).numel() for t in avg.state_dict()["averages"]["ema-0.7"].values())
    assert held == pytest.approx(sum(p.numel() for p in plain.parameters()) / 2, rel=0.03)
    avg.load_state_dict(reference.state_dict())
    assert_same({name: whole(t) for name, t in avg.weights().items()}, reference.weights())
    with pytest.raises(RuntimeError, match="sharded model"):
        avg.module()


def a_view_under_ddp(strategy, nested):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(net())
    model = nn.Sequential(model) if nested else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    avg = ema.create(strategy, model, optimizer, decay=0.7)
    view = avg.view()
    for inputs in torch.randn(3, 8, 4) + dist.get_rank():
        train_step(model, optimizer, inputs)
        avg.update()
        if dist.get_rank():  # one rank may call it alone
            plain = nn.Sequential(net()) if nested else net()
            plain.load_state_dict(avg.weights())
            assert_same(view(inputs), plain.eval()(inputs).detach())


def a_sharded_copy_is_refused():
    with pytest.raises(RuntimeError, match=r"module\(\) cannot be used on a sharded model"):
        ema.StateDictEMA(fully_shard(nn.Linear(4, 4))).module()


def fsdp1_is_refused():
    model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="FSDP1"):
        ema.StateDictEMA(model)


def the_trainer_agrees_across_ranks(mode):
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        line = f"ema=warmup train.parallel={mode} train.device=cpu"
        config = from_hydra(compose("config", line.split()), {"ema": "warmup"})
    run = build.build(config, Run(Path()), fresh=True)
    batches, guard = run.task.batches(), BufferGuard(run.model)
    for _ in range(3):
        assert step.take_step(run, run.phases[0], batches, guard)
        run.averaging.averages.update()
    assert_same(*ranks.on_all(lambda: run.averaging.averages.weights()["1.running_var"]))
    with mock.patch.object(
        run.averaging.averages, "state_dict", wraps=run.averaging.averages.state_dict
    ) as copying:
        run.shared_state()
    assert copying.called == (mode == "fsdp" or ranks.IS_MAIN)
    if mode == "fsdp":
        kept = whole_on_host(run.model.state_dict(), keep=ranks.IS_MAIN)["0.weight"]
        assert kept.shape == (16, 1, 3, 3) if ranks.IS_MAIN else kept is None
    for count in (1, 5):  # rank 1 has no sample, or one fewer
        assert run.task.mean_over(count, lambda indices: {"n": indices + 1}) == {
            "n": (count + 1) / 2
        }
    assert_same(*ranks.on_all(lambda: Evaluator(run.task, run.runtime).score("val")))


if __name__ == "__main__":
    ranks.join()
    for in_place in (False, True):
        for name in ("state_dict", "parameter_list", "optimizer_state", "rollout"):
            sharded_in_a_users_loop(name, in_place)
            a_view_under_ddp(name, nested=in_place)
    a_sharded_copy_is_refused()
    fsdp1_is_refused()
    for parallel in ("ddp", "fsdp"):
        the_trainer_agrees_across_ranks(parallel)
    ranks.leave(together=True)
    print("all checks ran")
