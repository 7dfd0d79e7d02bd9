"""The JSON files beside the weights: configs, and indexes of shards."""

import json
from pathlib import Path
from typing import Any


def read(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a JSON object")
    return content


def shards(index: Path) -> dict[Path, list[str]]:
    """Each file that an index names, with the tensors that it should hold."""
    places = read(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index} has no weight_map; it is no index of shards")
    names: dict[Path, list[str]] = {}
    for name, file in places.items():
        names.setdefault(named_by(index, file), []).append(name)
    return names


def named_by(index: Path, file: Any) -> Path:
    """A file that an index names. Links are left alone: Hugging Face's cache is full of them."""
    if (relative := Path(str(file))).anchor or ".." in relative.parts:
        raise ValueError(f"{index} points outside its folder, to {file}; move that inside")
    return index.parent / relative
