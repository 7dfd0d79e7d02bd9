"""Finding the average and the raw weights at a path, where a layout may span several files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ema.checkpoints import json_files, layouts, names, reader, signs
from ema.checkpoints.errors import UndecidedError, prefixed_with
from ema.checkpoints.layouts import PLAIN, DetectedLayout

_OUR_FILE = "ema.pt"  # what our callback adds to a Hugging Face checkpoint
_ACCELERATE = {"optimizer": "optimizer*.bin", "callbacks": "custom_checkpoint_*.pkl"}
_NEMO = "-EMA.ckpt"


def detect(path: Path, format: str | None = None) -> DetectedLayout:
    part = reader.main_part(path) if path.is_dir() else path
    saved = _load(part)
    with prefixed_with(path):
        if format != PLAIN:
            if layout := _diffusers(part, saved) or _nemo(part, saved):
                return layouts.choose([layout], format)
            if path.is_dir() or names.is_index(path):
                saved = _with_files_beside(saved, path if path.is_dir() else path.parent, part)
        layout = layouts.recognise(saved, format)
    if part.name.startswith("adapter_model."):
        layout.adapter_config = json_files.read(part.with_name("adapter_config.json"))
    return layout


def _load(path: Path) -> Any:
    return reader.open_part(path).load()


def _with_files_beside(saved: Any, folder: Path, part: Path) -> Any:
    """`saved` as a training checkpoint, with what the folder's other files hold of an average."""
    beside: dict[str, Any] = {}
    others = [path for path in sorted(folder.iterdir()) if not part.is_relative_to(path)]
    if folder / _OUR_FILE in others:
        beside["ema"] = _load(folder / _OUR_FILE)
    elif stray := next(filter(_may_hold_an_average, others), None):
        problem = f"{stray.name} in it seems to hold an average; give that path to read it"
        raise UndecidedError(problem, layouts.RAW_ALONE)
    else:  # where Accelerate's save_state puts an average
        for key, pattern in _ACCELERATE.items():
            if paths := sorted(folder.glob(pattern)):
                beside[key] = [_load(path) for path in paths]
    if not beside:
        return saved
    if isinstance(saved, Mapping) and not layouts.as_state_dict(saved):
        return {**saved, **beside}
    return {"state_dict": saved, **beside}


def _may_hold_an_average(path: Path) -> bool:
    return signs.names_an_average(path.name) and (path.is_dir() or path.suffix in names.SUFFIXES)


def _diffusers(part: Path, saved: Any) -> DetectedLayout | None:
    """`EMAModel.save_pretrained` writes a model's folder, and its own state into the config."""
    if not part.name.startswith(("diffusion_pytorch_model.", "model.", "pytorch_model.")):
        return None
    config = json_files.read(part.with_name("config.json"))
    if "optimization_step" not in config or "decay" not in config:
        return None
    return DetectedLayout("diffusers", saved, None, config["optimization_step"], config["decay"])


def _nemo(path: Path, saved: Any) -> DetectedLayout | None:
    """NAME-EMA.ckpt is NAME.ckpt once more, saved while the model held the average."""
    if path.suffix != ".ckpt" or layouts.readings(saved):
        return None
    if path.name.endswith(_NEMO):
        other = path.with_name(path.name.removesuffix(_NEMO) + ".ckpt")
        averaged, raw = saved, _load(other) if other.is_file() else None
    elif (other := path.with_name(path.stem + _NEMO)).is_file():
        averaged, raw = _load(other), saved
    else:
        return None
    layout = DetectedLayout("nemo", layouts.recognise(averaged, PLAIN).raw)
    step = averaged.get("global_step")
    if raw is not None:
        layout.raw = layouts.recognise(raw, PLAIN).raw
        if raw.get("global_step") != step:
            problem = f"{other.name} beside it is of another step; move that file away"
            raise UndecidedError(problem, {PLAIN: "takes this one's weights as raw"})
    optimizer = next(iter(averaged.get("optimizer_states") or []), None)
    facts = optimizer if isinstance(optimizer, Mapping) else {}
    return replace(layout, step=facts.get("current_step", step), decay=facts.get("decay"))
