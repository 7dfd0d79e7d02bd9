"""Steps per second on the default task: the trainer, a hand-written loop, and Lightning.

All three train the same model on the same ready-made batches, and validate every 100 steps. The
trainer also logs, guards against non-finite steps, checkpoints and draws its report; the others
do not. Imports and loading the data are not timed.
"""

import contextlib
import io
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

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


def ours(*settings: str) -> None:
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        composed = compose("config", ["ema=warmup", "train.device=cpu", *settings])
    config = from_hydra(composed, {"ema": "warmup"})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        lifecycle.execute(
            Run(Path(folder)), config, {"overrides": [], "choices": {}, "folders": ["."]}
        )


def digits() -> tuple[nn.Module, Iterator[Any], tuple[Tensor, Tensor]]:
    task, model = Classification("digits", augment=True, shift=1), cnn((1, 8, 8), 10)
    task.setup(model, Context(torch.device("cpu"), seed=0, batch_size=32))
    return model, task.batches(), task.prepare(task.splits["val"].tensors, None)


def by_hand(fused: bool) -> Iterator[None]:
    """It pauses after each validation."""
    model, batches, (images, labels) = digits()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=fused or None)
    average = ModelEmaV3(model, 0.999)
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
            yield


def in_turns(*settings: str) -> list[float]:
    """The seconds of the trainer, of the loop by hand, and of that loop with a fused AdamW.

    They take turns every 100 steps, since a machine's speed drifts by more than they differ.
    """
    loops, seconds = [by_hand(fused=False), by_hand(fused=True)], [0.0, 0.0]

    def step_taken(_: Any, step: int) -> None:
        if step % EVAL_EVERY:
            return
        for index, loop in enumerate(loops):
            began = time.perf_counter()
            next(loop)
            seconds[index] += time.perf_counter() - began

    with mock.patch.object(Classification, "step_taken", step_taken):
        began = time.perf_counter()
        ours(*settings)
    return [time.perf_counter() - began - sum(seconds), *seconds]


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
    # Lightning sets this on import, and with it every optimizer's step looks for a GPU driver.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    ours("train.steps=100")
    print_header(
        "default task", "steps per second", "over by hand", "over by hand with fused AdamW"
    )
    for settings in ([], ["+optimizer.fused=false"]):
        rounds = [in_turns(*settings) for _ in range(3)]
        speed = statistics.median(STEPS / own for own, _, _ in rounds)
        ratios = (statistics.median(each[n] / each[0] for each in rounds) for n in (1, 2))
        print_row(" ".join(["trainer", *settings]), f"{speed:.0f}", *(f"{r:.2f}x" for r in ratios))
    times = medians({"trainer": ours, "Lightning": with_lightning}, rounds=3, warmup=1)
    print(
        f"\nThe trainer is {times['Lightning'] / times['trainer']:.2f} times as fast as Lightning"
    )
    print(f"--help takes {medians({'help': show_help}, rounds=5)['help']:.2f} s")


if __name__ == "__main__":
    main()
