"""Both callbacks under their framework's FSDP2. Run on two ranks, through on_two_ranks.py."""

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import ema
from ema.sharding import is_sharded, whole
from tests.ema.integrations import test_lightning as lightning
from tests.ema.integrations import test_transformers as hugging_face
from tests.helpers import assert_same


def gathered(weights):
    return {name: whole(tensor.detach()).clone() for name, tensor in weights.items()}


class ByHand(Callback, transformers.TrainerCallback):
    """The average of decay 0.9, of whole tensors."""

    def begin(self, model):
        self.model, self.average = model, gathered(dict(model.named_parameters()))
        assert all(map(is_sharded, model.parameters()))

    def update(self):
        for name, weight in gathered(dict(self.model.named_parameters())).items():
            self.average[name].lerp_(weight, 0.1)

    def check(self, weights):
        assert_close({name: weights[name] for name in self.average}, self.average)

    def on_train_start(self, trainer, module):
        self.begin(module)

    def on_train_batch_end(self, *_):
        self.update()

    def on_train_begin(self, *_, model, **__):
        self.begin(model)

    def on_step_end(self, *_, **__):
        self.update()

    def on_train_end(self, *_, **__):
        pass


class Sharded(lightning.Module):
    def configure_model(self):
        if not is_sharded(self.model[0].weight):
            fully_shard(self.model[0], mesh=self.device_mesh["data_parallel"])
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])


def check_lightning(folder, strategy, distributed):
    def trainer(*callbacks, epochs=1):
        parallel = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)
        options = {"strategy": parallel, "devices": 2, "accumulate_grad_batches": 1}
        options["use_distributed_sampler"] = False  # so that BatchNorm's statistics agree
        return lightning.lightning_trainer(folder, *callbacks, max_epochs=epochs, **options)

    def fit(*more, start=None):
        callback = lightning.EMACallback(strategy, decay=[0.9, 0])
        (fitted := trainer(callback, *more, epochs=3)).fit(
            Sharded(), lightning.loader(48), lightning.loader(16), ckpt_path=start
        )
        return fitted, gathered(callback.average.weights("ema-0.9"))

    saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    fitted, average = fit(by_hand := ByHand(), saver)
    by_hand.check(average)
    logged = dict(fitted.callback_metrics)
    assert logged["loss/ema-0"] == logged["loss"] != logged["loss/ema-0.9"]
    resumed = fit(start=folder / "epoch=0.ckpt")[1]
    assert_same(*({name: each[name] for name in by_hand.average} for each in (resumed, average)))
    later = trainer(lightning.EMACallback(strategy, apply_to="validate", name="ema-0.9"))
    (scores,) = later.validate(Sharded(), lightning.loader(16), folder / "epoch=2.ckpt", False)
    assert scores["loss"] == pytest.approx(logged["loss/ema-0.9"].item())
    if not distributed:
        found = ema.read_checkpoint(folder / "epoch=2.ckpt", lightning.Module())
        by_hand.check(found.weights)


def turn_fsdp_on(accelerator, state_dict_type):
    """Accelerate does so only for accelerators, though nothing else in it needs one."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type=state_dict_type
    )
    state = accelerator.state
    state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
    PartialState().distributed_type = DistributedType.FSDP


def through_accelerate(folder, **changes):
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_CPU
    return with_fsdp(hugging_face.make(folder, max_steps=6, **changes))


def with_fsdp(trainer):
    turn_fsdp_on(trainer.accelerator, "FULL_STATE_DICT")
    trainer.is_fsdp_enabled = True
    return trainer


def check_accelerate(folder, state_dict_type):
    def prepared():
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_CPU
        accelerator, model = Accelerator(cpu=True), hugging_face.gpt()
        turn_fsdp_on(accelerator, state_dict_type)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.05))
        avg = ema.OptimizerEMA(optimizer, model, [0.5, 0.9])

        def train():
            torch.manual_seed(0)
            for tokens in torch.randint(16, (3, 2, 8)):
                accelerator.backward(model(tokens, labels=tokens).loss)
                optimizer.step()
                optimizer.zero_grad()
            assert all(map(is_sharded, model.parameters()))
            return [avg.step, *(gathered(avg.weights(name)) for name in avg.names)]

        return accelerator, train

    accelerator, train = prepared()
    train()
    accelerator.save_state(folder)
    expected = train()
    assert expected[0] == 6
    accelerator, train = prepared()
    accelerator.load_state(folder)
    assert_same(train(), expected)


def check_the_selected_average_is_saved(folder):
    selecting = {"metric_for_best_model": "eval_ema-0.9_loss", "load_best_model_at_end": True}
    callback = hugging_face.trained(trainer := through_accelerate(folder, **selecting))
    trainer.save_model(folder / "selected")
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "selected")
    assert_same(saved.state_dict(), gathered(callback.average.weights("ema-0.9")))


def through_from_pretrained(folder):
    from transformers.distributed import DistributedConfig

    PartialState(cpu=True)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "start")
    dist.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "start", distributed_config=DistributedConfig(fsdp_size=2)
    )
    return hugging_face.make(folder, model, max_steps=6, save_only_model=True)


def check_transformers(folder, strategy, make):
    def train(*more, resume=None):
        trainer = make(folder)
        trainer.callback_handler.callbacks += more
        return trainer, hugging_face.trained(trainer, resume, [0, 0.9], strategy=strategy)

    trainer, callback = train(by_hand := ByHand())
    by_hand.check(average := gathered(callback.average.weights("ema-0.9")))
    raw = hugging_face.curve(trainer, "eval_loss")
    assert hugging_face.curve(trainer, "eval_ema-0_loss") == raw
    assert hugging_face.curve(trainer, "eval_ema-0.9_loss") != raw
    callback.save_model(folder / "averaged", "ema-0.9")
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "averaged")
    by_hand.check(saved.state_dict())
    mean = ema.average_checkpoints(folder / "checkpoint-*")
    files = [load_file(path / "model.safetensors") for path in mean.paths]
    expected = {name: sum(file[name] for file in files) / len(files) for name in files[0]}
    torch.testing.assert_close(mean.weights, expected)
    trainer.save_model(folder / "raw")
    dist.barrier()
    by_hand.check(torch.load(folder / "raw/ema.pt")["averages"]["ema-0.9"])
    if make is through_accelerate:  # the Trainer cannot resume the other kind
        _, callback = train(resume=str(folder / "checkpoint-3"))
    else:
        callback.average.load_state_dict(
            torch.load(folder / f"checkpoint-6/ema-{dist.get_rank()}.pt")
        )
    assert_same(gathered(callback.average.weights("ema-0.9")), average)
    with pytest.raises(ValueError, match="shards of another rank"):
        other = folder / f"checkpoint-3/ema-{1 - dist.get_rank()}.pt"
        callback.average.load_state_dict(torch.load(other))
