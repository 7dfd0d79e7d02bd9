"""Reading and writing a file of `torch.save`: a state dict, or a training checkpoint."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ema import unpickling
from ema.checkpoints import archives, layouts, names, signs, trainers
from ema.checkpoints.base import LazyCheckpoint, Resized
from ema.checkpoints.errors import refusing_damage
from ema.checkpoints.lazy import (
    LazyTensor,
    MemoryTensor,
    OutputTensors,
    chunks,
)
from ema.checkpoints.mapped import MappedFile
from ema.checks import some

Keys: TypeAlias = tuple[Any, ...]
"""The keys that lead from a file's top level to a value."""

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # in a pickled module, but in no name
_OF_COMMON_KEYS = ("openfold", "rt_detr")  # many keep raw weights under `params` or `module`


class TorchFile(LazyCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        content = (file := MappedFile(path)).content
        self.step, self.epoch, self.optimizer_steps = trainers.when_saved(content)
        lazy = _lazy(file)
        self.is_optimizer = _is_optimizer(content)
        self._places: dict[str, Keys] = {}
        if self.is_optimizer:
            return
        trainer, layout = trainers.of(content), _layout(content)
        tensors = _averaged(content)
        self.label, weights = _weights(content, tensors, trainer, layout)
        taken = set(weights.values())
        extras = {_extras_name(keys): keys for keys in tensors if keys not in taken}
        extras = {name: keys for name, keys in extras.items() if name not in weights}
        self._places = extras | weights
        self.weights = {name: lazy[keys] for name, keys in weights.items()}
        self.extras = {name: lazy[keys] for name, keys in extras.items()}
        if not trainer.weights:  # or it is known that nothing else is a weight
            self.notes = _notes(content, set(self._places.values()))
        if layout and layout.weights is not None:
            self.average_label = layout.where
            self.has_no_raw = layout.raw is None and layout.format not in _OF_COMMON_KEYS
            # These two layouts count only the steps that they averaged.
            if self.step is None and layout.format not in ("averaged_model", "lightning"):
                self.step = layout.step
        if odd := [keys for keys, tensor in _tensors(content).items() if not _is_plain(tensor)]:
            problem = f"{_name(odd[0])} is sparse, quantized, sharded or without data"
            self.refusal = f"{path}: {problem}; save whole, plain tensors"

    def load(self) -> Any:
        """With its training state, in which some layouts keep their average."""
        with refusing_damage(self.path):
            return unpickling.load(self.path)

    @contextmanager
    def write_like(self, path: Path, resized: Resized) -> Iterator[OutputTensors]:
        own = _lazy(file := MappedFile(self.path))
        tensors = _tensors(content := file.content)
        for name, like in resized.items():
            tensors[self._places[name]].data = torch.empty_like(like, device="cpu")
        with _write(content, path) as output:
            for keys in own.keys() - self._places.values():  # these are not averaged
                for chunk in chunks(own[keys].like):
                    output[keys].write(chunk, own[keys].read(chunk))
            yield {name: output[keys] for name, keys in self._places.items()}


@contextmanager
def write(likes: Mapping[str, Tensor], path: Path) -> Iterator[OutputTensors]:
    """Makes a state dict with space for tensors like these. One that stands twice is tied."""
    # These are never touched, so they take no memory.
    empty = {id(like): torch.empty_like(like, device="cpu") for like in likes.values()}
    with _write({name: empty[id(like)] for name, like in likes.items()}, path) as output:
        yield {name: output[name,] for name in likes}


@contextmanager
def _write(content: Any, path: Path) -> Iterator[dict[Keys, LazyTensor]]:
    with torch.serialization.skip_data(), path.open("wb") as file:
        unpickling.save(content, file)
    output = _lazy(written := MappedFile(path))
    if not written.all_found():
        raise ValueError(
            "the checkpoints hold a tensor that cannot be copied, such as an attribute of another; "
            "write the weights alone, to a .safetensors file"
        )
    yield output
    with path.open("rb+") as file:
        archives.update_checksums(file)


def _lazy(file: MappedFile) -> dict[Keys, LazyTensor]:
    """Drops the training state from its content, and gives the other tensors."""
    _drop_training_state(file.content)
    return {
        keys: file.lazy(tensor) if _is_plain(tensor) else MemoryTensor(file.path, tensor.detach())
        for keys, tensor in _tensors(file.content).items()
    }


def _tensors(content: Any) -> dict[Keys, Tensor]:
    return {keys: value for keys, value in signs.walk(content) if isinstance(value, Tensor)}


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_meta


def _drop_training_state(content: Any) -> None:
    if (known := trainers.of(content).training_state) is not None:
        for key in known:
            content.pop(key, None)
    for keys, value in list(signs.walk(content)):
        if isinstance(value, dict) and not isinstance(value, unpickling.StandIn):
            for key, item in list(value.items()):
                # An optimizer may have any name. Below the top level, "optimizer" names a setting.
                by_name = known is None and not keys and names.is_training_key(key)
                if _is_optimizer(item) or (by_name and not _is_of_the_model(item)):
                    del value[key]


def _is_optimizer(value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(first, Mapping) and "param_groups" in first


def _is_of_the_model(value: Any) -> bool:
    """A `scaler` of the inputs or a noise `scheduler` is, and holds nothing but tensors."""
    if not isinstance(value, Mapping) or not value:
        return isinstance(value, Tensor)
    return all(isinstance(item, Tensor) for item in value.values())


def _layout(content: Any) -> layouts.DetectedLayout | None:
    """Every tensor is averaged, so a doubt about the layout only affects which are the weights."""
    for format in (None, layouts.PLAIN):
        with suppress(ValueError):
            return layouts.recognise(content, format)
    return None


def _averaged(content: Any) -> dict[Keys, Tensor]:
    """A single number outside a state dict is a score or a count, and is not among them."""
    tensors = _tensors(content)
    state_dicts = {keys[:-1] for keys, t in tensors.items() if t.dim() and len(keys) > 1}
    state_dicts |= {
        keys
        for keys, value in signs.walk(content)
        if keys and (isinstance(value, OrderedDict) or keys[-1] in _MODULE_TABLES)
    }
    return {
        keys: t
        for keys, t in tensors.items()
        if t.dim() or t.requires_grad or keys[:-1] in state_dicts
    }


def _weights(
    content: Any,
    tensors: dict[Keys, Tensor],
    trainer: trainers.Trainer,
    layout: layouts.DetectedLayout | None,
) -> tuple[str, dict[str, Keys]]:
    """The name of the set that is the model's weights, and the place of each by its name."""
    sets = (layouts.weights_in(content.get(key)) for key in trainer.weights)
    model: Any = next(filter(None, sets), None)
    if model is None and layout:
        model = layout.weights if layout.raw is None else layout.raw
    if not isinstance(model, Mapping):
        return "raw", {_name(keys): keys for keys in tensors}
    for key in trainer.submodules:
        inner = layouts.weights_in(content[key])
        model = {**model, **{f"{key}.{name}": tensor for name, tensor in inner.items()}}
    # Of a tensor that stands twice, the place that has its name counts.
    places = {id(tensor): keys for keys, tensor in _tensors(content).items()}
    named = {(id(tensor), keys[-1:]): keys for keys, tensor in reversed(tensors.items())}
    weights = {
        name: named.get((id(tensor), (name,)), places[id(tensor)])
        for name, tensor in model.items()
        if id(tensor) in places
    }
    first = _extras_name(next(iter(weights.values()), ("",)))
    return first.rpartition("/")[0] or "raw", weights


def _notes(content: Any, averaged: set[Keys]) -> list[str]:
    """Single real numbers and numpy's arrays might be weights, so the user should hear of them."""
    copied = [
        _name(keys)
        for keys, value in signs.walk(content)
        if keys not in averaged
        and (value.is_floating_point() if isinstance(value, Tensor) else signs.is_array(value))
    ]
    if not copied:
        return []
    return [f"Not averaged, but taken from the last checkpoint: {some(copied, 3)}."]


def _name(keys: Keys) -> str:
    return ".".join(str(key) for key in keys if key not in _MODULE_TABLES)


def _extras_name(keys: Keys) -> str:
    """The keys that lead to its state dict or pickled module, and its name in that."""
    inside = next((i for i, key in enumerate(keys) if key in _MODULE_TABLES), len(keys) - 1)
    return "/".join([*map(str, keys[:inside]), _name(keys[inside:])])
