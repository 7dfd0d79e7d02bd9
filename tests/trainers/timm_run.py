"""timm's CheckpointSaver with an EMA, called as timm's training script calls it."""

from argparse import Namespace
from copy import deepcopy

import torch
from torch import nn


def build():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))


def write(folder):
    import timm
    from timm.utils import CheckpointSaver, ModelEmaV3

    model = build()
    ema = ModelEmaV3(model, decay=0.9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    args = Namespace(model="tiny", seed=42, model_ema=True)
    saver = CheckpointSaver(model, optimizer, args, ema, checkpoint_dir=str(folder))
    saves, step = [], 0
    for epoch, accuracy in enumerate([50.0, 70.0, 60.0]):
        for _ in range(4):
            optimizer.zero_grad()
            (model(torch.randn(4, 3, 1, 1)) - 1).square().mean().backward()
            optimizer.step()
            step += 1
            ema.update(model, step=step)
        saver.save_checkpoint(epoch, metric=accuracy)
        saves.append((f"checkpoint-{epoch}.pth.tar", step, epoch, deepcopy(model.state_dict())))
    return {"version": timm.__version__}, saves


def load(path):
    from timm.models import load_checkpoint

    model = build()
    load_checkpoint(model, str(path))
    return model.state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
