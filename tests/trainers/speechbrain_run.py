"""A SpeechBrain Brain that saves after each epoch, as the recipes do."""

from copy import deepcopy
from functools import partial

import torch
from torch import nn


def build(folder):
    import speechbrain
    from speechbrain.utils.checkpoints import Checkpointer
    from speechbrain.utils.epoch_loop import EpochCounter

    class Brain(speechbrain.Brain):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0])

        def compute_objectives(self, predictions, batch, stage):
            return (predictions - 1).square().mean()

        def on_stage_end(self, stage, loss, epoch):
            path = self.checkpointer.save_checkpoint(meta={"loss": loss}).path
            self.saves.append((path.name, self.optimizer_step, epoch, deepcopy(model.state_dict())))

    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    counter = EpochCounter(3)
    brain = Brain(
        {"model": model},
        partial(torch.optim.Adam, lr=0.05),
        run_opts={"device": "cpu"},
        checkpointer=Checkpointer(folder, {"model": model, "counter": counter}),
    )
    brain.saves = []
    return brain, counter


def write(folder):
    import speechbrain

    brain, counter = build(folder)
    data = torch.utils.data.TensorDataset(torch.randn(16, 3))
    brain.fit(counter, data, train_loader_kwargs={"batch_size": 4})
    return {"version": speechbrain.__version__}, brain.saves


def load(path):
    """As `Brain.evaluate` does, which sees only folders named CKPT* that hold CKPT.yaml."""
    brain, _ = build(path.parent)
    found = brain.checkpointer.recover_if_possible(ckpt_predicate=lambda one: one.path == path)
    if found is None:
        raise FileNotFoundError(f"SpeechBrain does not take {path} for a checkpoint")
    return brain.modules.model.state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
