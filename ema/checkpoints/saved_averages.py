"""Which of a checkpoint's sets are averages that its run kept, and of which other sets."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ema.checkpoints import signs
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.pairing import Pairing, Pairs, Set, is_list

_RAW = {"model", "net", "network", "module", "student", "online"}
_MOST_PARTS = 10  # a smaller part of an average is a layer, and no model


class SavedAverages:
    """An average goes with the set that has its names and a fitting label. Failing that, it goes
    with the only set or submodule that fits it in shapes and in values.

    Attributes:
        by_raw: by the label of a raw set and then by that of its average, their tensors in pairs.
        unpaired: the labels of the averages that seem to be of the weights, but have no such fit.
    """

    def __init__(
        self, sets: dict[str, Set], checkpoint: LazyCheckpoint, another: LazyCheckpoint
    ) -> None:
        self._sets, self._checkpoint = sets, checkpoint
        self._pairing = Pairing(checkpoint, another)
        labels = list(filter(self._is_average, sets))
        averaged = names_in(sets, labels)
        self._raw = {
            label: {inner: name for inner, name in tensors.items() if name not in averaged}
            for label, tensors in sets.items()
        }
        self.by_raw: dict[str, dict[str, Pairs]] = {}
        self.unpaired: list[str] = []
        for label in labels:
            self._place(label)

    def _is_average(self, label: str) -> bool:
        checkpoint, tensors = self._checkpoint, self._sets[label]
        is_an_average = checkpoint.has_no_raw and checkpoint.label == checkpoint.average_label
        if label == checkpoint.label:
            return is_an_average
        if "teacher" in label.lower() and self._pairing.is_frozen(tensors.values()):
            return False  # that of a distillation
        if is_beside(tensors, checkpoint):
            others = self._sets
            return label == checkpoint.average_label or signs.names_averaged_weights(label, others)
        # Among the weights, weaker words name ordinary layers too.
        return not is_an_average and signs.names_an_average(label)

    def _place(self, label: str) -> None:
        whole, pairing = self._sets[label], self._pairing
        beside, parts = is_beside(whole, self._checkpoint), self._parts(whole)
        fits, is_ambiguous = self._by_label_and_names(label), False
        if not fits and (beside or self._is_as_large_as_the_model(whole)):
            each = [self._by_values(whole, needs_proof=not beside)]
            if not each[0]:
                each = [self._by_values(part, needs_proof=not beside) for part in parts]
            fits = [found[0] for found in each if len(found) == 1]
            is_ambiguous = any(len(found) > 1 for found in each)
        for raw, pairs in fits:
            self.by_raw.setdefault(raw, {}).setdefault(label, {}).update(pairs)
        left = set(whole.values()).difference(*(pairs for _, pairs in fits))
        is_listed = any(map(is_list, [whole, *parts])) and self._is_as_large_as_the_model(whole)
        if (beside or is_listed or is_ambiguous) and self._look_like_weights(pairing.trained(left)):
            self.unpaired.append(label)

    def _by_label_and_names(self, label: str) -> list[tuple[str, Pairs]]:
        """A layer may be called `ema` and look like another, so the labels must go together too."""
        own = self._checkpoint.label
        named = [other for other in self._raw if _words(other) <= _words(label)]
        usual = [other for other in self._raw if other == own or _words(other) & _RAW]
        for other in [] if label == own else named + usual:
            if pairs := self._pairing.by_name(self._sets[label], self._raw[other]):
                return [(other, pairs)]
        return []

    def _by_values(self, average: Set, needs_proof: bool) -> list[tuple[str, Pairs]]:
        """Every fit. The weights include their submodules."""
        checkpoint, pairing, found = self._checkpoint, self._pairing, []
        for label, raw in self._raw.items():
            if label != checkpoint.label and not is_beside(raw, checkpoint):
                continue
            if is_list(average):
                ways = [pairing.by_position(average, raw)]
            else:
                ways = list(pairing.in_submodules(average, raw))
            found += [(label, pairs) for pairs in ways if pairing.values_agree(pairs, needs_proof)]
        return [fit for fit in found if fit[0] == checkpoint.label] or found

    def _parts(self, average: Set) -> list[Set]:
        """Its class may keep it in a submodule or a list, and a raw copy beside that.

        That copy comes first, as the last part with a weight is the one that can be asked for.
        """
        parts: dict[str, Set] = defaultdict(dict)
        for inner, name in average.items():
            part, _, rest = inner.partition(".")
            parts[part][rest] = name
        least = self._pairing.size(average.values()) / _MOST_PARTS
        ordered = (parts[part] for part in sorted(parts, key=signs.names_an_average))
        return [p for p in ordered if "" not in p and self._pairing.size(p.values()) >= least]

    def _is_as_large_as_the_model(self, average: Set) -> bool:
        """As a layer that is called `ema` is not."""
        trained = self._pairing.trained(self._raw[self._checkpoint.label].values())
        return 2 * self._pairing.size(average.values()) > self._pairing.size(trained)

    def _look_like_weights(self, names: list[str]) -> bool:
        """As a running mean of features or of a loss does not."""
        shapes = map(self._pairing.shape, self._raw[self._checkpoint.label].values())
        matrices = {shape for shape in shapes if len(shape) > 1}
        return len(names) > 1 and not matrices.isdisjoint(map(self._pairing.shape, names))


def names_in(sets: dict[str, Set], labels: Iterable[str]) -> set[str]:
    return {name for label in labels for name in sets[label].values()}


def is_beside(tensors: Set, checkpoint: LazyCheckpoint) -> bool:
    """Whether the set is no part of the model's weights."""
    return all(name in checkpoint.extras for name in tensors.values())


def _words(label: str) -> set[str]:
    return set(re.findall(r"[a-z\d]+", label.lower()))
