"""Which raw weight each tensor of a saved average is the average of."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TypeAlias

from torch import Size, Tensor

from ema import averageable
from ema.checkpoints import lazy, lineage
from ema.checkpoints.base import LazyCheckpoint
from ema.engine.naming import clean_name

Set: TypeAlias = dict[str, str]
"""By a tensor's name in the set, its name in the checkpoint."""
Pairs: TypeAlias = dict[str, str]
"""By the name of an average's tensor in the checkpoint, that of its raw weight."""

_STATISTICS = ("running_mean", "running_var")
_LEAST_VALUES = 256  # fewer may fail to correlate by chance
_SIGMAS = 4  # by chance, n values correlate by about 1 / sqrt(n)


class Pairing:
    """Ways to pair two sets, each empty if it fails, and what the values say of a result.

    `another` checkpoint of the run shows which tensors are frozen.
    """

    def __init__(self, checkpoint: LazyCheckpoint, another: LazyCheckpoint) -> None:
        self._checkpoint, self._another = checkpoint, another
        self._sample = cache(lazy.sample)

    def by_name(self, average: Set, raw: Set) -> Pairs:
        """An average may have a little of its own, such as its decay."""
        theirs = _by_plain_name(raw)
        pairs = {
            name: theirs[plain]
            for plain, name in _by_plain_name(average).items()
            if plain in theirs and self.shape(name) == self.shape(theirs[plain])
        }
        return pairs if 2 * self.size(pairs) > self.size(average.values()) else {}

    def in_submodules(self, average: Set, raw: Set) -> Iterator[Pairs]:
        """By name, in `raw` and in each of its submodules that has the average's largest tensor."""
        largest = max(average, key=lambda inner: self.size([average[inner]]))
        end = clean_name(largest).removeprefix("module.")
        for prefix in [key.removesuffix(end) for key in raw if f".{key}".endswith(f".{end}")]:
            inside = {k.removeprefix(prefix): n for k, n in raw.items() if k.startswith(prefix)}
            yield self.by_name(average, inside)

    def by_position(self, average: Set, raw: Set) -> Pairs:
        """For a list in the model's order, if its shapes fit in one way only."""
        listed = [average[index] for index in sorted(average, key=int)]
        for names in self._what_a_list_may_hold(list(raw.values())):
            earliest = self._first_fit(listed, names)
            if earliest and earliest == self._first_fit(listed[::-1], names[::-1]):
                return earliest
        return {}

    def values_agree(self, pairs: Pairs, needs_proof: bool) -> bool:
        """An average moves when its weights do, and its matrices correlate with theirs."""
        if not pairs or self.is_frozen(pairs) or self.is_frozen(pairs.values()):
            return False
        agreement, count = 0.0, 0
        for pair in (pair for pair in pairs.items() if len(self.shape(pair[0])) > 1):
            own, theirs = map(self._values, pair)
            if len(own) < 2 or (correlation := lineage.correlation(own, theirs)) is None:
                continue
            if correlation < lineage.LEAST_CORRELATION and len(own) >= _LEAST_VALUES:
                return False
            agreement, count = agreement + correlation * len(own), count + len(own)
        return agreement > _SIGMAS * count**0.5 or not needs_proof

    def is_frozen(self, names: Iterable[str]) -> bool:
        """Whether all of them are the same in another checkpoint."""
        return self._another is not self._checkpoint and all(map(self._is_unchanged, names))

    def trained(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.is_frozen([name])]

    def shape(self, name: str) -> Size:
        return self._checkpoint.get(name).like.shape

    def size(self, names: Iterable[str]) -> int:
        return sum(self.shape(name).numel() for name in names)

    def _is_unchanged(self, name: str) -> bool:
        other = self._another.weights.get(name) or self._another.extras.get(name)
        return other is not None and self._values(name).equal(self._sample(other))

    def _values(self, name: str) -> Tensor:
        return self._sample(self._checkpoint.get(name))

    def _what_a_list_may_hold(self, names: list[str]) -> Iterator[list[str]]:
        """The whole state dict, the parameters, or those that are trained."""
        yield names
        every, untied = set(names), dict[lazy.LazyTensor, str]()
        for name in names:
            untied.setdefault(self._checkpoint.get(name), name)
        parameters = [
            name
            for tensor, name in untied.items()
            if tensor.like.is_floating_point() and not name.endswith(_STATISTICS)
            if not averageable.is_derived(name, every)
        ]
        yield parameters
        yield self.trained(parameters)

    def _first_fit(self, listed: Sequence[str], names: Sequence[str]) -> Pairs:
        pairs, remaining = {}, iter(names)
        for entry in listed:
            pairs[entry] = next((n for n in remaining if self.shape(n) == self.shape(entry)), "")
        return pairs if all(pairs.values()) else {}


def is_list(tensors: Set) -> bool:
    return all(inner.isdecimal() for inner in tensors)


def _by_plain_name(tensors: Set) -> Set:
    """Without a wrapper's prefix, and without the dots, which `LitEma` drops."""
    plain = {clean_name(inner).removeprefix("module."): name for inner, name in tensors.items()}
    undotted = {inner.replace(".", ""): name for inner, name in plain.items()}
    return undotted if len(undotted) == len(plain) else plain
