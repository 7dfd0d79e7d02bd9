"""Lightning's callback under DeepSpeed."""

import pytest
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn

from tests.ema.integrations import test_lightning as lightning
from tests.ema.sharded.zero import ClosedForm, config, masters
from tests.helpers import assert_same


class OnCpu(DeepSpeedStrategy):
    """Lightning insists on GPUs for DeepSpeed, though nothing else in the strategy needs one."""

    setup_environment = DDPStrategy.setup_environment

    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()


class Module(lightning.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 2))

    def test_step(self, batch):
        self.log("loss", self.training_step(batch))


class Recording(Callback):
    def on_train_start(self, trainer, module):
        self.closed = ClosedForm(module)

    def on_train_batch_end(self, trainer, *_):
        if trainer.model.was_step_applied():
            self.closed.record()


def make(folder, stage, half, *callbacks):
    settings = config(stage, half, zero_allow_untested_optimizer=True)
    options = {"strategy": OnCpu(config=settings), "devices": 2, "max_epochs": 3}
    options["precision"] = "bf16-true" if half else "32-true"
    return lightning.lightning_trainer(folder, *callbacks, **options)


def fit(trainer, start=None):
    trainer.fit(module := Module(), lightning.loader(64), lightning.loader(16), ckpt_path=start)
    return module


def check_averages_validation_resume_and_test(root):
    cases = [(1, False, "state_dict"), (2, True, "optimizer_state"), (2, True, "state_dict")]
    for stage, half, strategy in [*cases, (3, False, "optimizer_state"), (3, True, "state_dict")]:
        folder, recording = root / f"{stage}-{strategy}", Recording()
        callback = lightning.EMACallback(strategy, decay=[0.9, 0])
        saver = ModelCheckpoint(folder, "{epoch}", monitor="loss/ema-0.9", save_top_k=-1)
        module = fit(trainer := make(folder, stage, half, callback, saver, recording))
        assert callback.average.step == 6
        recording.closed.check(average := callback.average.weights(), 0.9)
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        assert logged["loss/ema-0"] == logged["loss"] != logged["loss/ema-0.9"]
        later = make(folder, stage, half, lightning.EMACallback(strategy))
        last = folder / "epoch=2.ckpt"
        tests = [(trainer, module, None), (trainer, module, last), (later, Module(), last)]
        # Under ZeRO-3, Lightning itself cannot load a checkpoint in order to test it.
        for tester, tested, path in tests[:1] if stage == 3 else tests:
            (scores,) = tester.test(tested, lightning.loader(16), path, verbose=False)
            assert scores["loss"] == pytest.approx(logged["loss/ema-0.9"])

        resumed = lightning.EMACallback(strategy, decay=[0.9, 0])
        fit(make(folder / "resumed", stage, half, resumed), folder / "epoch=0.ckpt")
        assert_same(resumed.average.weights(), average)


def check_auto(root):
    for stage in (2, 3):
        folder, results = root / str(stage), []
        for start in (None, folder / "epoch=1.ckpt"):
            callback = lightning.EMACallback(decay="auto", snapshot_every=2)
            saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
            results.append(masters(fit(make(folder, stage, False, callback, saver), start)))
            assert len(callback.result.table) > 3
        torch.testing.assert_close(*results)
