import copy

import peft
import pytest
import torch
import transformers

import ema
from ema.integrations.transformers import EMACallback
from tests.helpers import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ["ema-0.5", "ema-0.9"]


@pytest.mark.parametrize("strategy", ["state_dict", "optimizer_state"])
def test_transformers_logs_every_average_resumes_and_saves(tmp_path, strategy):
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    start = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (32, 8))]

    def make(model, folder):
        arguments = transformers.TrainingArguments(
            tmp_path / folder, max_steps=8, eval_strategy="steps", eval_steps=4, save_steps=4,
            learning_rate=0.05, per_device_train_batch_size=4, gradient_accumulation_steps=2,
            metric_for_best_model="eval_ema-0.9_loss",
            use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:9])

    def train(checkpoint=None):
        trainer = make(copy.deepcopy(start), "run")
        trainer.add_callback(callback := EMACallback(trainer, strategy, decay=[0.5, 0.9]))
        trainer.train(resume_from_checkpoint=checkpoint)
        return trainer, callback

    trainer, callback = train()
    logged = {key: value for row in trainer.state.log_history for key, value in row.items()}
    assert callback.average.step == 8
    for name in NAMES:
        callback.save_model(tmp_path / name, name)
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_same(snapshot(saved), callback.average.weights(name))
        assert make(saved, "other").evaluate()["eval_loss"] == pytest.approx(
            logged[f"eval_{name}_loss"]
        )
    _, resumed = train(str(tmp_path / "run/checkpoint-4"))
    assert_same(resumed.average.state_dict(), callback.average.state_dict())
    (tmp_path / "run/checkpoint-4/ema.pt").unlink()
    with pytest.raises(FileNotFoundError, match="cannot resume"):
        train(str(tmp_path / "run/checkpoint-4"))


def gpt(width=8):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=16, n_embd=width, n_layer=1, n_head=1, n_positions=8
    )
    return transformers.GPT2LMHeadModel(config)


