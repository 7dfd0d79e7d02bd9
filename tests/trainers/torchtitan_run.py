"""torchtitan's CheckpointManager with an EMA, called as its trainer calls it, in one process."""

import tempfile
from contextlib import chdir
from copy import deepcopy
from importlib.metadata import version

import torch
from torch import nn

STEPS = 12


class Progress:
    """Stands for the trainer, which needs an accelerator and stores these two counts."""

    step = 0

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": 4 * self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def build(folder, **settings):
    from torchtitan.components import optim
    from torchtitan.components.checkpointer.dcp import CheckpointManager

    layers = {"tok_embeddings": nn.Embedding(8, 4), "norm": nn.RMSNorm(4)}
    model = nn.Sequential()
    for name, layer in {**layers, "output": nn.Linear(4, 8, bias=False)}.items():
        model.add_module(name, layer)
    adam = optim.AdamW.Config(pattern=".*", lr=0.05)
    optimizers = optim.OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedule = optim.LRSchedulersContainer.Config(warmup_steps=1)
    schedulers = schedule.build(optimizers=optimizers, training_steps=STEPS)
    ema = optim.EMA.Config(decays=[0.9]).build(model_parts=[model])
    progress = Progress()
    # Removing old checkpoints would need a process group.
    manager = CheckpointManager.Config(interval=4, keep_latest_k=0, **settings).build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=ema,
        extra_states={"train_state": progress},
        sd_adapter=None,
        base_folder=folder,
    )
    return model, optimizers, schedulers, ema, progress, manager


def write(folder):
    model, optimizers, schedulers, ema, progress, manager = build(".")
    saves = []
    with chdir(folder):
        for step in range(1, STEPS + 1):
            tokens = torch.randint(8, (4,))
            optimizers.zero_grad()
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizers.step()
            schedulers.step()
            ema.step(step)
            progress.step = step
            if manager.save(step, last_step=step == STEPS):
                saves.append((f"checkpoint/step-{step}", step, None, deepcopy(model.state_dict())))
    return {"version": version("torchtitan")}, saves


def load(path):
    with tempfile.TemporaryDirectory() as empty:
        model, *_, manager = build(empty, initial_load_path=str(path))
        assert manager.load()
    return model.state_dict()


if __name__ == "__main__":
    from common import main

    main(write, load)
