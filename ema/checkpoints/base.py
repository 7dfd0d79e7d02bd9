"""What the reader of every file format gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from ema import averageable
from ema.checkpoints import lazy
from ema.checkpoints.lazy import LazyTensor, OutputTensors

Resized: TypeAlias = Mapping[str, Tensor]
"""By name, tensors like those that get another shape in an output, as LoRA's factors may."""

_SAMPLED_TENSORS = 32


class Stamp(NamedTuple):
    """What changes when a file is written or replaced."""

    inode: int
    size: int
    written: int


class LazyCheckpoint(ABC):
    """An open checkpoint, less what only training needs. No tensor is read until it is asked for.

    Attributes:
        weights: the model's tensors by name. Tied weights are one object.
        extras: the other tensors, such as an average that the run kept. Their names start with
            that of their set, as in `state_dict_ema/`.
        label: the name of the set that `weights` are.
        average_label: that of a set that is known to be their average, though its name may not say.
        has_no_raw: whether it has an average, and no raw weights under any usual name.
        step, epoch: when it was saved, if it says so itself.
        optimizer_steps: its optimizer's count, if it tells no step.
        side_files: the files that go with the weights, such as a config and a tokenizer.
        lora_config: PEFT's settings for its LoRA factors, if no file beside them has those.
        notes: what a user should know of an average that is laid out like it.
        refusal: why it cannot be averaged, if it can only be loaded.
        stamps: those that its files had when it was opened to be averaged.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.weights: dict[str, LazyTensor] = {}
        self.extras: dict[str, LazyTensor] = {}
        self.label = "raw"
        self.average_label: str | None = None
        self.has_no_raw = False
        self.step: int | None = None
        self.epoch: int | None = None
        self.optimizer_steps: int | None = None
        self.side_files: list[Path] = []
        self.lora_config: Mapping[str, Any] = {}
        self.notes: list[str] = []
        self.refusal: str | None = None
        self.stamps: dict[Path, Stamp] = {}

    @property
    def written(self) -> int:
        return max((stamp.written for stamp in self.stamps.values()), default=0)

    @cached_property
    def sample(self) -> dict[str, Tensor]:
        """A few values from a few of its matrices, for comparing it with others quickly."""
        floats = {
            name: tensor
            for name, tensor in sorted(self.weights.items())
            if tensor.like.is_floating_point() and tensor.like.numel()
            if not averageable.is_quantized(tensor.like) and not self.refusal
        }
        names = [name for name, tensor in floats.items() if tensor.like.dim() > 1] or list(floats)
        chosen = names[:: len(names) // _SAMPLED_TENSORS + 1]
        return {name: lazy.sample(floats[name]) for name in chosen}

    def keys(self) -> list[str]:
        """The names of all its tensors."""
        return [*self.extras, *self.weights]

    def get(self, name: str) -> LazyTensor:
        return self.weights[name] if name in self.weights else self.extras[name]

    def load(self) -> Any:
        """What was saved, in memory, for `layouts.recognise`. By default that is a state dict."""
        return {name: tensor.load() for name, tensor in self.weights.items()}

    @abstractmethod
    def write_like(self, path: Path, resized: Resized) -> AbstractContextManager[OutputTensors]:
        """Makes a checkpoint like this one. Inside the `with`, write a tensor for each key."""

    def _refuse_other_shapes(self, resized: Resized) -> None:
        """For the formats in which each tensor's place is fixed."""
        if resized:
            problem = f"the average needs a higher LoRA rank than {self.path} has room for"
            raise ValueError(f"{problem}; write the weights alone, to a .safetensors file")
