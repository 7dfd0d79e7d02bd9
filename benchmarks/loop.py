"""Steps per second on the default task: the trainer, a hand-written loop, and Lightning.

All three train the same model on the same ready-made batches, and validate every 100 steps. The
trainer also logs, guards against non-finite steps, checkpoints and draws its report; the others
do not. Imports and loading the data are not timed.
"""

import contextlib
import io
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning
import torch
from hydra import compose, initialize_config_dir
from lightning.pytorch.callbacks import WeightAveraging
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from benchmarks.timing import medians, print_header, print_row
from tasks import Context
from tasks.classification import Classification
from tasks.models.vision import cnn
from trainer.config.paths import BUILT_IN
from trainer.config.schema import from_hydra
from trainer.store.run import Run
from trainer.train import lifecycle

STEPS, EVAL_EVERY = 3000, 100


def ours() -> None:
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        config = from_hydra(
            compose("config", ["ema=warmup", "train.device=cpu"]), {"ema": "warmup"}
        )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        lifecycle.execute(
            Run(Path(folder)), config, {"overrides": [], "choices": {}, "folders": ["."]}
        )


def digits() -> tuple[nn.Module, Iterator[Any], tuple[Tensor, Tensor]]:
    task, model = Classification("digits", augment=True, shift=1), cnn((1, 8, 8), 10)
    task.setup(model, Context(torch.device("cpu"), seed=0, batch_size=32))
    return model, task.batches(), task.prepare(task.splits["val"].tensors, None)


def by_hand() -> None:
    model, batches, (images, labels) = digits()
    optimizer, average = torch.optim.AdamW(model.parameters(), 3e-3), ModelEmaV3(model, 0.999)
    for step in range(1, STEPS + 1):
        inputs, targets = next(batches)
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.update(model, step)
        if step % EVAL_EVERY == 0:
            with torch.no_grad():
                for candidate in (model.eval(), average.module):
                    nn.functional.cross_entropy(candidate(images), labels).item()
            model.train()


class Module(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: Any) -> Tensor:
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch: Any) -> None:
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def with_lightning() -> None:
    model, batches, validation = digits()
    lightning.Trainer(
        accelerator="cpu",
        max_steps=STEPS,
        val_check_interval=EVAL_EVERY,
        callbacks=[WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.999))],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(model), batches, torch.utils.data.DataLoader([validation], batch_size=None))  # type: ignore[arg-type]


def show_help() -> None:
    subprocess.run([sys.executable, "-m", "trainer", "--help"], check=True, capture_output=True)


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    loops = {"trainer": ours, "by hand, with timm's EMA": by_hand, "Lightning": with_lightning}
    times = medians(loops, rounds=5, warmup=1)
    print_header("default task", "steps per second", "trainer's speed, relative")
    for name, seconds in times.items():
        print_row(name, f"{STEPS / seconds:.0f}", f"{seconds / times['trainer']:.2f}x")
    print(f"\n--help takes {medians({'help': show_help}, rounds=5)['help']:.2f} s")


if __name__ == "__main__":
    main()
