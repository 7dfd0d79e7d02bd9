"""How checkpoints are related: the same save, saves of one run, or from one starting point."""

import json
import statistics
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations, pairwise
from typing import Any

import torch
from torch import Tensor

from ema.checkpoints import lazy, signs, trainers
from ema.checkpoints.base import LazyCheckpoint

# Weights from different random starts correlate by about 0, and fine-tuned ones by over 0.9.
LEAST_CORRELATION = 0.2
_JUMP = 2  # how many times as far as its neighbours a checkpoint must lie from the one before


class _Record:
    """What a checkpoint says of its run.

    Attributes:
        global_step: its step, if that is known not to restart in each epoch.
    """

    def __init__(self, checkpoint: LazyCheckpoint) -> None:
        self._content = trainers.content_of(checkpoint.path)
        self.trainer = trainers.of(self._content)
        self.global_step = None if self.trainer is trainers.ANY_OTHER else checkpoint.step

    @cached_property
    def history(self) -> list[int]:
        """As text, in which NaN equals NaN."""
        logs = (trainers.look_up(self._content, place) for place in self.trainer.history)
        return [hash(json.dumps(entry)) for log in logs for entry in log or ()]

    @cached_property
    def settings(self) -> dict[tuple[Any, ...], str]:
        found = {place: trainers.look_up(self._content, place) for place in self.trainer.settings}
        return {keys: repr(v) for keys, v in signs.walk(found) if isinstance(v, int | float | str)}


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
    records = [_Record(saved) for saved in run]
    for place, (before, after) in enumerate(pairwise(run), start=1):
        earlier, later = records[place - 1], records[place]
        if earlier.history and later.history:
            if later.history[: len(earlier.history)] != earlier.history:
                return place, "their logs differ"
        elif setting := _changed_setting(earlier, later):
            return place, f"{setting} differs"
        elif earlier.global_step and later.global_step and earlier.global_step > later.global_step:
            return place, "the later epoch has the earlier step"
        elif before.written > after.written:
            if earlier.settings != later.settings:
                return place, "the first was written later, with other settings"
            if _jumps(run, place) or are_unrelated(before, after):
                return place, "the first was written later, and the weights jump between them"
    return None


def is_each_of_its_own_run(checkpoints: Sequence[LazyCheckpoint]) -> bool:
    """By the settings that they record."""
    return all(_changed_setting(*pair) for pair in combinations(map(_Record, checkpoints), 2))


def newest_run(mixed: Sequence[LazyCheckpoint]) -> list[LazyCheckpoint]:
    """Of several runs' checkpoints, ordered by step: the last written, as far back as they fit."""
    places = sorted(range(len(mixed)), key=lambda place: mixed[place].written)
    run = [places.pop()]
    while places and places[-1] < run[0] and _may_precede(mixed[places[-1]], mixed[run[0]]):
        run.insert(0, places.pop())
    return [mixed[place] for place in run]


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


def _may_precede(before: LazyCheckpoint, after: LazyCheckpoint) -> bool:
    is_same_step = before.step is not None and before.step == after.step
    return not is_same_step and not first_of_another_run([before, after])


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


def _changed_setting(one: _Record, other: _Record) -> str | None:
    """One that should have stayed fixed."""
    changed = (keys for keys, own in one.settings.items() if other.settings.get(keys, own) != own)
    names = (str(key).rpartition("/")[2] for keys in changed for key in keys)
    return next((name for name in names if name in one.trainer.fixed), None)