def rows(count, seed):
    tokens = torch.randint(16, (count, 8), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def make(folder, model=None, kind=transformers.Trainer, given=None, **changes):
    """Its training set is small and its validation set unrelated, so the best step is early."""
    settings = {
        "max_steps": 12, "eval_strategy": "steps", "eval_steps": 3, "save_steps": 3,
        "logging_steps": 2, "learning_rate": 0.05, "per_device_train_batch_size": 4,
        "use_cpu": True, "report_to": [], "disable_tqdm": True,
    }  # fmt: skip
    given = {"train_dataset": rows(8, 0), "eval_dataset": rows(9, 1)} | (given or {})
    arguments = transformers.TrainingArguments(folder, **settings | changes)
    return kind(model or gpt(), arguments, **given)


def trained(trainer, resume=None, decay=(0.5, 0.9), **options):
    trainer.add_callback(callback := EMACallback(trainer, decay=list(decay), **options))
    trainer.train(resume)
    return callback


def curve(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def raw_history(trainer):
    history = [row for row in trainer.state.log_history if not any("ema-" in key for key in row)]
    return [{k: v for k, v in r.items() if "time" not in k and "second" not in k} for r in history]


class Noisy(transformers.Trainer):
    """Draws its evaluation's inputs, and adds a metric in its own `evaluate`."""

    def prediction_step(self, model, inputs, *arguments, **options):
        inputs["input_ids"] = inputs["input_ids"] * (torch.rand(inputs["input_ids"].shape) < 0.8)
        return super().prediction_step(model, inputs, *arguments, **options)

    def evaluate(self, *arguments, factor=1, **options):
        metrics = super().evaluate(*arguments, **options)
        self.lowest = min(getattr(self, "lowest", 99), metrics.get("eval_a_loss", 99))
        return metrics | {"eval_scaled": factor * metrics.get("eval_loss", 0)}


def check_no_trace(folder, **changes):
    given = {"eval_dataset": {"a": rows(9, 1), "b": rows(5, 2)}}
    (without := make(folder / "0", kind=Noisy, given=given, **changes)).train()
    trainer = make(folder / "1", kind=Noisy, given=given, **changes)
    callback = trained(trainer, decay=[0, 0.9])
    assert_same(snapshot(trainer.model), snapshot(without.model))
    assert raw_history(trainer) == raw_history(without)
    assert trainer.lowest == without.lowest
    for part in "ab":
        raw = curve(trainer, f"eval_{part}_loss")
        assert curve(trainer, f"eval_ema-0_{part}_loss") == raw
        assert curve(trainer, f"eval_ema-0.9_{part}_loss") != raw
    return trainer, callback


def test_the_trainers_own_evaluation_runs_for_each_average_and_leaves_no_trace(tmp_path):
    trainer, _ = check_no_trace(tmp_path, eval_on_start=True)
    metrics = trainer.evaluate(rows(4, 3), factor=2)
    assert metrics["eval_ema-0.9_scaled"] == 2 * metrics["eval_ema-0.9_loss"]


def check_the_best_average_is_loaded(folder, metric, model=None):
    settings = {"load_best_model_at_end": True, "save_total_limit": 1, "max_steps": 30}
    stopping = transformers.EarlyStoppingCallback(2)
    trainer = make(
        folder, model, given={"callbacks": [stopping]}, metric_for_best_model=metric, **settings
    )
    callback = trained(trainer)
    losses = curve(trainer, "eval_ema-0.9_loss")
    assert trainer.state.best_metric == min(losses) == losses[-3]
    assert callback.average.step == trainer.state.best_global_step
    assert trainer.evaluate()["eval_loss"] == pytest.approx(min(losses))


@pytest.mark.parametrize("metric", ["eval_ema-0.9_loss", "ema-0.9_loss"])
def test_early_stopping_and_the_best_model_go_by_an_average(tmp_path, metric):
    check_the_best_average_is_loaded(tmp_path, metric)


def lora(width=8):
    return peft.get_peft_model(gpt(width), peft.LoraConfig(r=2, target_modules=["c_attn"]))


def test_the_best_average_of_an_adapter_is_loaded(tmp_path):
    check_the_best_average_is_loaded(tmp_path, "eval_ema-0.9_loss", lora())


def test_a_peft_model_costs_only_its_adapters(tmp_path):
    callback = trained(trainer := make(tmp_path, lora(128), max_steps=6), decay=[0.9])
    with pytest.raises(AttributeError, match="no effect"):
        callback.average.decay = 0.5
    sizes = {file.name: file.stat().st_size for file in (tmp_path / "checkpoint-3").iterdir()}
    assert sizes["ema.pt"] < 2 * sizes["adapter_model.safetensors"]
    found = ema.read_checkpoint(tmp_path / "checkpoint-6", lora(128))
    assert_same([found.weights, found.raw], [callback.average.weights(), snapshot(trainer.model)])
    resumed = trained(make(tmp_path, lora(128), max_steps=6), tmp_path / "checkpoint-3", [0.9])
    assert_same(resumed.average.state_dict(), callback.average.state_dict())

    # Release 0.1 saved the base too.
    whole = ema.StateDictEMA(trainer.model, 0.9).state_dict() | {"step": 3}
    torch.save(whole, tmp_path / "checkpoint-3/ema.pt")
    resumed = trained(make(tmp_path, lora(128), max_steps=6), tmp_path / "checkpoint-3", [0.9])
    assert resumed.average.step == 6


def test_the_averages_are_saved_before_older_checkpoints_go(tmp_path, monkeypatch):
    seen, rotate = [], transformers.trainer.rotate_checkpoints

    def watching(**options):
        seen.append(sorted(file.parent.name for file in tmp_path.glob("*/ema.pt")))
        rotate(**options)

    monkeypatch.setattr(transformers.trainer, "rotate_checkpoints", watching)
    trained(make(tmp_path, max_steps=6, save_total_limit=1))
    assert seen == [["checkpoint-3"], ["checkpoint-3", "checkpoint-6"]]


def test_another_runs_averages_are_not_resumed(tmp_path):
    trained(make(tmp_path / "a", max_steps=6))
    trained(make(tmp_path / "b", max_steps=6, learning_rate=0.01))
    other = str(tmp_path / "a/checkpoint-3")
    saved = torch.load(tmp_path / "a/checkpoint-6/ema.pt")

    class Choosing(transformers.Trainer):
        def train(self, _=None):
            return super().train(other)

    with pytest.raises(ValueError, match="is not the checkpoint that is resumed"):
        trained(make(tmp_path / "b", kind=Choosing, max_steps=6))
    for callback in (
        trained(make(tmp_path / "b", max_steps=6), other),
        trained(make(tmp_path / "b", kind=Choosing, max_steps=6, resume_from_checkpoint=other)),
    ):
        assert_same(callback.average.state_dict(), saved)


def test_sft_trainers_own_metrics_stay_apart(tmp_path, tiny_lm):
    import datasets
    import trl

    def sft(folder):
        settings = trl.SFTConfig(
            tmp_path / folder, max_steps=6, eval_strategy="steps", eval_steps=3, logging_steps=2,
            learning_rate=0.05, use_cpu=True, bf16=False, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        lines = datasets.Dataset.from_dict({"text": [f"{n} and {n + 1}" for n in range(16)]})
        return trl.SFTTrainer(str(tiny_lm), settings, train_dataset=lines, eval_dataset=lines)

    (without := sft("0")).train()
    trained(trainer := sft("1"), decay=[0, 0.9])
    assert raw_history(trainer) == raw_history(without)
    raw = curve(without, "eval_entropy")
    assert curve(trainer, "eval_ema-0_entropy") == raw != curve(trainer, "eval_ema-0.9_entropy")


def test_two_callbacks_after_one_that_changes_the_weights(tmp_path):
    class Clamping(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.lm_head.weight.data.clamp_(-0.01, 0.01)

    trainer = make(tmp_path, given={"callbacks": [Clamping()]}, max_steps=3)
    trainer.add_callback(first := EMACallback(trainer, decay=0))
    trained(trainer, decay=[0.9])
    assert_same(first.average.weights(), snapshot(trainer.model))
    assert curve(trainer, "eval_ema-0_loss") == curve(trainer, "eval_loss")
    assert len(curve(trainer, "eval_ema-0.9_loss")) == 1


def test_the_callback_joins_a_run_that_began_without_it(tmp_path):
    (trainer := make(tmp_path, max_steps=3)).train()
    with pytest.raises(FileNotFoundError, match="to begin them there"):
        trained(make(tmp_path, max_steps=6), True)
    state = ema.StateDictEMA(trainer.model, [0.5, 0.9]).state_dict()
    torch.save(state, tmp_path / "checkpoint-3/ema.pt")
    assert trained(make(tmp_path, max_steps=6), True).average.step == 3
