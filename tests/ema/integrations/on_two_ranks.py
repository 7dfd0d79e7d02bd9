"""Run under torchrun by test_ranks.py."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import ema
from ema.sharding import is_sharded, whole
from tests.ema.integrations import sharded
from tests.ema.integrations import test_accelerate as accelerate
from tests.ema.integrations import test_auto as auto
from tests.ema.integrations import test_lightning as lightning
from tests.ema.integrations import test_transformers as transformers
from tests.ema.integrations import test_trl as trl
from tests.helpers import assert_same


def same_on_both_ranks(value):
    dist.all_gather_object(both := [None, None], value)
    assert_same(*both)


def check_auto(folder, train):
    """`train` gives the model and its callback, and resumes if it is told to."""
    model, callback = train(folder, False)
    same_on_both_ranks(str(callback.result))
    same_on_both_ranks(weights := {n: whole(p.detach()) for n, p in model.named_parameters()})
    assert callback.result.minus_raw.low <= callback.result.minus_raw.high
    model, callback = train(folder, True)
    torch.testing.assert_close({n: whole(p.detach()) for n, p in model.named_parameters()}, weights)


def auto_in_lightning(kind, settings):
    def train(folder, resume):
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
        start = folder / "epoch=1.ckpt" if resume else None
        return auto.fit(folder, saver, start=start, module=kind(), devices=2, **settings())[1:]

    return train


def auto_in_transformers(make):
    def train(folder, resume):
        trainer = make(folder)
        return trainer.model, auto.trained(
            trainer, str(folder / "checkpoint-3") if resume else None
        )

    return train


def with_lightning(folder):
    ddp = {"strategy": "ddp", "devices": 2}
    check_auto(folder / "auto", auto_in_lightning(auto.Module, lambda: {"strategy": "ddp"}))
    lightning.check_no_trace_and_own_scores(folder, {}, **ddp)
    scores = []
    for callbacks in ([], [lightning.EMACallback(decay=[0.9, 0])]):  # with BatchNorm
        trainer = lightning.lightning_trainer(folder, *callbacks, max_epochs=2, **ddp)
        trainer.fit(lightning.Module(), lightning.loader(52), lightning.loader(22))
        scores.append(trainer.callback_metrics)
    assert scores[0]["loss"] == scores[1]["loss"] == scores[1]["loss/ema-0"]
    callback = lightning.EMACallback("parameter_list", decay=0.9, apply_to="test")
    saver = ModelCheckpoint(folder, monitor="accuracy/ema-0.9", mode="max", save_weights_only=True)
    trainer = lightning.lightning_trainer(folder, callback, saver, max_epochs=3, **ddp)
    trainer.fit(module := lightning.Testable(), lightning.loader(52), lightning.loader(22))
    same_on_both_ranks(callback.average.state_dict())
    assert ema.read_checkpoint(saver.best_model_path, module).weights
    (tested,) = trainer.test(module, lightning.loader(22), "best", verbose=False)
    assert tested["accuracy"] == saver.best_model_score.item()


def with_transformers(folder):
    trainer, callback = transformers.check_no_trace(folder)
    assert trainer.args.world_size == 2
    check_auto(folder / "auto", auto_in_transformers(lambda path: auto.make(path, save_steps=3)))
    same_on_both_ranks(callback.average.state_dict())
    transformers.check_the_best_average_is_loaded(folder / "best", "eval_ema-0.9_loss")


def with_trl(folder):
    theirs = trl.losses(trl.trained("DPO", folder / "theirs", False))
    for name, prepare in (("ddp", None), ("fsdp", sharded.with_fsdp)):
        ours = trl.trained("DPO", folder / name, True, prepare=prepare)
        assert any(map(is_sharded, ours.model.parameters())) == (name == "fsdp")
        assert trl.losses(ours) == pytest.approx(theirs, abs=1e-4)


def with_lightning_fsdp(folder):
    def settings():
        parallel = sharded.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        return {"strategy": parallel, "accumulate_grad_batches": 1}

    check_auto(folder / "auto", auto_in_lightning(sharded.Sharded, settings))
    for strategy in ("state_dict", "optimizer_state"):
        for distributed in (True, False):
            sharded.check_lightning(folder / f"{strategy}-{distributed}", strategy, distributed)


def with_transformers_fsdp(folder):
    if hasattr(sharded.transformers, "DistributedConfig"):
        sharded.check_transformers(folder, "state_dict", sharded.through_from_pretrained)
    for strategy in ("state_dict", "optimizer_state"):
        sharded.check_transformers(folder / strategy, strategy, sharded.through_accelerate)
    sharded.check_the_selected_average_is_saved(folder / "selecting")
    check_auto(folder / "auto", auto_in_transformers(sharded.through_accelerate))


def with_accelerate_fsdp(folder):
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        sharded.check_accelerate(str(folder / kind), kind)


def with_accelerate(folder):
    accelerate.check_accumulation_and_resume(str(folder))
    assert dist.get_world_size() == 2


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"](Path(sys.argv[2]))
    dist.barrier()
    print("all checks ran")
