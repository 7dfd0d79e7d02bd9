"""A state dict in memory, as a checkpoint."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from torch import Tensor

from ema.checkpoints import safetensors_file
from ema.checkpoints.base import LazyCheckpoint, Resized
from ema.checkpoints.lazy import MemoryTensor, OutputTensors


class MemoryCheckpoint(LazyCheckpoint):
    """`path` is where it came from. An output like it is a safetensors file."""

    def __init__(self, path: Path, state: Mapping[str, Tensor]) -> None:
        super().__init__(path)
        self.weights = {name: MemoryTensor(path, tensor) for name, tensor in state.items()}

    def write_like(self, path: Path, resized: Resized) -> AbstractContextManager[OutputTensors]:
        likes = {name: resized.get(name, tensor.like) for name, tensor in self.weights.items()}
        return safetensors_file.write(likes, {"format": "pt"}, path)
