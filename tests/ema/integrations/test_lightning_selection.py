"""The weights whose metric was monitored are the ones that are tested and that predict."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

import ema
from ema.integrations.lightning import EMACallback
from tests.ema.integrations.test_lightning import Testable, lightning_trainer, loader
from tests.helpers import assert_same, snapshot

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(folder, *callbacks, **options):
    callback, module = EMACallback(decay=[0.5, 0.9], **options), Testable()
    trainer = lightning_trainer(folder, callback, *callbacks, max_epochs=2)
    trainer.fit(module, loader(), loader(21))
    return trainer, module, callback, {k: v.item() for k, v in trainer.callback_metrics.items()}


def loss_of(trainer, module, path=None):
    """The same from testing and from predicting."""
    (scores,) = trainer.test(module, loader(21), path, verbose=False)
    logits = torch.cat(trainer.predict(module, loader(21), ckpt_path=path))
    predicted = nn.functional.cross_entropy(logits, loader(21).dataset.tensors[1])
    assert predicted.item() == pytest.approx(scores["loss"])
    return pytest.approx(scores["loss"])


@pytest.mark.parametrize("weights_only", [False, True])
def test_each_checkpoint_gives_the_weights_that_it_was_selected_by(tmp_path, weights_only):
    savers = [
        ModelCheckpoint(
            tmp_path / str(n), monitor=metric, mode="max", save_weights_only=weights_only
        )
        for n, metric in enumerate(["loss/ema-0.9", "loss/ema-0.5", "loss"])
    ]
    trainer, module, *_ = fit(tmp_path, *savers)
    kept = [(saver.best_model_path, saver.best_model_score.item()) for saver in savers]
    assert loss_of(trainer, module, "best") == kept[0][1]
    for path, expected in kept:
        assert "epoch=0" in path
        fresh = lightning_trainer(tmp_path, EMACallback())
        assert loss_of(trainer, module, path) == expected
        assert loss_of(trainer, module) == expected
        assert loss_of(fresh, Testable(), path) == expected
        assert_same(snapshot(module), ema.read_checkpoint(path, module).raw)


@pytest.mark.parametrize("kind", [ModelCheckpoint, EarlyStopping])
def test_the_last_step_is_tested_with_the_average_and_trains_on_raw(tmp_path, kind):
    trainer, module, callback, logged = fit(tmp_path, kind(monitor="loss/ema-0.9"))
    raw = snapshot(module)
    assert loss_of(trainer, module) == logged["loss/ema-0.9"]
    assert loss_of(lightning_trainer(tmp_path, callback), module) == logged["loss/ema-0.9"]
    assert trainer.validate(module, loader(21), verbose=False)[0]["loss"] == logged["loss"]
    assert_same(snapshot(module), raw)


def test_the_users_own_choice_wins(tmp_path):
    trainer, module, callback, logged = fit(tmp_path, ModelCheckpoint(monitor="loss/ema-0.9"))
    for apply_to, name, metric in [
        ((), None, "loss"),
        (["test", "predict"], None, "loss/ema-0.9"),
        (None, "ema-0.5", "loss/ema-0.5"),
    ]:
        callback.apply_to, callback.name = apply_to, name
        assert loss_of(trainer, module) == logged[metric]
    callback.name = None
    with callback.average.applied("ema-0.5"):
        assert loss_of(trainer, module) == logged["loss/ema-0.5"]
    callback.average.copy_to(name="ema-0.5")
    assert loss_of(trainer, module) == logged["loss/ema-0.5"]
    assert loss_of(trainer, module, "best") == logged["loss/ema-0.9"]


def test_a_call_keeps_the_selection_and_other_weights_end_it_with_a_warning(tmp_path):
    trainer, module, _, logged = fit(tmp_path, ModelCheckpoint(monitor="loss/ema-0.9"))
    raw = snapshot(module)
    module.model.train()(torch.randn(8, 4))  # which moves BatchNorm's statistics
    assert loss_of(trainer, module) == logged["loss/ema-0.9"]
    module.load_state_dict(raw)
    module.model[-1].bias.data += 1  # which changes no probability
    with pytest.warns(UserWarning, match="used as it is, and not ema-0.9"):
        assert loss_of(trainer, module) == logged["loss"]


def test_without_a_monitor_raw_stays(tmp_path):
    trainer, module, _, logged = fit(tmp_path, name="ema-0.9")
    assert loss_of(trainer, module, "best") == logged["loss"]


@pytest.mark.parametrize(("monitor", "metric"), [("loss", "loss/ema-0.9"), ("step", "loss")])
def test_validating_the_average_alone_selects_it(tmp_path, monitor, metric):
    expected = fit(tmp_path / "both")[3][metric]
    saver = ModelCheckpoint(tmp_path, monitor=monitor, mode="min" if monitor == "loss" else "max")
    trainer, module, *_ = fit(tmp_path, saver, apply_to="validate", name="ema-0.9")
    assert loss_of(trainer, module) == expected
    fresh = lightning_trainer(tmp_path, EMACallback())
    assert loss_of(fresh, Testable(), saver.best_model_path) == expected


def test_a_checkpoint_that_records_no_selection_goes_by_the_trainers(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="loss/ema-0.9")
    trainer, module, _, logged = fit(tmp_path, saver)
    checkpoint = torch.load(saver.best_model_path)
    assert checkpoint.pop("ema_selected_by") == "loss/ema-0.9"
    torch.save(checkpoint, tmp_path / "older.ckpt")
    assert loss_of(trainer, module, tmp_path / "older.ckpt") == logged["loss/ema-0.9"]
    del checkpoint["callbacks"]
    torch.save(checkpoint, tmp_path / "plain.ckpt")
    assert loss_of(trainer, module, tmp_path / "plain.ckpt") == logged["loss"]


def test_raw_weights_from_load_from_checkpoint_are_not_tested_in_silence(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="loss/ema-0.9")
    trainer, _, callback, logged = fit(tmp_path, saver)
    loaded = Testable.load_from_checkpoint(saver.best_model_path)
    with pytest.raises(RuntimeError, match="give a ckpt_path"):
        trainer.test(loaded, loader(21))
    callback.apply_to = ()
    assert loss_of(trainer, loaded) == logged["loss"]


@pytest.mark.slow
def test_averages_that_stayed_in_spawned_processes_come_from_the_checkpoint(tmp_path):
    saver, module = ModelCheckpoint(tmp_path, monitor="loss/ema-0.9"), Testable()
    options = {"max_epochs": 1, "strategy": "ddp_spawn", "devices": 1}
    trainer = lightning_trainer(tmp_path, EMACallback(decay=0.9), saver, **options)
    trainer.fit(module, loader(), loader(21))
    expected = trainer.callback_metrics["loss/ema-0.9"].item()
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="give a ckpt_path"):
        trainer.test(module, loader(21))
    (scores,) = trainer.test(module, loader(21), "best", verbose=False)
    assert scores["loss"] == pytest.approx(expected)


def test_weights_that_the_user_loads_after_fitting_are_tested_as_they_are(tmp_path):
    trainer, module, _, logged = fit(tmp_path, ModelCheckpoint(monitor="loss/ema-0.9"))
    other = Testable()
    module.load_state_dict(other.state_dict())
    assert loss_of(trainer, module) == loss_of(lightning_trainer(tmp_path), other).expected
    for path in ("best", None):
        assert loss_of(trainer, module, path) == logged["loss/ema-0.9"]
