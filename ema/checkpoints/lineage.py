"""How checkpoints are related: the same save, saves of one run, or from one starting point."""

import json
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ema.checkpoints import lazy, signs, trainers
from ema.checkpoints.base import LazyCheckpoint

# Weights from different random starts correlate by about 0, and fine-tuned ones by over 0.9.
LEAST_CORRELATION = 0.2
_JUMP = 2  # how many times as far as its neighbours a checkpoint must lie from the one before


def are_equal(one: LazyCheckpoint, other: LazyCheckpoint) -> bool:
    if one.weights.keys() != other.weights.keys():
        return False
    if one.refusal or other.refusal or _distance(one, other):
        return False
    return all(lazy.equal(tensor, other.weights[name]) for name, tensor in one.weights.items())


def first_of_another_run(run: Sequence[LazyCheckpoint]) -> tuple[int, str] | None:
    """In checkpoints ordered by step: the first that does not go on from the one before, and why.

    A run that wrote over the start of a longer one leaves files that are newer than those of later
    steps. But so does copying a folder, so that counts only together with a second sign.
    """
    histories = [_history(saved) for saved in run]
    for place, (before, after) in enumerate(pairwise(run), start=1):
        earlier, later = histories[place - 1], histories[place]
        if earlier and later:
            if later[: len(earlier)] != earlier:
                return place, "their logs differ"
        elif setting := _changed_setting(before, after):
            return place, f"{setting} differs"
        elif before.written > after.written:
            if _settings(before) != _settings(after):
                return place, "the first was written later, with other settings"
            if _jumps(run, place):
                return place, "the first was written later, and the weights jump between them"
    return None


def are_unrelated(one: LazyCheckpoint, other: LazyCheckpoint) -> bool:
    """Whether their weights have so little in common that they cannot share a starting point."""
    if any("lora" in name for name in one.sample):  # its start is its base, and not its factors
        return False
    # Fewer values would correlate by chance.
    found = (correlation(own, theirs) for own, theirs in _pairs(one, other) if len(own) >= 16)
    known = [value for value in found if value is not None]
    return bool(known) and statistics.median(known) < LEAST_CORRELATION


def correlation(one: Tensor, other: Tensor) -> float | None:
    """Of two samples. None if either is constant."""
    value = torch.corrcoef(torch.stack([one, other]))[0, 1]
    return float(value) if value.isfinite() else None


def _jumps(run: Sequence[LazyCheckpoint], place: int) -> bool:
    def gap(end: int) -> int:
        return max(1, (run[end].step or end) - (run[end - 1].step or end - 1))

    if not 1 < place < len(run) - 1:  # at an end, a changing learning rate would explain it too
        return False
    sides = (place - 1, place + 1)
    usual = max(_distance(run[end - 1], run[end]) * max(1, gap(place) / gap(end)) for end in sides)
    return _distance(run[place - 1], run[place]) > _JUMP * usual


def _distance(one: LazyCheckpoint, other: LazyCheckpoint) -> float:
    squares = (float((own - theirs).square().nansum()) for own, theirs in _pairs(one, other))
    return sum(squares) ** 0.5


def _pairs(one: LazyCheckpoint, other: LazyCheckpoint) -> list[tuple[Tensor, Tensor]]:
    common = (name for name in one.sample if name in other.sample)
    pairs = ((one.sample[name], other.sample[name]) for name in common)
    return [(own, theirs) for own, theirs in pairs if own.shape == theirs.shape]


def _history(checkpoint: LazyCheckpoint) -> list[int]:
    """As text, in which NaN equals NaN."""
    if not (folder := checkpoint.path).is_dir():
        return []
    lists = (trainers.look_up(folder, place) for place in trainers.of(folder).history)
    return [hash(json.dumps(entry)) for entries in lists for entry in entries or ()]


def _changed_setting(one: LazyCheckpoint, other: LazyCheckpoint) -> str | None:
    """One that should have stayed fixed."""
    for place in trainers.of(one.path).fixed:
        own, theirs = (trainers.look_up(saved.path, place) for saved in (one, other))
        if own is not None and theirs is not None and own != theirs:
            return place.rpartition("/")[2]
    return None


def _settings(checkpoint: LazyCheckpoint) -> dict[Any, str]:
    content = trainers.content_of(checkpoint.path)
    found = {place: trainers.look_up(content, place) for place in trainers.of(content).settings}
    return {keys: repr(v) for keys, v in signs.walk(found) if isinstance(v, int | float | str)}
