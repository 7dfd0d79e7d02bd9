"""The sets of weights in a checkpoint, such as the raw ones and their EMA, and the one to take.

Libraries differ in which they load by default. So a set and the averages that were saved beside it
all get the same values in the output: those of the one that was asked for.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from ema import averageable
from ema.checkpoints import signs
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


def choose(checkpoint: LazyCheckpoint, wanted: str | None) -> Choice:
    sets, own = _sets(checkpoint), checkpoint.label
    averages = _averages(sets, checkpoint)
    raws = {label: tensors for label, tensors in sets.items() if label not in averages}
    found = {label: _raw_of(sets[label], label, raws, checkpoint) for label in averages}
    raw_of = {label: raw for label, raw in found.items() if raw}
    beside = [label for label in sets if checkpoint.extras.keys() >= set(sets[label].values())]
    if (wanted := own if wanted in (None, "raw") else str(wanted)) not in sets:
        known = some(dict.fromkeys([own, *raw_of.values(), *raw_of, *beside]), 10)
        problem = f"{checkpoint.path} has no weights called {wanted}"
        raise ArgumentError(problem, f"set {{}} to one of {known}", "weights")
    # A model that holds its own average as a submodule still needs all its weights.
    is_submodule = (
        wanted in (*raw_of, *raw_of.values()) and raw_of.get(wanted, wanted) not in beside
    )
    choice = Choice(sets[own if is_submodule else raw_of.get(wanted, wanted)], {}, [])
    for raw in dict.fromkeys(raw_of.values()):
        alike = [raw, *(label for label in raw_of if raw_of[label] == raw)]
        taken = wanted if wanted in alike else raw
        # An average may lack what it does not average, which then comes from the raw weights.
        sources = _by_plain_name(sets[raw]) | _by_plain_name(sets[taken])
        for label in alike:
            for plain, name in _by_plain_name(sets[label]).items():
                if plain in sources and _have_one_shape(checkpoint, name, sources[plain]):
                    choice.stand_ins[name] = sources[plain]
        choice.notes.append(
            f"The checkpoints hold {' and '.join(alike)}. This averages {taken}, and stores the "
            "result under each of these names."
        )
    held = set(choice.weights.values())
    apart = [label for label in (own, *beside) if not held.issuperset(sets[label].values())]
    if apart := [label for label in apart if label not in raw_of]:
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


def _averages(sets: dict[str, Set], checkpoint: LazyCheckpoint) -> list[str]:
    named = (label for label in sets if signs.names_averaged_weights(label, sets))
    found = dict.fromkeys([*named, checkpoint.average_label])
    return [label for label in sets if label in found and label != checkpoint.label]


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
