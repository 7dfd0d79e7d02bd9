"""Reading other projects' checkpoints under the names of the user's model."""

import argparse
import os
import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ema.checks import some
from ema.engine.entries import Entry, identity
from ema.engine.live import ModelLive
from ema.engine.naming import clean_name, plain_state
from ema.foreign import layouts

_PREFIXES = ("module.", "model.")


@dataclass(frozen=True)
class Checkpoint:
    """What `read_checkpoint` found in a file. A field is None where the file lacks it.

    Example:
        >>> import tempfile, torch, ema
        >>> model = torch.nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.save(model.state_dict(), f"{folder}/plain.pt")
        ...     found = ema.read_checkpoint(f"{folder}/plain.pt", model)
        >>> found.format, found.weights, list(found.raw)
        ('plain', None, ['weight', 'bias'])
    """

    weights: dict[str, Any] | None
    """The averaged weights, as a complete state dict of the model."""
    raw: dict[str, Any] | None
    """The weights that the optimizer trained, as a complete state dict of the model."""
    step: int | None
    """The number of updates that the average has had."""
    decay: float | None
    """The decay that was saved with the average."""
    format: str
    """The file's layout, such as "torch_ema". docs/migrating.md lists them."""


def read_checkpoint(path: str | os.PathLike[str], model: nn.Module) -> Checkpoint:
    """Read averaged and raw weights from any known layout, without running the file's code.

    What a layout does not average comes from the file's raw weights, or else from `model`.

    Args:
        path: a torch or safetensors file, of this library or another.
        model: gives the names and shapes that the weights must have. It is not changed.

    Returns:
        A `Checkpoint`, with the weights under the unwrapped model's names.

    Raises:
        ValueError: if the file is damaged, holds pickled objects, or does not fit the model.

    Example:
        >>> import tempfile, torch, ema
        >>> model = torch.nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.save(ema.StateDictEMA(model).state_dict(), f"{folder}/ema.pt")
        ...     found = ema.read_checkpoint(f"{folder}/ema.pt", model)
        >>> model.load_state_dict(found.weights)
        <All keys matched successfully>
    """
    try:
        found = layouts.recognise(_load(Path(path)))
        live = ModelLive(model)
        entries, base = live.entries(), plain_state(live.model or model)
        base = {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in base.items()}
        raw = None if found.raw is None else base | fit(found, found.raw, entries, base)
        weights = None
        if found.weights is not None:
            weights = (raw or base) | fit(found, found.weights, entries, base)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return Checkpoint(weights, raw, found.step, found.decay, found.format)


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]), path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"it holds a pickled {needed[1]}, and reading that would run code. If you trust "
                "the file, save a state dict from it; for Ultralytics: "
                "torch.save(torch.load(path, weights_only=False)['ema'].state_dict(), 'ema.pt')"
            ) from None
        raise ValueError("it is damaged, or is no torch or safetensors file") from None
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, SafetensorError):
        raise ValueError("it is damaged, or is no torch or safetensors file") from None


def fit(
    found: layouts.Found,
    tensors: Mapping[str, Any] | list[Tensor | None],
    entries: Mapping[str, Entry],
    state: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The file's tensors under the model's names for them, with counts and shapes checked."""
    groups: dict[object, list[str]] = {}
    for name, entry in entries.items():
        groups.setdefault(identity(entry.tensor), []).append(name)
    expected = dict(state or {name: entry.tensor for name, entry in entries.items()})
    if isinstance(tensors, Mapping):
        renamed = rename_to_fit(tensors, expected)
        named = {renamed[name]: value for name, value in tensors.items()}
        if state is None:
            named = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    else:
        named = _by_position(tensors, {first: entries[first] for first, *_ in groups.values()})
    check_fit(named, expected)
    for names in groups.values():
        if present := [name for name in names if name in named]:
            named |= {name: named[present[0]] for name in names if name not in named}
    complete = isinstance(tensors, Mapping) and not (found.partial and tensors is found.weights)
    if complete and (missing := [name for name in expected if name not in named]):
        raise ValueError(f"the {found.format} weights lack {some(missing)}")
    return named


def _by_position(tensors: list[Tensor | None], entries: Mapping[str, Entry]) -> dict[str, Tensor]:
    everything = [name for name, entry in entries.items() if not entry.buffer]
    trained = [name for name in everything if entries[name].tensor.requires_grad]
    for names in (everything, trained):
        if len(names) == len(tensors):
            return {n: t for n, t in zip(names, tensors, strict=True) if t is not None}
    raise ValueError(
        f"found {len(tensors)} parameters in order, "
        f"but the model has {len(everything)}, of which {len(trained)} are trainable"
    )


def rename_to_fit(saved: Collection[str], expected: Collection[str]) -> dict[str, str]:
    """Maps saved names to the model's, by the wrapper prefixes under which most of them fit."""
    known = set(expected)
    options = [[clean_name(name) for name in saved]]
    while prefix := next((p for p in _PREFIXES if _all_start_with(options[-1], p)), None):
        options.append([name.removeprefix(prefix) for name in options[-1]])
    options += [[prefix + name for name in options[-1]] for prefix in _PREFIXES]
    best = max(options, key=lambda names: len(known.intersection(names)))
    return dict(zip(saved, best, strict=True))


def _all_start_with(names: list[str], prefix: str) -> bool:
    return bool(names) and all(name.startswith(prefix) for name in names)


def check_fit(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if unknown := [name for name in saved if name not in expected]:
        raise ValueError(f"found {some(unknown)}, which the model lacks; it has {some(expected)}")
    for name, value in saved.items():
        wanted = expected[name]
        if not isinstance(wanted, Tensor) or nn.parameter.is_lazy(wanted):
            continue
        if not isinstance(value, Tensor):
            raise ValueError(f"found a {type(value).__name__} for {name}, not a tensor")
        if value.shape != wanted.shape:
            raise ValueError(
                f"found shape {tuple(value.shape)} for {name}, "
                f"but the model has {tuple(wanted.shape)}"
            )
