import copy

import lightning
import pytest
import torch
import torchmetrics
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ema
from ema.integrations import lightning as for_lightning
from ema.integrations import transformers as for_transformers
from tests.helpers import assert_same, net, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ["ema-0.5", "ema-0.9"]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.accuracy = net(), torchmetrics.Accuracy("multiclass", num_classes=2)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch, index, dataloader_idx=0):
        self.accuracy(self.model(batch[0]), batch[1])
        self.log_dict({"loss": self.training_step(batch)})
        self.log("accuracy", self.accuracy, add_dataloader_idx=True)
        self.log("count", float(len(batch[0])), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def loader(count=50):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=8)


def lightning_trainer(folder, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"accelerator": "cpu", "default_root_dir": folder, "accumulate_grad_batches": 2}
    return lightning.Trainer(callbacks=list(callbacks), **quiet, **options)


@pytest.mark.parametrize("strategy", ["state_dict", "optimizer_state"])
def test_lightning_logs_every_average_and_resumes(tmp_path, strategy):
    def fit(epochs, start=None):
        callback = for_lightning.EMACallback(strategy, decay=[0.5, 0.9])
        saver = ModelCheckpoint(tmp_path / str(epochs), monitor="loss/ema-0.9", save_last=True)
        trainer, module = lightning_trainer(tmp_path, callback, saver, max_epochs=epochs), Module()
        trainer.fit(module, loader(), loader(21), ckpt_path=start)
        return trainer, module, callback

    trainer, module, callback = fit(4)
    logged = dict(trainer.callback_metrics)
    assert callback.average.step == trainer.global_step == 16
    for name in [None, *NAMES]:
        plain = Module()
        plain.load_state_dict(callback.average.weights(name) if name else module.state_dict())
        (expected,) = lightning_trainer(tmp_path).validate(plain, loader(21), verbose=False)
        for metric, value in expected.items():
            assert logged[f"{metric}/{name}" if name else metric] == pytest.approx(value, rel=1e-5)

    last = fit(2)[0].checkpoint_callback.last_model_path
    trainer, _, resumed = fit(4, last)
    assert_same(resumed.average.state_dict(), callback.average.state_dict())

    trainer.save_checkpoint(tmp_path / "end.ckpt")
    later = lightning_trainer(tmp_path, for_lightning.EMACallback(strategy))
    (scores,) = later.validate(Module(), loader(21), tmp_path / "end.ckpt", verbose=False)
    assert scores["loss/ema-0.9"] == pytest.approx(logged["loss/ema-0.9"].item())
    found = ema.read_checkpoint(tmp_path / "end.ckpt", Module())
    assert_same([found.weights, found.raw], [callback.average.weights(), snapshot(module)])


def test_lightning_with_two_loaders_leaves_training_alone(tmp_path):
    modules = Module(), Module()
    lightning_trainer(tmp_path, max_epochs=2).fit(modules[0], loader(), [loader(9), loader(21)])
    trainer = lightning_trainer(tmp_path, for_lightning.EMACallback(decay=0), max_epochs=2)
    trainer.fit(modules[1], loader(), [loader(9), loader(21)])
    assert_same(*map(snapshot, modules))
    for key in ("loss/dataloader_idx_0", "loss/dataloader_idx_1"):
        assert trainer.callback_metrics[f"{key}/ema-0"] == pytest.approx(
            trainer.callback_metrics[key]
        )


def test_a_file_of_lightnings_own_averaging(tmp_path):
    module, averaging = Module(), WeightAveraging()
    trainer = lightning_trainer(tmp_path, averaging, max_epochs=1)
    trainer.fit(module, loader())
    found = ema.read_checkpoint(trainer.checkpoint_callback.best_model_path, net())
    assert (found.format, found.step) == ("lightning", 4)
    assert_same(found.weights, snapshot(module.model))  # Lightning ends with the average
    assert not torch.equal(found.raw["0.weight"], found.weights["0.weight"])


@pytest.mark.parametrize("strategy", ["state_dict", "optimizer_state"])
def test_transformers_logs_every_average_resumes_and_saves(tmp_path, strategy):
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    start = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (32, 8))]

    def make(model, folder):
        arguments = transformers.TrainingArguments(
            tmp_path / folder, max_steps=8, eval_strategy="steps", eval_steps=4, save_steps=4,
            learning_rate=0.05, per_device_train_batch_size=4, gradient_accumulation_steps=2,
            metric_for_best_model="eval_loss/ema-0.9", greater_is_better=False,
            use_cpu=True, report_to=[], disable_tqdm=True,
        )  # fmt: skip
        return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:9])

    def train(checkpoint=None):
        trainer = make(copy.deepcopy(start), "run")
        trainer.add_callback(
            callback := for_transformers.EMACallback(trainer, strategy, decay=[0.5, 0.9])
        )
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
            logged[f"eval_loss/{name}"]
        )
    _, resumed = train(str(tmp_path / "run/checkpoint-4"))
    assert_same(resumed.average.state_dict(), callback.average.state_dict())
    (tmp_path / "run/checkpoint-4/ema.pt").unlink()
    with pytest.raises(FileNotFoundError, match="cannot resume"):
        train(str(tmp_path / "run/checkpoint-4"))
