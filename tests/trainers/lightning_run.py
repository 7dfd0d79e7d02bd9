"""Lightning, with one callback saving at epoch ends and another at steps."""

from copy import deepcopy

import torch
from torch import nn


def model_class():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))

        def training_step(self, batch):
            return (self.net(batch) - 1).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

    return Model


def write(folder):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    weights = {}

    class Record(lightning.Callback):
        def on_train_batch_end(self, trainer, model, *args):
            weights[trainer.global_step] = deepcopy(model.state_dict())

    # Step 12 also ends an epoch, so both callbacks save it and one file is named -v1.
    callbacks = [
        Record(),
        ModelCheckpoint(folder, save_top_k=-1, save_last=True),
        ModelCheckpoint(folder, save_top_k=-1, every_n_train_steps=6),
    ]
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=callbacks)
    trainer.fit(model_class()(4), torch.utils.data.DataLoader(torch.randn(16, 3), batch_size=4))
    saves = [
        (f"epoch={epoch}-step={step}.ckpt", step, epoch, weights[step])
        for epoch, step in [(0, 4), (1, 6), (1, 8), (2, 12)]
    ]
    return {"version": lightning.__version__}, saves


def load(path):
    return model_class().load_from_checkpoint(path).state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
