"""An average as TRL's reference model, and averages under a separate generation engine."""

import copy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from ema.integrations.transformers import EMACallback
from tests.ema.integrations.test_transformers import curve, make
from tests.helpers import assert_same, save_tiny_lm

datasets = pytest.importorskip("datasets", "5")
trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore")
ALPHA, EVERY = 0.4, 2
LORA = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, "task_type": "CAUSAL_LM"}


def reward(completion_ids, **_):
    return [sum(tokens) / 500 for tokens in completion_ids]


def build(kind, folder, lora=False, **changes):
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        (folder / "start").mkdir(parents=True, exist_ok=True)
        save_tiny_lm(folder / "start", layers=1)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    rows = [{"prompt": f"{n} and", "chosen": f" {n + 1}", "rejected": " no"} for n in range(16)]
    settings = {
        "max_steps": 6, "learning_rate": 0.02, "per_device_train_batch_size": 4, "beta": 0.5,
        "logging_steps": 1, "save_steps": 3, "use_cpu": True, "bf16": False, "report_to": [],
        "disable_tqdm": True, "gradient_checkpointing": False, "disable_dropout": True,
    }  # fmt: skip
    given = {"train_dataset": (data := datasets.Dataset.from_list(rows))}
    given |= {"eval_dataset": data.select(range(4))}
    if kind == "GRPO":
        settings |= {"num_generations": 4, "max_completion_length": 4}
        given["reward_funcs"] = reward
    if lora:
        given["peft_config"] = peft.LoraConfig(**LORA)
    arguments = getattr(trl, f"{kind}Config")(folder, **settings | changes)
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(str(folder / "start"), args=arguments, **given)


def trained(kind, folder, ours, changes=None, resume=None, prepare=None):
    """With our reference, or with TRL's own of the same decay."""
    syncing = {"ref_model_mixup_alpha": ALPHA, "ref_model_sync_steps": EVERY}
    trainer = build(kind, folder, sync_ref_model=not ours, **syncing | (changes or {}))
    if prepare:
        prepare(trainer)
    if ours:
        decay = (1 - ALPHA) ** (1 / EVERY)
        trainer.add_callback(EMACallback(trainer, decay=decay, every=EVERY, reference=True))
    trainer.train(resume)
    return trainer


def losses(trainer):
    return curve(trainer, "loss") + curve(trainer, "kl")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_it_trains_as_with_sync_ref_model(tmp_path, kind):
    ours, theirs = (trained(kind, tmp_path / str(own), own) for own in (True, False))
    assert losses(ours) == pytest.approx(losses(theirs), abs=1e-4)
    assert_close(ours.ref_model.state_dict(), theirs.ref_model.state_dict(), rtol=0, atol=2e-3)
    (fixed := build(kind, tmp_path / "fixed")).train()
    assert losses(fixed) != pytest.approx(losses(ours), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_it_resumes_with_the_run(tmp_path, kind, lora):
    whole = trained(kind, tmp_path, True, {"lora": lora})
    resumed = trained(kind, tmp_path, True, {"lora": lora}, str(tmp_path / "checkpoint-3"))
    assert losses(resumed) == losses(whole)
    assert_same(resumed.ref_model.state_dict(), whole.ref_model.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_with_lora_it_is_the_base_and_the_averaged_adapter(tmp_path, kind):
    """TRL refuses to sync there, so a copy of the model is blended by hand."""

    class ByHand(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            for kept, live in zip(twin.ref_model.parameters(), model.parameters(), strict=True):
                kept.data.lerp_(live.data, ALPHA * (state.global_step % EVERY == 0))

    ours = trained(kind, tmp_path / "ours", True, {"lora": True})
    twin = build(kind, tmp_path / "twin", lora=True)
    twin.ref_model = build(kind, tmp_path / "copy", lora=True).model.eval()
    twin.add_callback(ByHand())
    twin.train()
    assert losses(ours) == pytest.approx(losses(twin), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0}, "beta above 0"),
        ({"sync_ref_model": True}, "sync_ref_model=True cannot"),
        ({"precompute_ref_log_probs": True}, "precompute_ref_log_probs=True cannot"),
    ],
)
def test_settings_that_leave_no_room_for_a_reference(tmp_path, settings, message):
    with pytest.raises(ValueError, match="Trainer has no reference model"):
        EMACallback(make(tmp_path), reference=True)
    trainer = SimpleNamespace(args=SimpleNamespace(**settings), ref_model=None)
    with pytest.raises(ValueError, match=message):
        EMACallback(trainer, reference=True)


@pytest.mark.slow
def test_dpo_cannot_select_by_the_reference_itself(tmp_path):
    selecting = {"eval_strategy": "steps", "eval_steps": 3}
    trainer = build("DPO", tmp_path, metric_for_best_model="eval_ema-0.9_loss", **selecting)
    trainer.add_callback(EMACallback(trainer, decay=[0.9, 0.5], reference=True))
    with pytest.raises(ValueError, match="compares the reference with itself"):
        trainer.train()


class Engine:
    """Stands for vLLM, which needs a GPU: it generates from the weights that it was last sent."""

    def __init__(self, model):
        self.model, self.stale, self.seen = model, 0, set()

    def sync_weights(self):
        self.weights = copy.deepcopy(self.model.state_dict())

    def sleep(self):
        pass

    def generate(self, prompts, **_):
        self.stale += any(not t.equal(self.weights[n]) for n, t in self.model.state_dict().items())
        self.seen.add(float(self.weights["lm_head.weight"].sum()))
        completions = torch.randint(1, 257, (len(prompts), 3)).tolist()
        return prompts, completions, [[[0.0]] * 3] * len(prompts), None, None


@pytest.mark.slow
@pytest.mark.parametrize("decay", [[0.5, 0.9], "auto"])
def test_a_separate_engine_always_has_the_models_weights(tmp_path, decay):
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    trainer = build("GRPO", tmp_path, beta=0, max_steps=4, **evaluating)
    trainer.vllm_generation = engine = Engine(trainer.model)
    trainer.use_vllm, trainer._last_loaded_step = True, -1
    trainer.vllm_importance_sampling_correction = False
    trainer.add_callback(callback := EMACallback(trainer, decay=decay))
    trainer.train()
    if decay != "auto":
        with callback.average.applied():
            trainer.evaluate()
        trainer.evaluate()
    assert engine.stale == 0 and len(engine.seen) >= 5 + 4
