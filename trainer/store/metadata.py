"""What weights carry along, such as class names and preprocessing, wherever they are stored."""

import json
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ema import unpickling
from tasks.preprocessing import of_image_processor
from trainer.store import splits
from trainer.store.checkpoints import Checkpoints
from trainer.store.run import Run

Metadata = dict[str, Any]
FILE = "ema-trainer.json"  # in an exported folder


def of_run(run: Run) -> Metadata:
    if "metadata" in (card := run.read_json("model.json")):
        return dict(card["metadata"])
    task = run.config().task  # a run of version 1 has only its settings
    size = task.get("image_size")
    return {"input_size": size and [size, size], "mean": task.get("mean"), "std": task.get("std")}


def of_splits(run: Run) -> Metadata:
    """How its samples got their splits, which a run that starts from its weights must know."""
    if records := splits.load(run):
        return {
            "run_version": run.version,
            "split_by": records[0].split_by,
            "split_sizes": {split: len(rows) for split, rows in records[0].samples.items()},
            "given_splits": list(records[0].given),
        }
    if not run.older_format:  # its task splits no dataset
        return {"run_version": run.version, "split_by": "content"}
    sizes = Checkpoints(run).newest_task_state().get("sizes", {})
    if "labels" in run.config().task:  # a semi-supervised run counts only the labelled ones
        sizes.pop("train", None)
    return {"split_by": "position", "split_sizes": sizes}


def as_header(metadata: Metadata) -> dict[str, str]:
    """For a safetensors file, which holds only strings."""
    return {key: v if isinstance(v, str) else json.dumps(v) for key, v in metadata.items()}


def attached(state: dict[str, Any], metadata: Metadata) -> dict[str, Any]:
    """For a torch file: as an attribute, so that the keys are still the model's alone."""
    carrying: Any = OrderedDict(state)
    carrying.metadata = metadata
    return carrying


def read(path: Path) -> Metadata:
    """Of an export, or of a folder of timm or transformers. Empty if it says nothing."""
    if path.is_dir():
        return _of_folder(path)
    # A file that cannot be read is reported where its weights are.
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        header = file.metadata() or {}
        if "weights" in header and "step" in header:
            return {"split_by": "position"} | {k: _decoded(v) for k, v in header.items()}
    if path.suffix in (".pt", ".pth"):
        with suppress(Exception):
            mapped = unpickling.load(path, lambda storage, _: storage)  # its tensors stay unread
            return dict(mapped.metadata)
    is_the_folders = path.name.startswith(("model.safetensors", "pytorch_model."))
    return _of_folder(path.parent) if is_the_folders else {}


def _of_folder(folder: Path) -> Metadata:
    if own := _json(folder / FILE):
        return own
    config = _json(folder / "config.json")
    found = of_image_processor(_json(folder / "preprocessor_config.json"))
    found |= config.get("pretrained_cfg") or {}  # timm's
    labels = config.get("id2label") or {}
    names = config.get("label_names") or [labels[key] for key in sorted(labels, key=int)]
    return {"label_names": names} | found if names else found


def _json(path: Path) -> Metadata:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _decoded(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
