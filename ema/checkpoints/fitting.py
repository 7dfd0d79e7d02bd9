"""Fitting a file's tensors to a model: by name or by position, with their shapes checked."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from ema.checkpoints import huggingface, layouts, signs
from ema.checkpoints.errors import would_run_code
from ema.checks import ShapeError, some
from ema.engine.entries import Entry, identity
from ema.engine.naming import clean_name
from ema.unpickling import StandIn

_PREFIXES = ("module.", "model.")


def fit(
    found: layouts.DetectedLayout,
    tensors: Mapping[str, Any] | list[Tensor | None],
    entries: Mapping[str, Entry],
    state: Mapping[str, Any] | None = None,
    model: nn.Module | None = None,
) -> dict[str, Any]:
    """`tensors`, which are `found.weights` or `found.raw`, under the model's names for them."""
    groups: dict[object, list[str]] = {}
    for name, entry in entries.items():
        groups.setdefault(identity(entry.tensor), []).append(name)
    expected = dict(state or {name: entry.like for name, entry in entries.items()})

    def checked(named: dict[str, Any], needed: Collection[str]) -> dict[str, Any]:
        check_fit(named, expected)
        for names in groups.values():
            if present := [name for name in names if name in named]:
                named |= {name: named[present[0]] for name in names if name not in named}
        if missing := [name for name in needed if name not in named]:
            raise ValueError(f"the {found.format} weights lack {some(missing)}")
        return named

    if not isinstance(tensors, Mapping):
        return checked(_by_position(tensors, {n: entries[n] for n, *_ in groups.values()}), [])
    if adapter := huggingface.adapter_weights(tensors, model, expected, found.adapter_config):
        return checked(*adapter)
    named, needed = _by_name(found, tensors, expected), list(expected)
    if state is None:
        named = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    if tensors is found.weights and found.partial:
        return checked(named, [])
    if tensors is found.weights and found.raw is not None:  # the raw weights fill in the rest
        needed = [name for name, entry in entries.items() if entry.trainable]
    try:
        return checked(named, needed)
    except ValueError:
        if not huggingface.is_transformers_model(model):
            raise
    return checked(huggingface.converted(tensors, model), needed)


def _by_name(
    found: layouts.DetectedLayout, tensors: Mapping[str, Any], expected: Mapping[str, Any]
) -> dict[str, Any]:
    kept = {name: value for name, value in tensors.items() if name not in found.optional}
    options = []
    for prefix in found.submodules:
        part = layouts.under(kept, prefix)
        renamed = rename_to_fit(part, expected)
        options.append({renamed[name]: value for name, value in part.items()})
    named = max(options, key=lambda option: len(option.keys() & expected.keys()))
    optional = tensors.keys() - kept.keys()
    renamed = rename_to_fit(tensors, expected) if optional else {}
    named |= {renamed[name]: tensors[name] for name in optional if renamed[name] in expected}
    if found.weights is None:
        words = {word for name in expected for word in name.split(".")}
        for name in sorted(named.keys() - expected.keys()):
            if any(signs.names_an_average(w) and w not in words for w in name.split(".")):
                raise layouts.unplaced(name)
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
        for _, item in signs.walk(value):  # a module's extra state may be any object
            if isinstance(item, StandIn):
                raise ValueError(would_run_code(f"{type(item).__name__} in {name}"))
        if not isinstance(wanted, Tensor) or nn.parameter.is_lazy(wanted):
            continue
        if not isinstance(value, Tensor):
            raise ValueError(f"found a {type(value).__name__} for {name}, not a tensor")
        if value.shape != wanted.shape:
            shape, own = tuple(value.shape), tuple(wanted.shape)
            raise ShapeError(
                f"found shape {shape} for {name}, but the model has {own}", name, shape
            )
