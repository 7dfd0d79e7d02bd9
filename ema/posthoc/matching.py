"""Which tensors of several checkpoints go together, and whether they are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from ema import averageable
from ema.checkpoints import lazy, lora
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.lazy import LazyTensor
from ema.checks import some
from ema.engine.naming import clean_name


@dataclass
class Matched:
    """By their names in the last checkpoint."""

    sources: dict[str, list[LazyTensor]] = field(default_factory=dict)
    """Each checkpoint's tensor, or the last one's alone if the others do not matter."""
    averaged: set[str] = field(default_factory=set)
    """Any other with several sources holds quantized weights, which must be the same in all."""
    unmatched: list[str] = field(default_factory=list)
    """The extras that not every checkpoint has."""
    not_in_the_last: list[str] = field(default_factory=list)
    """The extras that only others have."""


def match(checkpoints: Sequence[LazyCheckpoint], needed: set[str]) -> Matched:
    """The model's weights must be in every checkpoint, and so must the `needed` extras."""
    *others, last = checkpoints
    for checkpoint in checkpoints:
        if not checkpoint.weights:
            raise ValueError(f"{checkpoint.path} holds no weights; leave it out")
    own, names, matched = _Names(last), set(last.keys()), Matched()
    theirs = [_Names(other) for other in others]
    for other in theirs:
        other.refuse_what_is_lost(own)
    extras = (name for other in others for name in other.extras if name not in names)
    matched.not_in_the_last = list(dict.fromkeys(extras))
    pairs = lora.pairs(names)
    factors = {name for pair in pairs for name in (pair.down, pair.up)}
    alphas = {pair.alpha for pair in pairs}
    for name in last.keys():  # noqa: SIM118
        final, found = last.get(name), [other.find(name, own) for other in theirs]
        matched.sources[name] = [final]
        likes = [tensor.like for tensor in (*found, final) if tensor]
        if name in alphas or _comes_from_the_last(name, likes, names):
            continue
        if problem := _mismatch(name, found, checkpoints, any_rank=name in factors):
            if name in last.weights or name in needed:
                raise ValueError(f"{problem}; {_advice(name)}")
            matched.unmatched.append(name)
            continue
        matched.sources[name] = [*filter(None, found), final]
        if all(map(is_float, likes)):
            matched.averaged.add(name)
    _refuse_new_ties(matched, last)
    return matched


def _refuse_new_ties(matched: Matched, last: LazyCheckpoint) -> None:
    """The output has one tensor for tied weights, so they must have one mean."""
    first_names: dict[LazyTensor, str] = {}
    for name in filter(matched.averaged.__contains__, last.weights):
        if (twin := first_names.setdefault(last.weights[name], name)) == name:
            continue
        for one, other in zip(matched.sources[name], matched.sources[twin], strict=True):
            if not lazy.equal(one, other):
                problem = f"{twin} and {name} are tied in {last.path}, but differ in {one.path}"
                raise ValueError(f"{problem}; leave that out or, in a soup, give it last")


def is_float(like: Tensor) -> bool:
    return averageable.is_continuous(like) and not averageable.is_quantized(like)


class _Names:
    """A checkpoint's tensors by their names without those of DDP and torch.compile."""

    def __init__(self, checkpoint: LazyCheckpoint) -> None:
        self.checkpoint = checkpoint
        self._wrapped = all(clean_name(name).startswith("module.") for name in checkpoint.weights)
        self.tensors = {self.plain(name): checkpoint.get(name) for name in checkpoint.keys()}  # noqa: SIM118

    def plain(self, name: str) -> str:
        return clean_name(name).removeprefix("module." if self._wrapped else "")

    def find(self, name: str, owner: "_Names") -> LazyTensor | None:
        """Ours for one of the owner's. A tied weight may be stored under its other name alone."""
        if (plain := owner.plain(name)) in self.tensors:
            return self.tensors[plain]
        if name not in owner.checkpoint.weights:
            return None
        wanted = owner.tensors[plain]
        shared = (other for other in owner.tensors if other in self.tensors)
        tied = (self.tensors[other] for other in shared if lazy.equal(owner.tensors[other], wanted))
        # Two biases of zeros are equal without being tied.
        return next((t for t in tied if not _is_constant(wanted) or lazy.equal(t, wanted)), None)

    def refuse_what_is_lost(self, last: "_Names") -> None:
        """The output is laid out like the last checkpoint, so that must have all our weights."""
        weights = self.checkpoint.weights
        absent = (
            name
            for name, tensor in weights.items()
            if not _comes_from_the_last(name, [tensor.like], set()) and not last.find(name, self)
        )
        if lacking := list(islice(absent, 3)):
            problem = f"{last.checkpoint.path} lacks {some(lacking)}"
            raise ValueError(f"{problem}, which {self.checkpoint.path} has; {_advice(lacking[0])}")


def _advice(name: str) -> str:
    if "lora" in name:
        return "give adapters of the same layers, or merge each into its model and average those"
    return "average checkpoints of one model"


def _is_constant(tensor: LazyTensor) -> bool:
    first = next(lazy.chunks(tensor.like), None)
    return first is None or len(tensor.read(first).double().unique()) == 1


def _comes_from_the_last(name: str, likes: list[Tensor], names: set[str]) -> bool:
    """An index that one file stores as floats is still an index."""
    if averageable.is_derived(name, names) or averageable.is_counter(name, likes[-1]):
        return True
    others = [like for like in likes if not is_float(like)]
    return bool(others) and not any(averageable.may_be_quantized(name, like) for like in others)


def _mismatch(
    name: str, found: list[LazyTensor | None], checkpoints: Sequence[LazyCheckpoint], any_rank: bool
) -> str | None:
    *others, last = checkpoints
    wanted = _kind(last.get(name).like)
    for tensor, other in zip(found, others, strict=True):
        if tensor is None:
            return f"{other.path} lacks {name}, which {last.path} has"
        if not any_rank and (own := _kind(tensor.like)) != wanted:
            return f"{name} is {own} in {other.path}, but {wanted} in {last.path}"
    return None


def _kind(like: Tensor) -> str:
    """What must match between checkpoints. Floats of different widths may be mixed."""
    kind = "float" if is_float(like) and not like.is_complex() else like.dtype
    return f"{str(kind).removeprefix('torch.')} of shape {tuple(like.shape)}"
