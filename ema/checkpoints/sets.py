"""The sets of weights in a checkpoint, such as the raw ones and their EMA, and the one to take.

Libraries differ in which they load by default. So a set and the averages that were saved beside it
all get the same values in the output: those of the one that was asked for.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from torch import Size

from ema import averageable
from ema.checkpoints import pairing, signs
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.pairing import Pairs, Set
from ema.checks import some

_RAW = {"model", "net", "network", "module", "student", "online"}


@dataclass
class Choice:
    weights: Set
    """What a file of the weights alone holds."""
    stand_ins: dict[str, str]
    """The tensors that get another's values, by their names in the checkpoint."""
    notes: list[str]
    refusal: ArgumentError | None = None
    """Why only the weights alone can be written."""


def choose(checkpoint: LazyCheckpoint, another: LazyCheckpoint, wanted: str | None) -> Choice:
    """For an output like `checkpoint`. `another` of its run shows which tensors are frozen."""
    sets, own = _sets(checkpoint), checkpoint.label
    saved = _SavedAverages(sets, checkpoint, another)
    beside = [label for label in sets if _is_beside(sets[label], checkpoint)]
    wanted = own if wanted is None or wanted == "raw" else wanted
    if wanted not in sets:
        known = [own, *saved.by_raw, *chain.from_iterable(saved.by_raw.values()), *beside]
        problem = f"{checkpoint.path} has no weights called {wanted}"
        raise ArgumentError(
            problem, f"set {{}} to one of {some(dict.fromkeys(known), 10)}", "weights"
        )
    choice = Choice(sets[wanted], {}, [])
    for raw, averages in saved.by_raw.items():
        if wanted in (raw, *averages):  # a model with its average as a submodule needs both
            choice.weights = sets[raw if raw in beside else own]
        # An average may lack what it does not average, which then comes from the raw weights.
        taken = {checkpoint.get(weight): name for name, weight in averages.get(wanted, {}).items()}
        for pairs in [{name: name for name in sets[raw].values()}, *averages.values()]:
            for name, weight in pairs.items():
                if (source := taken.get(checkpoint.get(weight), weight)) != name:
                    choice.stand_ins[name] = source
        choice.notes.append(
            f"The checkpoints hold {' and '.join([raw, *averages])}. This averages "
            f"{wanted if wanted in averages else raw}, and stores the result under each of these "
            "names."
        )
    if saved.unpaired and wanted not in saved.unpaired:
        label, left_out = saved.unpaired[0], _names_in(sets, saved.unpaired)
        choice.weights = {key: name for key, name in choice.weights.items() if name not in left_out}
        choice.refusal = ArgumentError(
            f"{label} in {checkpoint.path} seems to be an average of its weights but cannot be "
            "matched with them, so a library that loads it would get another average",
            f"write the weights alone, to a .safetensors file, or set {{}} to {label}",
            "weights",
        )
    covered = {*choice.weights.values(), *_names_in(sets, chain(*saved.by_raw.values()))}
    if apart := [label for label in (own, *beside) if not covered.issuperset(sets[label].values())]:
        choice.notes.append(
            f"Averaged on their own, and left out of a file of the weights alone: {some(apart)}."
        )
    return choice


def _sets(checkpoint: LazyCheckpoint) -> dict[str, Set]:
    """The weights, and whatever shares the start of its names: a key, a file or a submodule."""
    sets: dict[str, Set] = defaultdict(dict)
    own = checkpoint.label
    for name in checkpoint.keys():  # noqa: SIM118
        label, _, inner = name.rpartition("/") if "/" in name else name.partition(".")
        if averageable.is_extra_state(label):
            continue  # it is no weight, but belongs to one of the model's modules
        if inner or name in checkpoint.extras:
            sets[f"{own}.{own}" if label == own else label][inner] = name
    return {**sets, own: {name: name for name in checkpoint.weights}}


