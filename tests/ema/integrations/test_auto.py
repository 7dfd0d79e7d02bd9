"""Both callbacks with `decay="auto"`."""

from pathlib import Path

import numpy as np
import peft
import pytest
import schedulefree
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

from ema.integrations import lightning as for_lightning
from ema.integrations import transformers as for_transformers
from tests.ema.integrations.test_lightning import Module as Steady
from tests.ema.integrations.test_lightning import lightning_trainer, loader
from tests.ema.integrations.test_transformers import gpt
from tests.ema.posthoc.test_intervals import paired
from tests.helpers import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(Steady):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 3.0)  # so noisy that an average wins


def fit(folder, *more, epochs=4, start=None, options=(), module=None, **settings):
    callback = for_lightning.EMACallback(decay="auto", snapshot_every=2, **dict(options))
    trainer = lightning_trainer(folder, callback, *more, max_epochs=epochs, **settings)
    trainer.fit(module := module or Module(), loader(56), loader(48), ckpt_path=start)
    return trainer, module, callback


def test_lightning_delivers_the_winner_with_a_verdict(tmp_path, capsys):
    trainer, module, callback = fit(tmp_path, logger=CSVLogger(tmp_path))
    result, winner = callback.result, snapshot(module)
    assert result.verdict in capsys.readouterr().out and "validation loss" in result.verdict
    assert (tmp_path / "lightning_logs/version_0/snapshots/best.safetensors").exists()

    def by_batch():
        return [module.eval().training_step(batch).item() for batch in loader(48)]

    ours = by_batch()
    assert np.mean(ours) == pytest.approx(min(row.score for row in result.table.values()))
    callback.restore()
    (plain := lightning_trainer(tmp_path, max_epochs=4)).fit(
        raw := Module(), loader(56), loader(48)
    )
    assert_same(snapshot(module), snapshot(raw))
    assert trainer.callback_metrics == plain.callback_metrics
    assert result.minus_raw == paired(ours, by_batch())
    trainer.validate(module, loader(48), ckpt_path="best", verbose=False)
    assert_same(snapshot(module), winner)


def test_lightning_resumes_and_selects_by_the_monitored_metric(tmp_path):
    def saver():
        return ModelCheckpoint(tmp_path, "{epoch}", monitor="accuracy", mode="max", save_top_k=-1)

    _, module, straight = fit(tmp_path, first := saver())
    scores = [row.score for row in straight.result.table.values()]
    assert straight.result.table[straight.result.name].score == max(scores)
    assert max(scores) >= first.best_model_score and not np.isnan(straight.result.minus_raw.low)
    _, twin, resumed = fit(tmp_path, saver(), start=tmp_path / "epoch=1.ckpt")
    assert resumed.result.table == straight.result.table
    assert_same(snapshot(twin), snapshot(module))
    assert [path.name for path in tmp_path.glob("snapshots*")] == ["snapshots"]


def test_lightning_keeps_other_runs_snapshots_and_winners(tmp_path):
    def saver():
        return ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)

    def files(folder):
        return {
            file.name: file.read_bytes() for file in (tmp_path / folder / "snapshots").iterdir()
        }

    fit(tmp_path / "first", first := saver(), epochs=3)
    before = files("first")
    result = fit(tmp_path / "branch", second := saver(), epochs=2, start=tmp_path / "epoch=0.ckpt")
    assert files("first") == before and min(r.step for r in result[2].result.table.values()) == 2
    assert [Path(s.best_model_path).name for s in (first, second)] == ["auto.ckpt", "auto-v1.ckpt"]


class ScheduleFree(Steady):
    def configure_optimizers(self):
        return schedulefree.AdamWScheduleFree(self.parameters(), 2.0)

    def on_train_start(self):
        self.trainer.optimizers[0].train()

    def on_validation_start(self):
        self.trainer.optimizers[0].eval()

    on_validation_end = on_train_start


def test_schedule_free_is_judged_at_its_evaluation_weights(tmp_path):
    trainer, module, callback = fit(tmp_path, module=ScheduleFree(), epochs=2)
    table = callback.result.table
    assert table["raw"].score == pytest.approx(trainer.callback_metrics["loss"].item(), rel=1e-4)
    delivered = np.mean([module.eval().training_step(batch).item() for batch in loader(48)])
    assert delivered == pytest.approx(table[callback.result.name].score)

    trainer = make(
        tmp_path,
        optim="schedule_free_adamw",
        load_best_model_at_end=True,
        eval_strategy="epoch",
        save_strategy="epoch",
    )
    raw = trained(trainer).result.table["raw"].score
    assert raw == pytest.approx(
        [r["eval_loss"] for r in trainer.state.log_history if "eval_loss" in r][-1]
    )


