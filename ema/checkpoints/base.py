"""What the reader of every file format gives."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ema.checkpoints.lazy import LazyTensor, OutputTensors


class LazyCheckpoint(ABC):
    """An open checkpoint, less what only training needs. No tensor is read until it is asked for.

    Attributes:
        weights: the model's tensors by name. Tied weights are one object.
        extras: the other tensors, such as an average that the run kept.
        step, epoch: when it was saved, if it says so itself.
        side_files: the files that go with the weights, such as a config and a tokenizer.
        settings: what changes the meaning of its tensors, though not their shapes.
        notes: what a user should know of an average that is laid out like it.
        refusal: why it cannot be averaged, if it can only be loaded.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights: dict[str, LazyTensor] = {}
        self.extras: dict[str, LazyTensor] = {}
        self.step: int | None = None
        self.epoch: int | None = None
        self.side_files: list[Path] = []
        self.settings: dict[str, object] = {}
        self.notes: list[str] = []
        self.refusal: str | None = None

    def keys(self) -> list[str]:
        """The names of all its tensors."""
        return [*self.extras, *self.weights]

    def get(self, name: str) -> LazyTensor:
        return self.weights[name] if name in self.weights else self.extras[name]

    def load(self) -> Any:
        """What was saved, in memory, for `layouts.recognise`. By default that is a state dict."""
        return {name: tensor.load() for name, tensor in self.weights.items()}

    @abstractmethod
    def write_like(self, path: Path) -> AbstractContextManager[OutputTensors]:
        """Makes a checkpoint like this one. Inside the `with`, write a tensor for each key."""
