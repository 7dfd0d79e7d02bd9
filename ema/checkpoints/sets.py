"""The sets of weights in a checkpoint, such as the raw ones and their EMA, and the one to take.

Libraries differ in which they load by default. So a set and the averages that were saved beside it
all get the same values in the output: those of the one that was asked for.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import TypeAlias

from ema import averageable
from ema.checkpoints import lazy, signs
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checks import some
from ema.engine.naming import clean_name

Set: TypeAlias = dict[str, str]
"""By a tensor's name in the set, its name in the checkpoint."""

_RAW = {"model", "net", "network", "module", "student", "online"}


@dataclass
class Choice:
    weights: Set
    """What a file of the weights alone holds."""
    stand_ins: dict[str, str]
    """The tensors that get another's values, by their names in the checkpoint."""
    notes: list[str]


def choose(checkpoint: LazyCheckpoint, first: LazyCheckpoint, wanted: str | None) -> Choice:
    """For an output like `checkpoint`, which is the last of those that start with `first`."""
    sets, own = _sets(checkpoint), checkpoint.label
    groups = _with_their_averages(sets, checkpoint, first)
    beside = [label for label in sets if _is_beside(sets[label], checkpoint)]
    wanted = own if wanted is None or wanted == "raw" else wanted
    if wanted not in sets:
        known = some(dict.fromkeys([own, *chain.from_iterable(groups), *beside]), 10)
        problem = f"{checkpoint.path} has no weights called {wanted}"
        raise ArgumentError(problem, f"set {{}} to one of {known}", "weights")
    choice = Choice(sets[wanted], {}, [])
    for group in groups:
        raw, taken = group[0], wanted if wanted in group else group[0]
        if wanted in group:  # a model that holds its average as a submodule needs all its weights
            choice.weights = sets[raw if raw in beside else own]
        # An average may lack what it does not average, which then comes from the raw weights.
        sources = _by_plain_name(sets[raw]) | _by_plain_name(sets[taken])
        for plain, name in chain.from_iterable(
            _by_plain_name(sets[each]).items() for each in group
        ):
            if plain in sources and _have_one_shape(checkpoint, name, sources[plain]):
                choice.stand_ins[name] = sources[plain]
        choice.notes.append(
            f"The checkpoints hold {' and '.join(group)}. This averages {taken}, and stores the "
            "result under each of these names."
        )
    covered = {
        *choice.weights.values(),
        *(n for g in groups for each in g[1:] for n in sets[each].values()),
    }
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
        if name.startswith(f"{own}/") or averageable.is_extra_state(label):
            continue  # it is no weight, but belongs to one of the model's modules
        if inner or name in checkpoint.extras:
            sets[f"{own}.{own}" if label == own else label][inner] = name
    return {**sets, own: {name: name for name in checkpoint.weights}}


def _with_their_averages(
    sets: dict[str, Set], checkpoint: LazyCheckpoint, first: LazyCheckpoint
) -> list[list[str]]:
    """Each set that has averages, followed by those."""

    def is_average(label: str) -> bool:
        if "teacher" in label.lower() and _is_frozen(sets[label], checkpoint, first):
            return False
        if not _is_beside(sets[label], checkpoint):  # there, weaker words name ordinary layers too
            return signs.names_an_average(label)
        return label == checkpoint.average_label or signs.names_averaged_weights(label, sets)

    averages = [label for label in sets if label != checkpoint.label and is_average(label)]
    raws = {label: tensors for label, tensors in sets.items() if label not in averages}
    groups: dict[str, list[str]] = {}
    for label in averages:
        if raw := _raw_of(sets[label], label, raws, checkpoint):
            groups.setdefault(raw, [raw]).append(label)
    return list(groups.values())


def _is_beside(tensors: Set, checkpoint: LazyCheckpoint) -> bool:
    """Whether the set is no part of the model's weights."""
    return all(name in checkpoint.extras for name in tensors.values())


def _is_frozen(tensors: Set, checkpoint: LazyCheckpoint, first: LazyCheckpoint) -> bool:
    """As the teacher of a distillation is, which is no average."""
    if first is checkpoint or not set(first.keys()).issuperset(tensors.values()):
        return False
    return all(lazy.equal(first.get(name), checkpoint.get(name)) for name in tensors.values())


def _raw_of(
    average: Set, label: str, raw: dict[str, Set], checkpoint: LazyCheckpoint
) -> str | None:
    """The set that has all the average's tensors, by name and shape."""
    own = _by_plain_name(average)
    needed = {plain: name for plain, name in own.items() if checkpoint.get(name).like.numel() > 1}

    def fits(other: str) -> bool:
        theirs = _by_plain_name(raw[other])
        return all(
            theirs.get(plain, name) != name and _have_one_shape(checkpoint, name, theirs[plain])
            for plain, name in (needed or own).items()
        )

    # A layer may be called `ema` and look like another, so the names must go together too.
    named = [other for other in raw if _words(other) <= _words(label)]
    usual = [other for other in raw if other == checkpoint.label or _words(other) & _RAW]
    return next(filter(fits, named + usual), None)


def _by_plain_name(tensors: Set) -> Set:
    """Without a wrapper's prefix, and without the dots, which `LitEma` drops."""
    plain = {clean_name(inner).removeprefix("module."): name for inner, name in tensors.items()}
    undotted = {inner.replace(".", ""): name for inner, name in plain.items()}
    return undotted if len(undotted) == len(plain) else plain


def _have_one_shape(checkpoint: LazyCheckpoint, one: str, other: str) -> bool:
    return checkpoint.get(one).like.shape == checkpoint.get(other).like.shape


def _words(label: str) -> set[str]:
    return set(re.findall(r"[a-z\d]+", label.lower()))
