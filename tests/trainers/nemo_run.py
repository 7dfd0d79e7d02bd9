"""NeMo's experiment manager with its EMA callback, on a tiny ModelPT."""

import sys
from copy import deepcopy
from unittest import mock

import torch
from torch import nn


def model_class():
    from lightning.pytorch import Callback

    class Silent(Callback):
        def update_config(self, *args, **kwargs):
            pass

    # NeMo imports its telemetry package unconditionally; this run goes without.
    sys.modules["nemo.lightning.one_logger_callback"] = mock.Mock(OneLoggerNeMoCallback=Silent)
    from nemo.core import ModelPT

    class Model(ModelPT):
        def __init__(self, cfg, trainer=None):
            super().__init__(cfg, trainer)
            self.net = nn.Sequential(nn.Linear(3, cfg.width), nn.BatchNorm1d(cfg.width))

        def training_step(self, batch):
            return (self.net(batch) - 1).square().mean()

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def setup_training_data(self, config):
            pass

        def setup_validation_data(self, config):
            pass

        @classmethod
        def list_available_models(cls):
            return []

    return Model


def write(folder):
    model_type = model_class()
    import lightning.pytorch as lightning
    import nemo
    from nemo.utils.exp_manager import exp_manager
    from omegaconf import OmegaConf

    weights = {}

    class Record(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *args):
            weights[trainer.current_epoch] = trainer.global_step, deepcopy(model.state_dict())

    trainer = lightning.Trainer(
        max_epochs=3,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        callbacks=[Record()],
    )
    settings = {
        "explicit_log_dir": str(folder),
        "name": "tiny",
        "create_tensorboard_logger": False,
        "ema": {"enable": True, "decay": 0.9},
    }
    exp_manager(trainer, settings)
    cfg = OmegaConf.create({"width": 4, "optim": {"name": "adam", "lr": 0.05}})
    data = torch.utils.data.DataLoader(torch.randn(16, 3), batch_size=4)
    # Keeps the user's name out of the .nemo archive.
    with mock.patch("tarfile.pwd", None), mock.patch("tarfile.grp", None):
        trainer.fit(model_type(cfg, trainer), data, data)
    for log in [*folder.glob("*.log"), *folder.glob("*.txt")]:
        log.unlink()
    saves = []
    for epoch, (step, state) in weights.items():
        (path,) = folder.glob(f"checkpoints/*epoch={epoch}.ckpt")
        saves.append((path.relative_to(folder), step, epoch, state))
    return {"version": nemo.__version__}, saves


def load(path):
    """Takes a .ckpt file: `restore_from` opens a .nemo archive only for NeMo's own classes."""
    return model_class().load_from_checkpoint(path).state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
