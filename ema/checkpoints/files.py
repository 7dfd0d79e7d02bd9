"""Opening weight files and Hugging Face folders. Knows nothing of averages or models."""

import json
import pickle
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from safetensors import SafetensorError
from safetensors.torch import load_file

from ema import unpickling
from ema.checks import ShapeError, some

INDEX = ".index.json"
# transformers', diffusers' and PEFT's names for a folder's weights, in their order of preference.
_NAMES = [
    [f"{stem}.safetensors", f"{stem}.safetensors{INDEX}", f"{old}.bin", f"{old}.bin{INDEX}"]
    for stem, old in [
        ("model", "pytorch_model"),
        ("diffusion_pytorch_model", "diffusion_pytorch_model"),
        ("adapter_model", "adapter_model"),
    ]
]
WEIGHT_FILES = [name for names in _NAMES for name in names]
_DAMAGE = (RuntimeError, EOFError, OSError, LookupError, ValueError, TypeError, AttributeError)


def load(path: Path) -> Any:
    """What a torch file, a safetensors file or an index of such shards holds."""
    if path.name.endswith(INDEX):
        return _load_shards(path)
    read = load_file if is_safetensors(path) else unpickling.load
    with refusing_damage():
        return read(path)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, struct.error, pickle.UnpicklingError, BadZipFile, SafetensorError) as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(would_run_code(needed[1])) from None
        raise ValueError(
            "it is damaged, or is neither a safetensors file nor one that torch reads with "
            "weights_only=True; if it is whole and you trust it, save a state dict from it"
        ) from None


def load_beside(path: Path) -> Any:
    """`load` for a file that the user did not name, so that an error says which one it is."""
    with naming(path.name):
        return load(path)


@contextmanager
def naming(path: object) -> Iterator[None]:
    """Puts a file's name before the error."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, ShapeError):
            raise ShapeError(f"{path}: {error}", error.name, error.shape) from None
        raise ValueError(f"{path}: {error}") from None


def would_run_code(name: str) -> str:
    return (
        f"it holds a pickled {name}, and reading that would run code. If you trust the file, save "
        "a state dict from it; for Ultralytics: "
        "torch.save(torch.load(path, weights_only=False)['ema'].state_dict(), 'ema.pt')"
    )


def weights_file(folder: Path) -> Path:
    """The file of a model's folder that holds its weights, or their index."""
    present = [[name for name in names if (folder / name).is_file()] for names in _NAMES]
    match [names[0] for names in present if names]:
        case [name]:
            return folder / name
        case []:
            contents = some(sorted(path.name for path in folder.iterdir()), most=10) or "nothing"
            raise ValueError(
                f"the folder has no model.safetensors or the like, but {contents}; "
                "name the file or the folder that holds the weights"
            )
        case names:
            raise ValueError(f"the folder has both {' and '.join(names)}; name one of these files")


def shards(index: Path) -> dict[Path, list[str]]:
    """Each file that an index names, with the tensors that it should hold."""
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index.name} has no weight_map; it is no index of shards")
    names: dict[Path, list[str]] = {}
    for name, file in places.items():
        names.setdefault(inside(index, file), []).append(name)
    if missing := [path.name for path in names if not path.is_file()]:
        raise ValueError(f"{index.name} names {some(missing)}, which the folder lacks")
    return names


def inside(index: Path, file: Any) -> Path:
    """A file that an index names. Links are left alone: Hugging Face's cache is full of them."""
    if (relative := Path(str(file))).anchor or ".." in relative.parts:
        raise ValueError(f"{index.name} points outside its folder, to {file}; move that inside")
    return index.parent / relative


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} holds a {type(content).__name__}, not a JSON object")
    return content


def _load_shards(index: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path, names in shards(index).items():
        shard = load_beside(path)
        if missing := [name for name in names if name not in shard]:
            raise ValueError(f"{path.name} lacks {some(missing)}, which {index.name} puts there")
        tensors |= {name: shard[name] for name in names}
    return tensors
