import copy
import pickle
import random

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    ModelCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ema
from ema.integrations.lightning import EMACallback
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


def loader(count=50, **options):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=8, **options)


def lightning_trainer(folder, *callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"accelerator": "cpu", "default_root_dir": folder, "accumulate_grad_batches": 2}
    return lightning.Trainer(callbacks=list(callbacks), **quiet | usual | options)


@pytest.mark.parametrize("strategy", ["state_dict", "optimizer_state"])
def test_lightning_logs_every_average_and_resumes(tmp_path, strategy):
    def fit(epochs, start=None):
        callback = EMACallback(strategy, decay=[0.5, 0.9])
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
    later = lightning_trainer(tmp_path, EMACallback(strategy))
    (scores,) = later.validate(Module(), loader(21), tmp_path / "end.ckpt", verbose=False)
    assert scores["loss/ema-0.9"] == pytest.approx(logged["loss/ema-0.9"].item())
    found = ema.read_checkpoint(tmp_path / "end.ckpt", Module())
    assert_same([found.weights, found.raw], [callback.average.weights(), snapshot(module)])


def test_lightning_with_two_loaders_leaves_training_alone(tmp_path):
    modules = Module(), Module()
    lightning_trainer(tmp_path, max_epochs=2).fit(modules[0], loader(), [loader(9), loader(21)])
    trainer = lightning_trainer(tmp_path, EMACallback(decay=0), max_epochs=2)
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


