"""The sets of weights in a checkpoint, such as the raw ones and their EMA, and the one to take.

Libraries differ in which they load by default. So a set and the averages that were saved beside it
all get the same values in the output: those of the one that was asked for.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain

from ema import averageable
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.pairing import Pairs, Set
from ema.checkpoints.saved_averages import SavedAverages, is_beside, names_in
from ema.checks import some

_OF_AVERAGES = "The checkpoints hold an average and no raw weights, so this averages an average."


@dataclass
class Choice:
    weights: Set
    """What a file of the weights alone holds."""
    stand_ins: dict[str, str] = field(default_factory=dict)
    """The tensors that get another's values, by their names in the checkpoint."""
    notes: list[str] = field(default_factory=list)
    refusal: ArgumentError | None = None
    """Why only the weights alone can be written."""


def choose(checkpoint: LazyCheckpoint, another: LazyCheckpoint, wanted: str | None) -> Choice:
    """For an output like `checkpoint`. `another` of its run shows which tensors are frozen."""
    sets, own = _sets(checkpoint), checkpoint.label
    saved = SavedAverages(sets, checkpoint, another)
    averages = [label for each in saved.by_raw.values() for label in each]
    beside = [label for label in sets if is_beside(sets[label], checkpoint)]
    if wanted is None or wanted == "raw":
        wanted = next((raw for raw, each in saved.by_raw.items() if own in each), own)
    if wanted not in sets:
        known = some(dict.fromkeys([own, *saved.by_raw, *averages, *beside]), 10)
        problem = f"{checkpoint.path} has no weights called {wanted}"
        raise ArgumentError(problem, f"set {{}} to one of {known}", "weights")
    choice = Choice(sets[wanted])
    if checkpoint.has_no_raw and not averages:
        choice.notes.append(_OF_AVERAGES)
    for raw, each in saved.by_raw.items():
        if wanted in (raw, *each):  # a model that holds its average as a submodule needs both
            choice.weights = sets[raw if raw in beside else own]
        members = [{name: name for name in sets[raw].values()}, *each.values()]
        choice.stand_ins |= _stand_ins(members, each.get(wanted, {}), checkpoint)
        choice.notes.append(
            f"The checkpoints hold {' and '.join([raw, *each])}. This averages "
            f"{wanted if wanted in each else raw}, and stores the result under each of these names."
        )
    unpaired = names_in(sets, saved.unpaired)
    if saved.unpaired and wanted not in saved.unpaired:
        choice.weights = {key: name for key, name in choice.weights.items() if name not in unpaired}
        choice.refusal = _unpaired(saved.unpaired[0], checkpoint)
    covered = {*choice.weights.values(), *names_in(sets, averages), *unpaired}
    others = [label for label in (own, *beside) if not covered.issuperset(sets[label].values())]
    if apart := others + [label for label in saved.unpaired if label != wanted]:
        choice.notes.append(
            f"Averaged on their own, and left out of a file of the weights alone: {some(apart)}."
        )
    return choice


def _stand_ins(members: list[Pairs], taken: Pairs, checkpoint: LazyCheckpoint) -> dict[str, str]:
    """What the `taken` average lacks, as it does not average it, comes from the raw weights."""
    sources = {checkpoint.get(weight): name for name, weight in taken.items()}  # ties are one
    pairs = chain.from_iterable(member.items() for member in members)
    return {name: sources.get(checkpoint.get(weight), weight) for name, weight in pairs}


def _unpaired(label: str, checkpoint: LazyCheckpoint) -> ArgumentError:
    ending = ".pt" if checkpoint.path.suffix == ".safetensors" else ".safetensors"
    return ArgumentError(
        f"{label} in {checkpoint.path} seems to be an average of its weights but cannot be matched "
        "with them, so the output would hold two different averages",
        f"write the weights alone, to a {ending} file, or set {{}} to {label} to average each on "
        "its own",
        "weights",
    )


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
