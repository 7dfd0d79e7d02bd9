"""Choosing the writer for an average of checkpoints."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch

from ema.checkpoints import names, safetensors_file, torch_file
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.lazy import MemoryTensor, OutputTensors
from ema.files import atomic_output


def check_free(path: Path, sources: Sequence[Path]) -> None:
    is_empty_folder = path.is_dir() and not any(path.iterdir())
    if os.path.lexists(path) and not is_empty_folder:
        raise ValueError(f"{path} exists; remove it, or choose another name")
    if names.is_other_format(path):
        raise ValueError(f"{path} names a format that cannot be written; use .safetensors or .pt")
    for source in sources:
        if path.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"{path} is inside the checkpoint {source}; choose another place")


@contextmanager
def on_disk(like: LazyCheckpoint, path: Path) -> Iterator[OutputTensors]:
    """The output gets its name when the `with` ends without an error."""
    if path.is_dir() and (like.path.is_file() or path.suffix in names.SUFFIXES):
        raise ValueError(f"{path} is a folder, but this average is one file; give a file's name")
    with atomic_output(path) as partial, _writer(like, partial) as output:
        yield output


def in_memory(like: LazyCheckpoint) -> OutputTensors:
    """For the weights alone. Tied ones stay tied."""
    distinct = {
        tensor: MemoryTensor(like.path, torch.empty_like(tensor.like, device="cpu"))
        for tensor in like.weights.values()
    }
    return {name: distinct[tensor] for name, tensor in like.weights.items()}


def _writer(like: LazyCheckpoint, path: Path) -> AbstractContextManager[OutputTensors]:
    """The source's own, unless the name asks for another format, which gets the weights alone."""
    wants_safetensors = path.suffix == ".safetensors"
    own = safetensors_file.SafetensorsFile if wants_safetensors else torch_file.TorchFile
    if isinstance(like, own) or path.suffix not in names.SUFFIXES:
        return like.write_like(path)
    likes = {name: tensor.like for name, tensor in like.weights.items()}
    if wants_safetensors:
        return safetensors_file.write(likes, {"format": "pt"}, path)
    return torch_file.write(likes, path)
