"""`ema.Auto` under DDP and FSDP2, against one process. Run under torchrun by test_auto.py."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

import ema
from ema.sharding import whole
from tests.ema.posthoc.test_auto import losses, train
from tests.ema.posthoc.test_intervals import paired
from tests.helpers import assert_same, net


def start(folder, kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), net())
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if kind == "fsdp":
        fully_shard(model[1][0])
        fully_shard(model)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.05)
    return model, optimizer, ema.Auto(model, optimizer, folder, limit=5)


def weights(model):
    return {name: whole(t).clone() for name, t in ema.unwrapped_state_dict(model).items()}


def state(model, optimizer):
    own, slots = get_state_dict(model, optimizer)
    return {"model_state_dict": own, "optim_state_dict": slots}


def check(folder, kind, expected):
    model, optimizer, auto = start(folder / kind, kind)
    train(model, optimizer, range(21))
    dcp.save(state(model, optimizer), checkpoint_id=folder / f"{kind}-saved")
    train(model, optimizer, range(500, 510))
    model, optimizer, auto = start(folder / kind, kind)
    dcp.load(saved := state(model, optimizer), checkpoint_id=folder / f"{kind}-saved")
    set_state_dict(model, optimizer, **saved)
    train(model, optimizer, range(21, 100))
    raw = weights(model)

    def own_share(model):
        return losses(model).tensor_split([70])[dist.get_rank()]

    for score in (losses, own_share):
        result = auto.select(score)
        assert (result.name, auto.step) == (expected.name, 100)
        assert result.minus_raw == pytest.approx(expected.minus_raw, rel=1e-3)
    ours = losses(model.eval()).detach()
    auto.restore()
    assert_same(weights(model), raw)
    assert result.minus_raw == paired(ours.tolist(), losses(model).tolist())


if __name__ == "__main__":
    root = Path(sys.argv[1])
    alone = start(root / f"alone-{os.environ['RANK']}", "alone")
    train(*alone[:2], range(100))
    reference = alone[2].select(losses)
    dist.init_process_group("gloo")
    for parallel in ("ddp", "fsdp"):
        check(root, parallel, reference)
    dist.barrier()
    print("all checks ran")
