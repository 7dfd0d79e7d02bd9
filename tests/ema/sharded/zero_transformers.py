"""The Trainer's callback under DeepSpeed."""

import os

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, PartialState
from accelerate.state import AcceleratorState

import ema
from tests.ema.integrations import test_auto as auto
from tests.ema.integrations import test_transformers as hugging_face
from tests.ema.integrations import test_trl as trl
from tests.ema.sharded.zero import ClosedForm, config, masters, working
from tests.helpers import assert_same

# Accelerate and transformers look for a GPU before they allow DeepSpeed or bf16, but need none.
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
transformers.training_args.is_torch_bf16_gpu_available = lambda: True

AUTOMATIC = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")


def settings(stage, half=False):
    AcceleratorState._reset_state(reset_partial_state=True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    deepspeed = config(stage, half) | AUTOMATIC
    return {"deepspeed": deepspeed, "use_cpu": False, "bf16": half, "optim": "adamw_torch"}


def make(folder, stage, half=False, model=None, **changes):
    options = settings(stage, half) | {"max_steps": 6} | changes
    trainer = hugging_face.make(folder, model or hugging_face.gpt(), **options)
    assert trainer.is_deepspeed_enabled
    return trainer


def loaded(folder):
    dist.barrier()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


class Recording(transformers.TrainerCallback):
    def on_train_begin(self, *_, model, **__):
        self.closed = ClosedForm(model)

    def on_step_end(self, *_, **__):
        self.closed.record()


def check_averages_evaluation_saving_and_resume(root):
    cases = [(1, False, "state_dict"), (2, True, "optimizer_state"), (2, True, "state_dict")]
    for stage, half, strategy in [*cases, (3, False, "optimizer_state"), (3, True, "state_dict")]:
        folder = root / f"{stage}-{strategy}"
        trainer = make(folder, stage, half, gradient_accumulation_steps=2)
        trainer.add_callback(recording := Recording())
        callback = hugging_face.trained(trainer, None, [0, 0.9], strategy=strategy)
        recording.closed.check(average := callback.average.weights("ema-0.9"), 0.9)
        raw = hugging_face.curve(trainer, "eval_loss")
        assert hugging_face.curve(trainer, "eval_ema-0_loss") == raw
        assert hugging_face.curve(trainer, "eval_ema-0.9_loss") != raw
        callback.save_model(folder / "averaged", "ema-0.9")
        trainer.save_model(folder / "raw")
        saved = loaded(folder / "averaged")
        assert_same(saved, {name: value.to(saved[name]) for name, value in average.items()})
        recording.closed.check(torch.load(folder / "raw/ema.pt")["averages"]["ema-0.9"], 0.9)
        recording.closed.check(
            torch.load(folder / "checkpoint-6/ema.pt")["averages"]["ema-0.9"], 0.9
        )
        trainer = make(folder, stage, half, gradient_accumulation_steps=2)
        resume = str(folder / "checkpoint-3")
        callback = hugging_face.trained(trainer, resume, [0, 0.9], strategy=strategy)
        assert_same(callback.average.weights("ema-0.9"), average)


def check_the_best_average_is_loaded(root):
    selecting = {"metric_for_best_model": "eval_ema-0.9_loss", "load_best_model_at_end": True}
    for stage in (2, 3):
        callback = hugging_face.trained(trainer := make(root / str(stage), stage, **selecting))
        assert_same(working(trainer.model), callback.average.weights("ema-0.9"))
        assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


def check_lora_leaves_the_base_out(folder):
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    trainer = make(folder, 3, True, peft.get_peft_model(hugging_face.gpt(), lora))
    trainer.add_callback(recording := Recording())
    callback = hugging_face.trained(trainer)
    recording.closed.check(callback.average.weights("ema-0.9"), 0.9)
    assert all("lora_" in name for name, _ in callback.average.named_tensors())


def check_auto(root):
    for stage in (2, 3):
        results = []
        for resume in (None, str(root / f"{stage}/checkpoint-3")):
            callback = auto.trained(trainer := make(root / str(stage), stage, True), resume)
            winner = callback.result.table[callback.result.name]
            assert trainer.evaluate()["eval_loss"] == pytest.approx(winner.score)
            results.append(masters(trainer.model))
        torch.testing.assert_close(*results)


def check_a_reference_for_dpo(folder):
    for stage in (2, 3):
        curves = [
            trl.losses(trl.trained("DPO", folder / f"{stage}-{ours}", ours, settings(stage)))
            for ours in (True, False)
        ]
        assert curves[0] == pytest.approx(curves[1], abs=1e-5)


def check_accelerate(root):
    for stage in (2, 3):

        def prepared(stage=stage):
            own = settings(stage)["deepspeed"] | {"train_micro_batch_size_per_gpu": 2}
            plugin = DeepSpeedPlugin(own, gradient_accumulation_steps=2, zero3_init_flag=False)
            accelerator, model = Accelerator(deepspeed_plugin=plugin), hugging_face.gpt()
            model, optimizer = accelerator.prepare(
                model, torch.optim.AdamW(model.parameters(), 0.05)
            )
            return accelerator, model, ema.OptimizerEMA(optimizer, model, 0.9)

        def train(accelerator, model, average):
            torch.manual_seed(dist.get_rank())
            for tokens in torch.randint(16, (4, 2, 8)):
                with accelerator.accumulate(model):
                    accelerator.backward(model(tokens, labels=tokens).loss)
            return average.step, average.weights()

        train(*(first := prepared()))
        first[0].save_state(str(root / str(stage)))
        expected = train(*first)
        (second := prepared())[0].load_state(str(root / str(stage)))
        assert expected[0] == 4
        assert_same(train(*second), expected)
