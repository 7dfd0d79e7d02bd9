"""Reading and writing a file of `torch.save`: a state dict, or a training checkpoint."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ema import unpickling
from ema.checkpoints import archives, layouts, names, signs
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import refusing_damage
from ema.checkpoints.lazy import (
    FileTensor,
    LazyTensor,
    MemoryTensor,
    OutputTensors,
    chunks,
    meta_like,
)
from ema.checks import some

Keys: TypeAlias = tuple[Any, ...]
"""The keys that lead from a file's top level to a value."""

_MODULE_TABLES = ("_modules", "_parameters", "_buffers")  # in a pickled module, but in no name


class TorchFile(LazyCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        content, lazy, _ = _open(path)
        self.is_optimizer = _is_optimizer(content)
        self._places: dict[str, Keys] = {}
        if self.is_optimizer:
            return
        layout = _layout(content)
        weights, extras = _named(content, layout)
        self._places = extras | weights
        self.weights = {name: lazy[keys] for name, keys in weights.items()}
        self.extras = {name: lazy[keys] for name, keys in extras.items()}
        self.step, self.epoch = _when_saved(content, layout)
        self.notes = _notes(content, layout, set(self._places.values()))
        if odd := [keys for keys, tensor in _tensors(content).items() if not _is_plain(tensor)]:
            problem = f"{_name(odd[0])} is sparse, quantized, sharded or without data"
            self.refusal = f"{path}: {problem}; save whole, plain tensors"

    def load(self) -> Any:
        """With its training state, in which some layouts keep their average."""
        with refusing_damage(self.path):
            return unpickling.load(self.path)

    @contextmanager
    def write_like(self, path: Path) -> Iterator[OutputTensors]:
        content, own, _ = _open(self.path)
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
    _, output, all_found = _open(path)
    if not all_found:
        raise ValueError(
            "the checkpoints hold a tensor that cannot be copied, such as an attribute of another; "
            "write the weights alone, to a .safetensors file"
        )
    yield output
    with path.open("rb+") as file:
        archives.update_checksums(file)


def _open(path: Path) -> tuple[Any, dict[Keys, LazyTensor], bool]:
    """The content less its training state, its tensors, and whether those are all in the file."""
    addresses: set[int] = set()

    def note_address(storage: Any, _: str) -> Any:
        if storage.nbytes():
            addresses.add(storage.data_ptr())
        return storage

    with refusing_damage(path):
        can_map = archives.can_map(path)
        content = unpickling.load(path, note_address if can_map else None)
    _drop_training_state(content)
    tensors = _tensors(content)
    mapped = {keys: t for keys, t in tensors.items() if can_map and _is_plain(t)}
    lazy: dict[Keys, LazyTensor] = _in_file(path, mapped, min(addresses, default=0))
    lazy |= {k: MemoryTensor(path, t.detach()) for k, t in tensors.items() if k not in mapped}
    return content, lazy, addresses <= {t.untyped_storage().data_ptr() for t in mapped.values()}


def _in_file(path: Path, mapped: dict[Keys, Tensor], first_address: int) -> dict[Keys, LazyTensor]:
    """torch maps the file in one piece, so tensors lie as far apart in memory as in the file."""
    if not mapped:
        return {}
    with path.open("rb") as file:
        file_address = first_address - archives.first_storage(file)
    distinct: dict[object, LazyTensor] = {}  # tied tensors become one object
    lazy = {}
    for keys, t in mapped.items():
        new = FileTensor(path, meta_like(t), t.data_ptr() - file_address)
        lazy[keys] = distinct.setdefault((new.offset, t.dtype, t.shape, t.stride()), new)
    return lazy


def _tensors(content: Any) -> dict[Keys, Tensor]:
    return {keys: value for keys, value in signs.walk(content) if isinstance(value, Tensor)}


def _is_plain(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_meta


def _drop_training_state(content: Any) -> None:
    for keys, value in list(signs.walk(content)):
        if isinstance(value, dict) and not isinstance(value, unpickling.StandIn):
            for key, item in list(value.items()):
                # An optimizer may have any name. Below the top level, "optimizer" names a setting.
                by_name = not keys and names.is_training_key(key) and not isinstance(item, Tensor)
                if _is_optimizer(item) or (by_name and not _is_state_dict(item)):
                    del value[key]


def _is_optimizer(value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(first, Mapping) and "param_groups" in first


def _is_state_dict(value: Any) -> bool:
    """A `scaler` of the inputs or a noise `scheduler` is one, and belongs to the model."""
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(item, Tensor) for item in value.values())


def _layout(content: Any) -> layouts.DetectedLayout | None:
    """Every tensor is averaged, so a doubt about the layout only affects which are the weights."""
    for format in (None, layouts.PLAIN):
        with suppress(ValueError):
            return layouts.recognise(content, format)
    return None


def _named(
    content: Any, layout: layouts.DetectedLayout | None
) -> tuple[dict[str, Keys], dict[str, Keys]]:
    """The model's weights and the other tensors to average, each by name."""
    tensors = _tensors(content)
    # A single number outside a state dict is a score or a count, and is not averaged.
    state_dicts = {keys[:-1] for keys, t in tensors.items() if t.dim() and len(keys) > 1}
    state_dicts |= {
        keys
        for keys, value in signs.walk(content)
        if keys and (isinstance(value, OrderedDict) or keys[-1] in _MODULE_TABLES)
    }
    averaged = [
        keys
        for keys, t in tensors.items()
        if t.dim() or t.requires_grad or keys[:-1] in state_dicts
    ]
    model = layout and (layout.weights if layout.raw is None else layout.raw)
    if not isinstance(model, Mapping):
        return {_name(keys): keys for keys in averaged}, {}
    places = {id(tensor): keys for keys, tensor in tensors.items()}
    weights = {name: places[id(t)] for name, t in model.items() if id(t) in places}
    taken = set(weights.values())
    extras = {"/".join(map(str, keys)): keys for keys in averaged if keys not in taken}
    return weights, {name: keys for name, keys in extras.items() if name not in weights}


def _when_saved(
    content: Any, layout: layouts.DetectedLayout | None
) -> tuple[int | None, int | None]:
    """The step and the epoch."""
    if not isinstance(content, Mapping):
        return None, None
    meta = content.get("meta")  # mmengine's
    entries = {**meta, **content} if isinstance(meta, Mapping) else content
    step = names.step_in(entries)
    # These two layouts count only the steps that they averaged.
    if step is None and layout and layout.format not in ("averaged_model", "lightning"):
        step = layout.step
    return step, names.as_count(entries.get("epoch"))


def _notes(content: Any, layout: layouts.DetectedLayout | None, averaged: set[Keys]) -> list[str]:
    notes = []
    # Single real numbers and numpy's arrays might be weights, so the user should hear of them.
    copied = [
        _name(keys)
        for keys, value in signs.walk(content)
        if keys not in averaged
        and (value.is_floating_point() if isinstance(value, Tensor) else signs.is_array(value))
    ]
    if copied:
        notes.append(f"Not averaged, but taken from the last checkpoint: {some(copied, 3)}.")
    if layout and layout.weights is not None:
        notes.append(
            "The checkpoints hold an average and no raw weights, so this averages an average."
            if layout.raw is None
            else f"The checkpoints also hold an average ({layout.format}), which was averaged on "
            "its own. Load the raw weights of the result, or write those alone to a .safetensors."
        )
    return notes


def _name(keys: Keys) -> str:
    return ".".join(str(key) for key in keys if key not in _MODULE_TABLES)
