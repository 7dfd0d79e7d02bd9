"""A file of `torch.save`: a state dict, or a training checkpoint of any layout."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ema import unpickling
from ema.checkpoints import archives, files, layouts, lazy, names, signs
from ema.checkpoints.lazy import InFile, InMemory, Room, Saved, Stored, as_count
from ema.checks import some

Keys = tuple[Any, ...]
_OF_A_MODULE = ("_modules", "_parameters", "_buffers")  # in a pickled module, and not in its names


def read(path: Path) -> Saved:
    content, stored = _open(path)
    if _is_optimizer(content):
        return Saved(path, {}, partial(_like, path, {}), is_optimizer=True)
    found = _layout(content)
    weights = found and (found.weights if found.raw is None else found.raw)
    named, extras = _names(content, weights if isinstance(weights, Mapping) else None)
    saved = Saved(
        path,
        {name: stored[keys] for name, keys in named.items()},
        partial(_like, path, named),
        extras,
    )
    if copied := _not_averaged(content, set(named.values())):
        saved.notes.append(f"Not averaged, but taken from the last checkpoint: {some(copied, 3)}.")
    if isinstance(content, Mapping):
        meta = content.get("meta")  # mmengine's
        facts = {**(meta if isinstance(meta, Mapping) else {}), **content}
        saved.step, saved.epoch = names.step_in(facts), as_count(facts.get("epoch"))
    if found and found.weights is not None:
        if saved.step is None and found.format not in ("averaged_model", "lightning"):
            saved.step = found.step  # those two count only the steps that they averaged
        saved.notes.append(
            "The checkpoints hold an average and no raw weights, so this averages an average."
            if found.raw is None
            else f"The checkpoints also hold an average ({found.format}), which was averaged on "
            "its own. Load the raw weights of the result, or write those alone to a .safetensors."
        )
    return saved


@contextmanager
def lay_out(likes: Mapping[str, Tensor], path: Path) -> Iterator[Room]:
    """Write a state dict with room for tensors like these. One that stands twice is tied."""
    # Memory that is never touched takes no room.
    empty = {id(like): torch.empty_like(like, device="cpu") for like in likes.values()}
    with _written({name: empty[id(like)] for name, like in likes.items()}, path) as room:
        yield {name: room[name,] for name in likes}


@contextmanager
def _like(source: Path, named: Mapping[str, Keys], path: Path) -> Iterator[Room]:
    content, stored = _open(source)
    with _written(content, path) as room:
        for keys in stored.keys() - named.values():
            lazy.copy(stored[keys], room[keys])
        yield {name: room[keys] for name, keys in named.items()}


@contextmanager
def _written(content: Any, path: Path) -> Iterator[dict[Keys, Stored]]:
    with torch.serialization.skip_data(), path.open("wb") as file:
        unpickling.save(content, file)
    yield _open(path, to_fill=True)[1]
    with path.open("rb+") as file:
        archives.update_checksums(file)


def _open(path: Path, to_fill: bool = False) -> tuple[Any, dict[Keys, Stored]]:
    """What the file holds less its training state, and each tensor of that."""
    addresses: list[int] = []

    def note(storage: Any, _: str) -> Any:
        addresses.extend([storage.data_ptr()] * bool(storage.nbytes()))
        return storage

    with files.naming(path), files.refusing_damage():
        mapped = archives.is_plain(path)  # if not, torch can only load it whole
        content = unpickling.load(path, note if mapped else None)
    _drop_training_state(content)
    found = {keys: t for keys, t in signs.walk(content) if isinstance(t, Tensor)}
    plain = (Tensor, torch.nn.Parameter)
    for keys, t in found.items():
        if type(t) not in plain or t.layout != torch.strided or t.is_quantized or t.is_meta:
            problem = f"{_name(keys)} is sparse, quantized, sharded or without data"
            raise ValueError(f"{path}: {problem}; save whole, plain tensors")
    if to_fill and set(addresses) - {t.untyped_storage().data_ptr() for t in found.values()}:
        raise ValueError(
            "the checkpoints hold a tensor that we cannot copy, such as an attribute of another; "
            "write the weights alone, to a .safetensors file"
        )
    if not mapped:
        return content, {keys: InMemory(path, t.detach()) for keys, t in found.items()}
    # torch maps the file once, so the tensors lie as far apart in memory as they do in it.
    with path.open("rb") as file:
        origin = min(addresses, default=0) - archives.first_storage(file)
    places = {keys: (t.data_ptr(), t.dtype, t.shape, t.stride()) for keys, t in found.items()}
    once = {
        places[k]: InFile(path, lazy.hollow(t), t.data_ptr() - origin) for k, t in found.items()
    }
    return content, {keys: once[place] for keys, place in places.items()}  # tied ones are one


def _drop_training_state(content: Any) -> None:
    for keys, value in list(signs.walk(content)):
        if isinstance(value, dict) and not isinstance(value, unpickling.StandIn):
            for key, item in list(value.items()):
                # An optimizer may have any name. Further in, the usual names are of settings.
                by_name = not keys and names.is_training_key(key) and not isinstance(item, Tensor)
                if _is_optimizer(item) or (by_name and not _is_module(item)):
                    del value[key]


def _is_optimizer(value: Any) -> bool:
    first = value[0] if type(value) in (list, tuple) and value else value
    return isinstance(first, Mapping) and "param_groups" in first


def _is_module(value: Any) -> bool:
    """Such as a `scaler` of the inputs, or a noise `scheduler`, which the model needs."""
    return (
        isinstance(value, Mapping)
        and all(isinstance(v, Tensor) for v in value.values())
        and bool(value)
    )


def _layout(content: Any) -> layouts.Found | None:
    """Every tensor is averaged, so a doubt about the layout only affects which are the weights."""
    for format in (None, layouts.PLAIN):
        with suppress(ValueError):
            return layouts.recognise(content, format)
    return None


def _names(content: Any, weights: Mapping[str, Any] | None) -> tuple[dict[str, Keys], set[str]]:
    """The tensors to average by name, and which of them are not among `weights`."""
    found = {keys: t for keys, t in signs.walk(content) if isinstance(t, Tensor)}
    # A single number outside a state dict is a score or a count, and stays the last one's.
    state_dicts = {keys[:-1] for keys, t in found.items() if t.dim() and keys[1:]}
    state_dicts |= {
        keys
        for keys, value in signs.walk(content)
        if keys and (isinstance(value, OrderedDict) or keys[-1] in _OF_A_MODULE)
    }
    own = {k for k, t in found.items() if t.dim() or t.requires_grad or k[:-1] in state_dicts}
    if weights is None:
        return {_name(keys): keys for keys in found if keys in own}, set()
    places = {id(t): keys for keys, t in found.items()}
    named = {name: places[id(t)] for name, t in weights.items() if id(t) in places}
    own -= set(named.values())
    extras = {"/".join(map(str, keys)): keys for keys in found if keys in own}
    return extras | named, extras.keys() - named.keys()


def _not_averaged(content: Any, averaged: set[Keys]) -> list[str]:
    """What might be weights: lone real numbers, and numpy's arrays."""
    return [
        _name(keys)
        for keys, value in signs.walk(content)
        if keys not in averaged
        and (value.is_floating_point() if isinstance(value, Tensor) else signs.is_array(value))
    ]


def _name(keys: Keys) -> str:
    return ".".join(str(key) for key in keys if key not in _OF_A_MODULE)