class Stateful(Module):
    """Keeps in itself all that real modules do, and draws random numbers everywhere."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.model[1] = False, nn.Dropout()
        self.worst, self.lowest, self.outputs, self.history = torchmetrics.MaxMetric(), 9.0, [], []
        self.counts = {"steps": 0, "highest": 0.0}
        self.register_buffer("least", torch.tensor(9.0))
        self.register_buffer("batches", torch.zeros(()), persistent=False)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1)
        return [optimizer], [plateau]

    def training_step(self, batch):
        self.counts["steps"] += 1
        self.optimizers().zero_grad()
        inputs = nn.functional.dropout(batch[0], 0.2) + 0.1 * random.random()
        self.manual_backward(nn.functional.cross_entropy(self.model(inputs), batch[1]))
        self.optimizers().step()

    def on_validation_start(self):
        self.cache = self.model[0].weight.norm()

    def validation_step(self, batch):
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.batches += 1
        self.outputs.append(loss)
        self.accuracy(self.model(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log_dict({"accuracy": self.accuracy, "noise": torch.rand(()) + random.random()})
        self.log("count", float(len(batch[0])), reduce_fx="sum", logger=False)

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            loss = self.trainer.callback_metrics["loss"]
            self.lowest = min(self.lowest, loss.item())
            self.worst(loss)
            first = next(iter(self.counts))
            self.counts[first] = self.counts.pop(first)
            self.trainer.callbacks[0].notes.append(loss.item())
            self.least.clamp_(max=loss)
            self.counts["highest"] = max(self.counts["highest"], loss.item())
            self.log_dict({"least": self.least.clone(), "highest": self.counts["highest"]})
            self.history.append(loss.item())
            self.log_dict({"worst": self.worst.compute(), "lowest": self.lowest})
            self.log_dict({"cache": self.cache, "outputs": float(len(self.outputs))})
            if self.trainer.state.fn == "fit":
                self.lr_schedulers().step(loss)

    def on_validation_end(self):
        self.outputs.clear()
        del self.cache


class Rows(CSVLogger):
    def log_metrics(self, metrics, step=None):
        vars(self).setdefault("rows", []).append(metrics | {"step": step})


class Watcher(lightning.Callback):
    def __init__(self):
        self.seen, self.notes = [], []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.seen.append({key: value.item() for key, value in trainer.callback_metrics.items()})


def fit_stateful(folder, callbacks, loading, **options):
    module, watcher, logger = Stateful(), Watcher(), Rows(folder)
    random.seed(0)
    if loading.get("shuffle"):
        loading = loading | {"generator": torch.Generator().manual_seed(0)}
    options |= {"max_epochs": 3, "accumulate_grad_batches": 1, "logger": logger}
    trainer = lightning_trainer(folder, watcher, *callbacks, enable_checkpointing=False, **options)
    train = loader(52, shuffle=True, generator=loading.get("generator"))
    trainer.fit(module, train, loader(21, **loading))

    def raw(rows):
        return [{key: value for key, value in row.items() if "/ema" not in key} for row in rows]

    trace = {
        "weights": snapshot(module),
        "kept": [module.history, module.lowest, module.batches, module.worst.compute()],
        "elsewhere": [list(module.counts), watcher.notes],
        "optimizer": trainer.optimizers[0].state_dict(),
        "loops": trainer.fit_loop.state_dict(),
        "metrics": raw(watcher.seen),
        "rows": raw(getattr(logger, "rows", [])),
    }
    return trace, watcher.seen


def check_no_trace_and_own_scores(folder, loading, **options):
    callback = EMACallback(decay=[0, 0.5, 0.9])
    without, _ = fit_stateful(folder, [], loading, **options)
    trace, seen = fit_stateful(folder, [callback], loading, **options)
    assert_same(trace, without)
    for count, (row, raw) in enumerate(zip(seen, without["metrics"], strict=True), 1):
        assert {key: row[f"{key}/ema-0"] for key in raw} == pytest.approx(raw)
        for name in NAMES:
            losses = [earlier[f"loss/{name}"] for earlier in seen[:count]]
            assert row[f"lowest/{name}"] == row[f"least/{name}"] == min(losses)
            assert row[f"worst/{name}"] == row[f"highest/{name}"] == max(losses)
    for name in NAMES:
        plain = Stateful()
        plain.load_state_dict(callback.average.weights(name))
        other = lightning_trainer(folder, Watcher(), **options | {"accumulate_grad_batches": 1})
        other.validate(plain, loader(21), verbose=False)
        for key in ("loss", "accuracy", "cache", "count", "outputs"):
            assert seen[-1][f"{key}/{name}"] == pytest.approx(other.callback_metrics[key].item())


@pytest.mark.parametrize(
    ("loading", "options"),
    [
        ({}, {"val_check_interval": 0.15, "enable_progress_bar": True}),
        ({"shuffle": True}, {"reload_dataloaders_every_n_epochs": 1}),
        ({"num_workers": 1, "persistent_workers": True}, {"num_sanity_val_steps": 0}),
    ],
)
def test_each_average_gets_its_own_scores_and_leaves_no_trace(tmp_path, loading, options):
    check_no_trace_and_own_scores(tmp_path, loading, **options)


class Testable(Module):
    __test__ = False
    test_step = Module.validation_step

    def predict_step(self, batch):
        return self.model(batch[0])


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("strategy", ["state_dict", "optimizer_state"])
def test_a_checkpoints_average_tests_and_predicts(tmp_path, strategy, weights_only):
    def using():
        return EMACallback(strategy, decay=[0.5, 0.9], apply_to=["test", "predict"], name="ema-0.9")

    saver = ModelCheckpoint(tmp_path, monitor="loss/ema-0.9", mode="max")  # an early one
    saver.save_weights_only = weights_only
    fitted = lightning_trainer(tmp_path, using(), saver, max_epochs=3)
    fitted.fit(module := Testable(), loader(), loader(21))
    best, expected = saver.best_model_path, saver.best_model_score.item()
    assert "epoch=0" in best
    fresh = lightning_trainer(tmp_path, using())
    for trainer, each in ((fitted, module), (fitted, Testable()), (fresh, Testable())):
        (scores,) = trainer.test(each, loader(21), best, verbose=False)
        assert scores["loss"] == pytest.approx(expected)
        logits = torch.cat(trainer.predict(each, loader(21), ckpt_path=best))
        loss = nn.functional.cross_entropy(logits, loader(21).dataset.tensors[1])
        assert loss.item() == pytest.approx(expected)
        assert_same(snapshot(each), ema.read_checkpoint(best, each).raw)


def test_an_average_of_other_weights_is_never_used(tmp_path):
    plain = lightning_trainer(tmp_path, max_epochs=1)
    plain.fit(Testable(), loader())
    without = plain.checkpoint_callback.best_model_path
    callback = EMACallback(apply_to="test")
    trainer = lightning_trainer(tmp_path, callback, max_epochs=2)
    trainer.fit(module := Testable(), loader())
    state, best = callback.average.state_dict(), trainer.checkpoint_callback.best_model_path
    for arguments in ((Testable(), loader()), (module, loader(), without)):
        with pytest.raises(RuntimeError, match="no average to test with"):
            trainer.test(*arguments)
    assert not callback.state_dict()
    assert_same(callback.average.state_dict()["averages"], state["averages"])
    trainer.test(module, loader(), best)
    with pytest.raises(RuntimeError, match="apply_to='test'"), callback.average.applied():
        trainer.test(module, loader(), best)
    assert_same(callback.average.state_dict()["averages"], state["averages"])
    with pytest.warns(UserWarning, match="holds no averages"):
        lightning_trainer(tmp_path, callback, max_epochs=2).fit(module, loader(), ckpt_path=without)
    assert callback.average.step == 4
    lightning_trainer(tmp_path, callback, max_epochs=1).fit(Testable(), loader())
    assert callback.average.step == 4
    with pytest.raises(ValueError, match="apply_to has 'val'"):
        EMACallback(apply_to="val")


def test_validating_the_average_alone(tmp_path):
    class Saving(lightning.Callback):
        def on_validation_epoch_end(self, trainer, module):
            trainer.save_checkpoint(tmp_path / "early.ckpt")

    class Copying(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = copy.deepcopy(checkpoint["state_dict"])

    runs = []
    for apply_to in ((), "validate"):
        callback = EMACallback(decay=0.9, apply_to=apply_to)
        saver = ModelCheckpoint(tmp_path / str(len(runs)), save_on_train_epoch_end=False)
        trainer = lightning_trainer(tmp_path, Saving(), callback, saver, max_epochs=2)
        trainer.fit(module := Copying(), loader(), loader(21))
        for path in (saver.best_model_path, tmp_path / "early.ckpt"):
            found = ema.read_checkpoint(path, module)
            assert_same([found.raw, found.weights], [snapshot(module), callback.average.weights()])
        runs.append((trainer.callback_metrics, snapshot(module)))
    (both, first), (alone, second) = runs
    assert_same(first, second)
    assert_same(alone, {key: both[f"{key}/ema-0.9"] for key in ("loss", "accuracy", "count")})


def test_early_stopping_on_an_average_and_an_error_in_its_pass(tmp_path):
    stopping = EarlyStopping("loss/ema-0.9", mode="max", patience=1, check_on_train_epoch_end=False)
    trainer = lightning_trainer(tmp_path, stopping, EMACallback(decay=0.9), max_epochs=9)
    trainer.fit(module := Module(), loader(), loader(21))
    assert stopping.stopped_epoch == 1
    for other in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
        (scores,) = other.validate(other.lightning_module, loader(21), verbose=False)
        assert scores["loss/ema-0.9"] == trainer.callback_metrics["loss/ema-0.9"]
    before, callbacks = snapshot(module), list(trainer.callbacks)
    module.on_validation_epoch_end = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.validate(module, loader(21))
    assert_same(snapshot(module), before)
    assert trainer.callbacks == callbacks


def test_a_module_that_saves_checkpoints_saves_only_raw_weights(tmp_path):
    class Saving(Module):
        def on_validation_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / f"{len(list(tmp_path.glob('*.ckpt')))}.ckpt")

    trainer = lightning_trainer(tmp_path, EMACallback(), max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(module := Saving(), loader(), loader(21))
    (file,) = tmp_path.glob("*.ckpt")
    assert_same(ema.read_checkpoint(file, module).raw, snapshot(module))


def test_hooks_may_read_other_callbacks_and_the_averages_metrics(tmp_path):
    class Reading(Module):
        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                self.seen = self.trainer.callback_metrics["loss/ema-0.9"]
                assert self.trainer.checkpoint_callback.dirpath

    class OwnSetup(EMACallback):
        def setup(self, trainer, pl_module, stage):
            pass

    trainer = lightning_trainer(tmp_path, OwnSetup(decay=[0.5, 0.9]), max_epochs=1)
    trainer.fit(module := Reading(), loader(), loader(21))
    assert module.seen == trainer.callback_metrics["loss/ema-0.9"]
    assert len(trainer.callback_metrics) == 9
    assert ema.read_checkpoint(trainer.checkpoint_callback.best_model_path, module).step == 4
    trainer.callbacks.pop(0)
    trainer.save_checkpoint(tmp_path / "without.ckpt", weights_only=True)
    assert ema.read_checkpoint(tmp_path / "without.ckpt", module).format == "plain"


def test_a_callback_that_the_first_release_pickled(tmp_path):
    old = object.__new__(EMACallback)
    vars(old).update(_strategy="state_dict", _options={"decay": 0.9}, _follower=None, _scores={})
    old._loaded = ema.StateDictEMA(module := Module(), 0.9).state_dict() | {"step": 5}
    callback = pickle.loads(pickle.dumps(old))
    lightning_trainer(tmp_path, callback, max_epochs=1).fit(module, loader(), loader(21))
    assert callback.average.step == 9


def test_it_takes_over_from_lightnings_own_averaging(tmp_path):
    trainer = lightning_trainer(tmp_path, EMAWeightAveraging(decay=0.9), max_epochs=1)
    trainer.fit(Module(), loader())
    found = ema.read_checkpoint(path := trainer.checkpoint_callback.best_model_path, Module())
    seen = []

    class Starting(Module):
        def on_train_start(self):
            seen.extend([snapshot(self), callback.average.weights(), callback.average.step])

    callback = EMACallback(decay=0.9)
    lightning_trainer(tmp_path, callback, max_epochs=2).fit(Starting(), loader(), ckpt_path=path)
    assert_same(seen, [found.raw, found.weights, found.step])


def test_the_callbacks_average_as_a_teacher_resumes(tmp_path):
    class Student(Module):
        def on_train_start(self):
            self.teacher = self.callback.average.view()

        def training_step(self, batch):
            loss = super().training_step(batch)
            if self.training:
                loss = loss + (self.model(batch[0]) - self.teacher.model(batch[0])).square().mean()
            return loss

    def fit(epochs, path=None):
        module = Student()
        module.callback = EMACallback(decay=0.9)
        trainer = lightning_trainer(tmp_path / str(epochs), module.callback, max_epochs=epochs)
        trainer.fit(module, loader(), loader(21), ckpt_path=path)
        return snapshot(module), trainer.checkpoint_callback.best_model_path

    assert_same(fit(3, fit(1)[1])[0], fit(3)[0])


def test_testing_inside_applied(tmp_path):
    trainer = lightning_trainer(tmp_path, callback := EMACallback(decay=0.9), max_epochs=1)
    trainer.fit(module := Testable(), loader(), loader(21))
    expected = trainer.callback_metrics["loss/ema-0.9"].item()
    with callback.average.applied():
        (scores,) = trainer.test(module, loader(21), verbose=False)
    assert scores["loss"] == expected
