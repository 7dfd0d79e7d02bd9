"""Steps of `task=text` against those of the Hugging Face Trainer, on the same batches.

Both fine-tune DistilBERT with their own default AdamW and gradient clipping, and pad each batch as
they go. The texts are the first lines of the standard library's docstrings. Only steps are timed,
from the third on.
"""

import contextlib
import csv
import importlib
import inspect
import io
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from hydra import compose, initialize_config_dir

from benchmarks.timing import print_header, print_row
from tasks import Context
from tasks.models.language import encoder, lora
from tasks.text import TextClassification
from trainer.config.paths import BUILT_IN
from trainer.config.schema import from_hydra
from trainer.store.run import Run
from trainer.train import lifecycle

NAME = "distilbert/distilbert-base-uncased"
MODULES = ("math", "operator", "os", "statistics")
STEPS, BATCH_SIZE, ROUNDS = 10, 16, 3


class Timed(Exception):
    """Ends a run once its steps are timed."""


def write_table(path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        for name in MODULES:
            for _, function in inspect.getmembers(importlib.import_module(name), inspect.isroutine):
                if documented := inspect.getdoc(function):
                    table.writerow([documented.splitlines()[0], name])


def step_times(train: Callable[[Callable[[], None]], None]) -> list[float]:
    """`train` calls its argument after each step."""
    ends = []

    def stepped() -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        if len(ends) == STEPS:
            raise Timed

    with contextlib.suppress(Timed), contextlib.redirect_stdout(io.StringIO()):
        train(stepped)
    return [after - before for before, after in itertools.pairwise(ends[1:])]


def ours(table: Path, model: str, preset: str, stepped: Callable[[], None]) -> None:
    settings = ["task=text", f"task.root={table}", f"model={model}", f"ema={preset}"]
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        config = from_hydra(compose("config", settings), {"ema": preset})
    origin: Any = {"overrides": [], "choices": {}, "folders": ["."]}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(TextClassification, "step_taken", lambda *_: stepped()),
    ):
        lifecycle.execute(Run(Path(folder)), config, origin)


class SameSamples(torch.utils.data.IterableDataset[Any]):
    """Those of our batches, in their order and without their padding."""

    def __init__(self, task: TextClassification) -> None:
        task.setup(torch.nn.Identity(), Context(torch.device("cpu"), 0, BATCH_SIZE))
        self.samples = [
            {"input_ids": ids[mask.bool()].tolist(), "label": int(label)}
            for inputs, labels in itertools.islice(task.batches(), STEPS + 1)
            for ids, mask, label in zip(*inputs.values(), labels, strict=True)
        ]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)


def theirs(table: Path, model: str, stepped: Callable[[], None]) -> None:
    class Stepped(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            stepped()

    task = TextClassification(NAME, str(table))
    build: Any = {"encoder": encoder, "lora": lora}[model]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=500, per_device_train_batch_size=BATCH_SIZE, disable_tqdm=True
        )
        transformers.Trainer(
            build(NAME, label_names=task.classes),
            arguments,
            train_dataset=SameSamples(task),
            processing_class=transformers.AutoTokenizer.from_pretrained(NAME),
            callbacks=[Stepped()],
        ).train()


def compare(table: Path, model: str, preset: str) -> None:
    """Each step's median over the rounds, in which the contenders take turns."""
    contenders = [
        partial(theirs, table, model),
        partial(ours, table, model, "none"),
        partial(ours, table, model, preset),
    ]
    rounds = [[step_times(contender) for contender in contenders] for _ in range(ROUNDS)]
    trainer, plain, averaged = (
        statistics.mean(map(statistics.median, zip(*times, strict=True)))
        for times in zip(*rounds, strict=True)
    )
    ratios = (f"{trainer / own:.2f}x" for own in (plain, averaged))
    print_row(f"model={model}", f"{trainer * 1000:.0f}", *ratios)


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print_header("task=text", "the Trainer's step, ms", "our speed over its", "with an average")
    with tempfile.TemporaryDirectory() as folder:
        write_table(table := Path(folder, "table.csv"))
        compare(table, "encoder", "warmup")
        compare(table, "lora", "parameter_list")


if __name__ == "__main__":
    main()