class _SavedAverages:
    """The averages that a run kept of its weights.

    Attributes:
        by_raw: by the label of a raw set and then by that of its average, their tensors in pairs.
        unpaired: the labels of those that have the weights' shapes, but fit no raw set.
    """

    def __init__(
        self, sets: dict[str, Set], checkpoint: LazyCheckpoint, another: LazyCheckpoint
    ) -> None:
        self._sets, self._checkpoint, self._another = sets, checkpoint, another
        labels = [label for label in sets if label != checkpoint.label and self._is_average(label)]
        averaged = _names_in(sets, labels)
        self._raw = {
            label: {inner: name for inner, name in tensors.items() if name not in averaged}
            for label, tensors in sets.items()
            if label not in labels
        }
        self.by_raw: dict[str, dict[str, Pairs]] = {}
        self.unpaired: list[str] = []
        for label in labels:
            if not self._pair(label, sets[label]):
                self._pair_parts(label)

    def _is_average(self, label: str) -> bool:
        checkpoint, tensors = self._checkpoint, self._sets[label]
        frozen = (pairing.is_frozen(name, checkpoint, self._another) for name in tensors.values())
        if "teacher" in label.lower() and all(frozen):  # that of a distillation
            return False
        if not _is_beside(tensors, checkpoint):  # there, weaker words name ordinary layers too
            return signs.names_an_average(label)
        return label == checkpoint.average_label or signs.names_averaged_weights(label, self._sets)

    def _pair(self, label: str, average: Set) -> bool:
        for raw, pairs in self._ways_to_pair(label, average):
            if pairs:
                self.by_raw.setdefault(raw, {}).setdefault(label, {}).update(pairs)
                return True
        return False

    def _ways_to_pair(self, label: str, average: Set) -> Iterator[tuple[str, Pairs]]:
        checkpoint, raw, own = self._checkpoint, self._raw, self._checkpoint.label
        # A layer may be called `ema` and look like another, so the labels must go together too.
        named = [other for other in raw if _words(other) <= _words(label)]
        usual = [other for other in raw if other == own or _words(other) & _RAW]
        for other in named + usual:
            yield other, pairing.by_name(average, raw[other], checkpoint)
        if not pairing.is_list(average):
            yield own, pairing.in_a_submodule(average, raw[own], checkpoint)
        elif self._has_the_weights_shapes(average):
            for other in named + usual:
                yield other, pairing.by_position(average, raw[other], checkpoint, self._another)

    def _pair_parts(self, label: str) -> None:
        """An average's class may keep it in a submodule or a list, and a raw copy beside that."""
        is_beside = _is_beside(whole := self._sets[label], self._checkpoint)
        parts: dict[str, Set] = defaultdict(dict)
        for inner, name in whole.items():
            part, _, rest = inner.partition(".")
            if rest and (is_beside or signs.names_an_average(part)):
                parts[part][rest] = name
        # Where two have the same weight, the last is the one that can be asked for.
        for part in sorted(parts, key=signs.names_an_average):
            self._pair(label, parts[part])
        paired = {name for each in self.by_raw.values() for name in each.get(label, ())}
        left = {inner: name for inner, name in whole.items() if name not in paired}
        is_no_layer = is_beside or any(map(pairing.is_list, [whole, *parts.values()]))
        if is_no_layer and self._has_the_weights_shapes(left):
            self.unpaired.append(label)

    def _has_the_weights_shapes(self, tensors: Set) -> bool:
        """A running mean of features or of a loss has not."""

        def shapes(tensors: Set) -> list[Size]:
            return [self._checkpoint.get(name).like.shape for name in tensors.values()]

        matrices = {shape for shape in shapes(self._raw[self._checkpoint.label]) if len(shape) > 1}
        return len(tensors) > 1 and not matrices.isdisjoint(shapes(tensors))


def _names_in(sets: dict[str, Set], labels: Iterable[str]) -> set[str]:
    return {name for label in labels for name in sets[label].values()}


def _is_beside(tensors: Set, checkpoint: LazyCheckpoint) -> bool:
    """Whether the set is no part of the model's weights."""
    return all(name in checkpoint.extras for name in tensors.values())


def _words(label: str) -> set[str]:
    return set(re.findall(r"[a-z\d]+", label.lower()))
