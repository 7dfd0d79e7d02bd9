"""Choosing the writer for an average of checkpoints."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ema.checkpoints import names, safetensors_file, torch_file
from ema.checkpoints.base import LazyCheckpoint, Resized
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


def keeps_the_layout(like: LazyCheckpoint, path: Path) -> bool:
    """Whether an output of that name is like the checkpoint, and not its weights alone."""
    own = (
        safetensors_file.SafetensorsFile if path.suffix == ".safetensors" else torch_file.TorchFile
    )
    return isinstance(like, own) or path.suffix not in names.SUFFIXES


@contextmanager
def on_disk(
    like: LazyCheckpoint, weights: Mapping[str, str], resized: Resized, path: Path
) -> Iterator[OutputTensors]:
    """The output's tensors, by their names in `like`. It gets its name when the `with` ends well.

    It is written by the source's own writer, unless its name asks for another format. That gets the
    `weights` alone, which give for each name its name in `like`.
    """
    if path.is_dir() and (like.path.is_file() or path.suffix in names.SUFFIXES):
        raise ValueError(f"{path} is a folder, but this average is one file; give a file's name")
    with atomic_output(path) as partial:
        if keeps_the_layout(like, path):
            with like.write_like(partial, resized) as output:
                yield output
            return
        likes = {name: resized.get(key, like.get(key).like) for name, key in weights.items()}
        if path.suffix == ".safetensors":
            writer = safetensors_file.write(likes, {"format": "pt"}, partial)
        else:
            writer = torch_file.write(likes, partial)
        with writer as output:
            yield {weights[name]: tensor for name, tensor in output.items()}


def in_memory(like: LazyCheckpoint, keys: Collection[str], resized: Resized) -> OutputTensors:
    """For these of its tensors. Tied ones stay tied."""
    distinct = {like.get(key): resized.get(key, like.get(key).like) for key in keys}
    made = {
        tensor: MemoryTensor(like.path, torch.empty_like(shape, device="cpu"))
        for tensor, shape in distinct.items()
    }
    return {key: made[like.get(key)] for key in keys}
