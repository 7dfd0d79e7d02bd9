"""What other libraries store of an average: torch's distributed state, and Lightning."""

import shutil

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import ema
from ema.integrations.lightning import EMACallback
from tests.ema.integrations.test_lightning import Testable, lightning_trainer, loader
from tests.helpers import net


def optimizer_with_averages():
    model = net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, ema.OptimizerEMA(optimizer, model, [0.5, 0.9])


def store(folder):
    """Call it from an empty folder."""
    torch.manual_seed(0)
    model, optimizer, average = optimizer_with_averages()
    for _ in range(3):
        model(torch.randn(8, 4)).square().sum().backward()
        optimizer.step()
    saver = ModelCheckpoint(monitor="loss/ema-0.9", save_weights_only=True)
    trainer = lightning_trainer(".", EMACallback(decay=[0.5, 0.9]), saver, max_epochs=2)
    trainer.fit(Testable(), loader(), loader(21))
    shutil.copy(saver.best_model_path, folder / "lightning.ckpt")
    stored = {
        "optimizer": get_optimizer_state_dict(model, optimizer),
        "average": average.state_dict(),
        "lightning_loss": saver.best_model_score.item(),
    }
    torch.save(stored, folder / "loops.pt")
