"""Writing an average into another model."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ema.checks import some
from ema.engine.entries import Entry, identity
from ema.engine.live import ListLive, ModelLive, TreeLive
from ema.fragments import Fragment


def pair_up(
    target: Any,
    entries: Mapping[str, Entry],
    values: Mapping[str, Tensor],
    aliases: Mapping[str, str],
    model: nn.Module | None,
) -> list[tuple[Entry, Any]]:
    """Each tensor of `target` with what belongs in it, whole or sharded: its value, or else its
    live entry."""
    sources = {
        name: entry.as_shard(entry.local) if entry.sharded else entry.tensor.detach()
        for name, entry in entries.items()
    }
    for name, value in values.items():
        sources[name] = entries[name].as_shard(value) if name in entries else value
    destinations = _destinations(target)
    by_name = {
        name: sources[first] for name, first in aliases.items() if first in sources
    } | sources
    in_model = {name for name in values if not name.startswith("optimizer:")}
    if not isinstance(target, nn.Module):  # then it may be parameters alone
        in_model -= {name for name, entry in entries.items() if entry.buffer}
    nameless = not isinstance(target, nn.Module) or model is None
    if in_model <= destinations.keys() and (destinations.keys() <= by_name.keys() or not entries):
        pairs = {
            name: (destination, by_name[name])
            for name, destination in destinations.items()
            if name in by_name
        }
    elif nameless and (_positional(destinations) or _positional(values)):
        pairs = _by_position(destinations, entries, values, sources)
    else:
        odd = (in_model - destinations.keys()) | (destinations.keys() - by_name.keys())
        raise ValueError(f"the target and the averaged model differ in {some(sorted(odd))}")
    for name, (destination, value) in pairs.items():
        if destination.like.shape != value.shape:
            raise ValueError(
                f"{name} has shape {tuple(destination.like.shape)} in the target "
                f"and {tuple(value.shape)} in the average"
            )
    return list(pairs.values())


def part_for(destination: Entry, value: Any) -> Tensor:
    """A fragment is gathered only now, so that no device holds a whole model."""
    return destination.part_of(value.whole() if isinstance(value, Fragment) else value)


def _destinations(target: Any) -> dict[str, Entry]:
    if isinstance(target, nn.Module):
        return ModelLive(target).scan()
    listed = target if isinstance(target, Mapping) else list(target)
    pairs = all(isinstance(i, tuple) and len(i) == 2 and isinstance(i[0], str) for i in listed)
    return (ListLive(listed) if pairs else TreeLive(listed)).scan()


def _positional(names: Mapping[str, object]) -> bool:
    return all(name.isdigit() for name in names)


def _by_position(
    destinations: Mapping[str, Entry],
    entries: Mapping[str, Entry],
    values: Mapping[str, Tensor],
    sources: Mapping[str, Any],
) -> dict[str, tuple[Entry, Any]]:
    """Match parameters in order: all of them, or else the averaged ones."""
    distinct = {
        identity(destination.tensor): destination
        for destination in destinations.values()
        if not destination.buffer
    }
    tensors = list(distinct.values())
    parameters = [name for name in sources if name not in entries or not entries[name].buffer]
    averaged = [name for name in parameters if name in values]
    trained = [entry for entry in tensors if entry.trainable]
    for names, found in ((parameters, tensors), (averaged, tensors), (averaged, trained)):
        if len(names) == len(found):
            return {
                name: (destination, sources[name])
                for name, destination in zip(names, found, strict=True)
            }
    raise ValueError(
        f"the target has {len(tensors)} parameters and the average has {len(averaged)}"
    )