class Spoilt(Module):
    """Its second epoch ends with the best weights, which no average comes near."""

    def validation_step(self, batch, index):
        self.log("loss", (self.model[3].bias[0] - 50).abs())

    def on_validation_start(self):
        if self.current_epoch == 1:
            self.model[3].bias.data[0] = 50

    def on_train_epoch_start(self):
        self.model[3].bias.data[0] = 0


def test_the_raw_weights_that_validation_found_best_can_win(tmp_path):
    _, module, callback = fit(tmp_path, module=Spoilt())
    assert (callback.result.name, module.model[3].bias[0].item()) == ("raw@8", 50)
    assert "No average is better" in callback.result.verdict


def test_lightning_refuses_before_it_trains(tmp_path):
    with pytest.raises(ValueError, match="validation logs loss, accuracy, count; name one"):
        fit(tmp_path, options={"monitor": "val_loss"})
    with pytest.raises(ValueError, match="whether 'min' or 'max' of accuracy"):
        fit(tmp_path, options={"monitor": "accuracy"})
    with pytest.raises(ValueError, match="give the fit a validation loader"):
        fit(tmp_path, limit_val_batches=0)
    with pytest.raises(ValueError, match="every is no option"):
        fit(tmp_path, options={"every": 2})
    assert not list(tmp_path.glob("snapshots*"))


def texts(count, seed):
    draws = torch.Generator().manual_seed(seed)
    rows = torch.randint(8, (count, 1), generator=draws) + torch.randint(
        3, (count, 8), generator=draws
    )
    return [{"input_ids": tokens, "labels": tokens} for tokens in rows]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def make(folder, model=None, compute_metrics=None, **changes):
    settings = {"max_steps": 12, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    settings |= {"learning_rate": 0.1, "lr_scheduler_type": "constant", "report_to": []}
    settings |= {"per_device_train_batch_size": 4, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **settings | changes)
    data = {"train_dataset": texts(32, 0), "eval_dataset": texts(24, 1)}
    return transformers.Trainer(model or gpt(), arguments, **data, compute_metrics=compute_metrics)


def trained(trainer, resume=None, **options):
    callback = for_transformers.EMACallback(trainer, decay="auto", snapshot_every=2, **options)
    trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=resume)
    return callback


@pytest.mark.parametrize("load_best", [False, True])
def test_the_trainer_delivers_the_winner_and_resumes(tmp_path, load_best):
    trainer = make(tmp_path, load_best_model_at_end=load_best)
    callback = trained(trainer, test=texts(40, 2))
    result, logged = (
        callback.result,
        [r["eval_loss"] for r in trainer.state.log_history if "eval_loss" in r],
    )
    assert len(logged) == 3 and result.table["raw"].score == pytest.approx(logged[-1])
    assert trainer.evaluate()["eval_loss"] == result.table[result.name].score <= min(logged)
    trainer.save_model(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_same(snapshot(saved), snapshot(trainer.model))
    ours = trainer.evaluate(texts(40, 2))["eval_loss"]
    callback.restore()
    assert result.minus_raw.mean == pytest.approx(
        ours - trainer.evaluate(texts(40, 2))["eval_loss"]
    )
    assert result.minus_raw.low < result.minus_raw.mean and "test loss" in result.verdict

    again = make(tmp_path, load_best_model_at_end=load_best)
    assert trained(again, str(tmp_path / "checkpoint-8")).result.table == result.table
    assert [path.name for path in tmp_path.glob("*snapshots*")] == ["_snapshots"]


def test_the_trainer_with_lora_and_a_metric_of_its_own(tmp_path):
    model = peft.get_peft_model(gpt(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    trainer = make(tmp_path, model, accuracy, metric_for_best_model="b_accuracy")
    trainer.eval_dataset = {"a": texts(8, 3), "b": texts(24, 1)}
    result = trained(trainer, test=texts(16, 2)).result
    assert trainer.evaluate()["eval_b_accuracy"] == max(row.score for row in result.table.values())
    assert not np.isnan(result.minus_raw.low)
    assert all("lora_" in name for f in tmp_path.glob("_snapshots/*") for name in load_file(f))
