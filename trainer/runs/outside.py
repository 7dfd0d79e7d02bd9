"""Weights from a file or a folder, made ready to be scored on a run's task."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ema.checkpoints import open_checkpoint
from trainer import console
from trainer.config.schema import Config
from trainer.errors import UserError, as_config_error
from trainer.runs import adapters, weight_files
from trainer.runs.libraries import library_of
from trainer.runs.weights import State, Weights
from trainer.store import metadata
from trainer.store.run import Run

_OF_A_FOLDER = ("*.safetensors", "*.bin", "model_index.json", ".metadata")


def holds_weights(path: Path) -> bool:
    """False for a folder of logs such as a run's `raw`, so `--weights raw` still names weights."""
    return path.is_file() or any(any(path.glob(pattern)) for pattern in _OF_A_FOLDER)


def read(run: Run, config: Config, path: Path, typed: Collection[str]) -> tuple[Weights, State]:
    """The weights keep their own preprocessing, except for the settings that the user `typed`."""
    carried = metadata.read(path)
    _check_classes(carried, metadata.of_run(run), path)
    own = metadata.of_splits(run)["split_by"]
    if carried.get("split_by", own) != own:
        doubt = "if it had this data, it was trained on some of the samples that are scored"
        console.warn(f"{path} is from a run that split its data in another way; {doubt}")
    weights = Weights(run, config)
    if "mean" in carried:
        keys = config.task.keys() & {"image_size", "mean", "std"}
        opened = {key: None for key in keys if f"task.{key}" not in typed}
        weights = Weights(run, config.model_copy(update={"task": config.task | opened}))
        weights.history = replace(weights.history, preprocessing=carried)
    task, model = weights.evaluator.task, weights.evaluator.model
    if library_of(model) == "peft" and (path / "config.json").is_file():  # a merged export
        adapted: Any = model
        kind, device = type(adapted.get_base_model()), weights.evaluator.runtime.device
        with as_config_error("--weights"):
            task.model = weights.evaluator.model = kind.from_pretrained(path).to(device)
        return weights, task.model.state_dict()
    with as_config_error("--weights"):
        if library_of(model) == "peft":
            adapters.fit_rank(model, {n: t.like for n, t in open_checkpoint(path).weights.items()})
        part, found = weight_files.read(path, task, model)
    state = found.weights or found.raw or {}
    if part is not model:  # the other parts are the run's
        state = weights.read("raw")[2] | {f"{weights.part}.{k}": v for k, v in state.items()}
    return weights, state


def _check_classes(carried: metadata.Metadata, own: metadata.Metadata, path: Path) -> None:
    theirs, ours = carried.get("label_names"), own.get("label_names")
    if "split_by" in carried and theirs and ours and theirs != ours:
        problem = f"--weights is {path}, whose classes are not the run's, or have another order"
        raise UserError(f"{problem}; evaluate it with its own run")
