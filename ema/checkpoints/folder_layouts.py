"""What a path holds, under its own names. Some layouts span several files."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ema.checkpoints import files, layouts, signs
from ema.checkpoints.layouts import Found

_OUR_FILE = "ema.pt"  # what our callback adds to a Hugging Face checkpoint
_ACCELERATE = {"optimizer": "optimizer*.bin", "callbacks": "custom_checkpoint_*.pkl"}
_NEMO = "-EMA.ckpt"
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl"}


def find(path: Path, format: str | None = None) -> Found:
    if path.is_dir():
        return _folder(files.weights_file(path), format)
    if path.name.endswith(files.INDEX):
        return _folder(path, format)
    saved = files.load(path)
    of_diffusers = path.name.startswith("diffusion_pytorch_model.") and format != layouts.PLAIN
    if of_diffusers and (found := _diffusers_average(path.parent, saved)):
        return layouts.choose([found], format)
    if format != layouts.PLAIN and not layouts.readings(saved) and (pair := _nemo(path, saved)):
        return layouts.choose([pair], format)
    return _with_adapter_config(layouts.recognise(saved, format), path)


def _folder(file: Path, format: str | None) -> Found:
    folder = file.parent
    weights = files.load(file) if file.name.endswith(files.INDEX) else files.load_beside(file)
    saved: dict[str, Any] = {"state_dict": weights}
    if format != layouts.PLAIN:
        if found := _diffusers_average(folder, weights):
            return layouts.choose([found], format)
        if (folder / _OUR_FILE).is_file():
            saved["ema"] = files.load_beside(folder / _OUR_FILE)
        elif stray := _stray_file(folder):
            problem = f"{stray} in it seems to hold an average; give that path to read it"
            raise layouts.UndecidedError(problem, layouts.RAW_ALONE)
        else:  # where Accelerate's save_state puts an average
            for key, pattern in _ACCELERATE.items():
                if paths := sorted(folder.glob(pattern)):
                    saved[key] = [files.load_beside(path) for path in paths]
    return _with_adapter_config(layouts.recognise(saved, format), file)


def _diffusers_average(folder: Path, weights: Any) -> Found | None:
    config = _config(folder / "config.json")
    if "optimization_step" not in config or "decay" not in config:
        return None
    return Found("diffusers", weights, None, config["optimization_step"], config["decay"])


def _stray_file(folder: Path) -> str | None:
    for path in sorted(folder.iterdir()):
        if signs.names_an_average(path.name) and (path.is_dir() or path.suffix in _WEIGHT_SUFFIXES):
            return path.name
    return None


def _config(path: Path) -> dict[str, Any]:
    return files.read_json(path) if path.is_file() else {}


def _with_adapter_config(found: Found, file: Path) -> Found:
    if not file.name.startswith("adapter_model."):
        return found
    return replace(found, adapter_config=_config(file.with_name("adapter_config.json")))


def _nemo(path: Path, saved: Any) -> Found | None:
    """NAME-EMA.ckpt is NAME.ckpt once more, saved while the model held the average."""
    if path.name.endswith(_NEMO):
        other = path.with_name(path.name.removesuffix(_NEMO) + ".ckpt")
        averaged, raw = saved, files.load_beside(other) if other.is_file() else None
    elif path.suffix == ".ckpt" and (other := path.with_name(path.stem + _NEMO)).is_file():
        averaged, raw = files.load_beside(other), saved
    else:
        return None
    found = Found("nemo", layouts.recognise(averaged, layouts.PLAIN).raw)
    step = averaged.get("global_step")
    if raw is not None:
        found.raw = layouts.recognise(raw, layouts.PLAIN).raw
        if raw.get("global_step") != step:
            problem = f"{other.name} beside it is of another step; move that file away"
            raise layouts.UndecidedError(
                problem, {layouts.PLAIN: "takes this one's weights as raw"}
            )
    optimizer = next(iter(averaged.get("optimizer_states") or []), None)
    facts = optimizer if isinstance(optimizer, Mapping) else {}
    return replace(found, step=facts.get("current_step", step), decay=facts.get("decay"))
