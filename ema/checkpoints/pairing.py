"""Which raw weight each tensor of a saved average is the average of.

Each way gives, by a tensor's name in the checkpoint, that of its raw weight, or nothing at all.
"""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ema import averageable
from ema.checkpoints import lazy, lineage
from ema.checkpoints.base import LazyCheckpoint
from ema.engine.naming import clean_name

Set: TypeAlias = dict[str, str]
"""By a tensor's name in the set, its name in the checkpoint."""
Pairs: TypeAlias = dict[str, str]

_STATISTICS = ("running_mean", "running_var")
_LEAST_VALUES = 256  # fewer could correlate by chance


def by_name(average: Set, raw: Set, checkpoint: LazyCheckpoint) -> Pairs:
    """Single numbers, such as the decay, need no weight."""
    theirs = _by_plain_name(raw)
    pairs = {
        name: theirs[plain]
        for plain, name in _by_plain_name(average).items()
        if theirs.get(plain, name) != name
        and checkpoint.get(name).like.shape == checkpoint.get(theirs[plain]).like.shape
    }
    needed = [name for name in average.values() if checkpoint.get(name).like.numel() > 1]
    return pairs if pairs.keys() >= set(needed or average.values()) else {}


def in_a_submodule(average: Set, raw: Set, checkpoint: LazyCheckpoint) -> Pairs:
    """By name, in the one submodule of `raw` whose values are like the average's."""
    prefixes = {name[: end + 1] for name in raw for end, char in enumerate(name) if char in "./"}
    largest = max(average, key=lambda inner: checkpoint.get(average[inner]).like.numel())
    inner, found = clean_name(largest).removeprefix("module."), []
    for prefix in filter(lambda prefix: prefix + inner in raw, prefixes):
        inside = {key.removeprefix(prefix): n for key, n in raw.items() if key.startswith(prefix)}
        related = _relations(pairs := by_name(average, inside, checkpoint), checkpoint)
        if related and all(related):
            found.append(pairs)
    return found[0] if len(found) == 1 else {}


def is_list(tensors: Set) -> bool:
    return all(inner.isdecimal() for inner in tensors)


def by_position(
    average: Set, raw: Set, checkpoint: LazyCheckpoint, another: LazyCheckpoint
) -> Pairs:
    """For a list in the model's order, if its shapes fit one way only and the values agree."""
    listed = [average[index] for index in sorted(average, key=int)]
    for names in _what_a_list_may_hold(list(raw.values()), checkpoint, another):
        earliest = _first_fit(listed, names, checkpoint)
        if earliest and earliest == _first_fit(listed[::-1], names[::-1], checkpoint):
            return earliest if all(_relations(earliest, checkpoint)) else {}
    return {}


def is_frozen(name: str, checkpoint: LazyCheckpoint, another: LazyCheckpoint) -> bool:
    has_it = name in another.weights or name in another.extras
    is_another = another is not checkpoint
    return is_another and has_it and lazy.equal(another.get(name), checkpoint.get(name))


def _what_a_list_may_hold(
    names: list[str], checkpoint: LazyCheckpoint, another: LazyCheckpoint
) -> Iterator[list[str]]:
    """The whole state dict, the parameters, or those that are trained."""
    yield names
    every, first_names = set(names), {checkpoint.get(name): name for name in reversed(names)}
    parameters = [
        name
        for name in names
        if first_names[checkpoint.get(name)] == name
        and checkpoint.get(name).like.is_floating_point()
        if not name.endswith(_STATISTICS) and not averageable.is_derived(name, every)
    ]
    yield parameters
    yield [name for name in parameters if not is_frozen(name, checkpoint, another)]


def _first_fit(listed: Sequence[str], names: Sequence[str], checkpoint: LazyCheckpoint) -> Pairs:
    pairs, remaining = {}, iter(names)
    for entry in listed:
        shape = checkpoint.get(entry).like.shape
        pairs[entry] = next((n for n in remaining if checkpoint.get(n).like.shape == shape), "")
    return pairs if all(pairs.values()) else {}


def _relations(pairs: Pairs, checkpoint: LazyCheckpoint) -> list[bool]:
    """For each matrix that can tell, whether it is like its raw weight, as an average is."""
    tensors = ([checkpoint.get(name) for name in pair] for pair in pairs.items())
    matrices = (pair for pair in tensors if pair[0].like.dim() > 1)
    large = (pair for pair in matrices if pair[0].like.numel() >= _LEAST_VALUES)
    found = (lineage.correlation(*map(lazy.sample, pair)) for pair in large)
    return [value >= lineage.LEAST_CORRELATION for value in found if value is not None]


def _by_plain_name(tensors: Set) -> Set:
    """Without a wrapper's prefix, and without the dots, which `LitEma` drops."""
    plain = {clean_name(inner).removeprefix("module."): name for inner, name in tensors.items()}
    undotted = {inner.replace(".", ""): name for inner, name in plain.items()}
    return undotted if len(undotted) == len(plain) else plain
