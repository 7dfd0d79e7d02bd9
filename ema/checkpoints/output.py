"""Making a new checkpoint like a saved one, completely or not at all."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ema.checkpoints import files, names, safetensors_file, torch_file
from ema.checkpoints.lazy import InMemory, Room, Saved


def check_free(path: Path, sources: Sequence[Path]) -> None:
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise ValueError(f"{path} exists; remove it, or choose another name")
    if names.is_other_format(path):
        raise ValueError(f"{path} names a format that we do not write; use .safetensors or .pt")
    for source in sources:
        if path.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"{path} is inside the checkpoint {source}; choose another place")


@contextmanager
def on_disk(like: Saved, path: Path) -> Iterator[Room]:
    """It is written aside, and gets its name when the block ends."""
    if path.is_dir() and (like.path.is_file() or path.suffix in names.SUFFIXES):
        raise ValueError(f"{path} is a folder, but this average is one file; give a file's name")
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", ".", path.parent) as aside:
        with _lay_out(like, unfinished := Path(aside, path.name)) as room:
            yield room
        for written in filter(Path.is_file, Path(aside).rglob("*")):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        unfinished.rename(path)


def in_memory(like: Saved) -> Room:
    """For the weights alone. Tied ones stay tied."""
    once = {
        tensor: InMemory(like.path, torch.empty_like(tensor.like, device="cpu"))
        for tensor in like.weights.values()
    }
    return {name: once[tensor] for name, tensor in like.weights.items()}


def _lay_out(like: Saved, path: Path) -> AbstractContextManager[Room]:
    """As the source is, unless the name asks for another kind of file: that gets the weights."""
    safetensors = path.suffix == ".safetensors"
    same_kind = like.path.is_file() and files.is_safetensors(like.path) == safetensors
    if same_kind or path.suffix not in names.SUFFIXES:
        return like.lay_out(path)
    likes = {name: tensor.like for name, tensor in like.weights.items()}
    if safetensors:
        return safetensors_file.lay_out(likes, {"format": "pt"}, path)
    return torch_file.lay_out(likes, path)
