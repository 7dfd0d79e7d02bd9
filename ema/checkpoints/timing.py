"""The step of each of a run's checkpoints, or at least their order."""

import os
import re
import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ema.checkpoints import names
from ema.checkpoints.base import LazyCheckpoint

MAX_STEPS = 10_000_000  # a schedule is evaluated at each
_MOST_EPOCHS_APART = 499  # nobody saves more rarely, so numbers further apart are no epochs
MAY_COUNT_EPOCHS = "the numbers in the names may count epochs or saves"

_STEP, _EPOCH = r"(global)?(steps?|iters?|iterations?|updates?|ba)", r"e|ep|epochs?"
_OF_A_RUN = r"seed|fold|run|trial|job|exp|version"
_SETTING = r"lr|wd|bs|r|rank|size|dropout"
_NO_COUNT = rf"{_OF_A_RUN}|{_SETTING}|v|\w*(acc|accuracy|loss|score)"


class Timing(NamedTuple):
    steps: list[int] | None = None
    times: list[Any] | None = None
    """What orders the checkpoints: the steps, or anything else that counts up."""
    why_no_steps: str = ""
    note: str = ""


def infer(checkpoints: list[LazyCheckpoint]) -> Timing:
    """What the checkpoints say comes first, and then what their names say."""
    own_names = _own_names([saved.path for saved in checkpoints])
    columns = _numbers(own_names)
    stated: list[Any] = [saved.step for saved in checkpoints]
    epochs: list[Any] = [saved.epoch for saved in checkpoints]
    if None in epochs:
        epochs = _column(columns, _EPOCH) or epochs
    if _count_up(stated, epochs):
        return Timing(stated, stated)
    bare, dates = _bare_numbers(columns), [names.date_in(name) for name in own_names]
    named: list[Any] = _column(columns, _STEP) or (bare if _can_only_be_steps(bare) else [None])
    if _count_up(named, epochs):
        return Timing(named, named, note="The steps are from the names.")
    in_optimizer: list[Any] = [saved.optimizer_steps for saved in checkpoints]
    order = next(filter(_all_differ, (epochs, dates, bare)), None)
    # An optimizer that was made anew counts from 0 again, which only another order would show.
    if order and _count_up(in_optimizer, order):
        return Timing(in_optimizer, in_optimizer, note="The steps are the optimizer's count.")
    if order is epochs:
        return Timing(None, epochs, "the checkpoints count epochs, not steps")
    if order is dates:
        return Timing(None, dates, "the checkpoints have dates, not steps")
    for counts in (stated, named, bare):
        if None not in counts + epochs and _all_differ(
            pairs := [*zip(epochs, counts, strict=True)]
        ):
            return Timing(None, pairs, "their count may restart in each epoch")
    if order is bare:
        too_large = "the names' numbers are too large for steps"
        return Timing(None, bare, too_large if max(bare) > MAX_STEPS else MAY_COUNT_EPOCHS)
    return Timing(why_no_steps="no unique step could be inferred for each checkpoint")


def are_named_as_runs(paths: list[Path]) -> bool:
    """Whether they differ in a seed or the like, or lie in folders that do not count saves.

    >>> def of(*paths):
    ...     return are_named_as_runs([Path(path) for path in paths])
    >>> of("seed1.pt", "seed2.pt"), of("a/step-1.pt", "b/step-2.pt"), of("1/w.pt", "2/w.pt")
    (True, True, False)
    """
    own_names = _own_names(paths)
    if _column(_numbers(own_names), _OF_A_RUN):
        return True
    is_a_setting = re.compile(rf"(?<![a-z])({_SETTING})[-_=]?\.?\d").search
    if all(is_a_setting(name) and not is_named_by_count(name) for name in own_names):
        return True
    folders = [
        name.partition("/")[0]
        for name, path in zip(own_names, paths, strict=True)
        if "/" in name or path.is_dir()
    ]
    counts = (any(not re.fullmatch(_NO_COUNT, w) for w in names.numbers(name)) for name in folders)
    return not all(counts) or len(set(folders)) < len(folders)


def is_named_by_count(name: str) -> bool:
    """Whether the name says that it is one of a run's saves."""
    words = rf"{_STEP}|{_EPOCH}|checkpoint|ckpt"
    return any(re.fullmatch(words, word) for word in names.numbers(name))


def _can_only_be_steps(numbers: list[Any]) -> bool:
    if None in numbers or max(numbers) > MAX_STEPS:
        return False
    return statistics.median(b - a for a, b in pairwise(sorted(numbers))) > _MOST_EPOCHS_APART


def _own_names(paths: list[Path]) -> list[str]:
    """Each path without the folders that all share."""
    whole = [Path(os.path.normpath(path.absolute())) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return [path.relative_to(shared).as_posix() for path in whole]


def _numbers(own_names: list[str]) -> dict[str, list[int]]:
    """By their word, the numbers that every name has and that are not all the same."""
    found = [names.numbers(name) for name in own_names]
    columns: dict[str, Any] = {word: [each.get(word) for each in found] for word in found[0]}
    return {word: c for word, c in columns.items() if None not in c and len(set(c)) > 1}


def _column(columns: dict[str, list[int]], words: str) -> list[int] | None:
    return next((column for word, column in columns.items() if re.fullmatch(words, word)), None)


def _bare_numbers(columns: dict[str, list[int]]) -> list[Any]:
    """The only numbers that could count something, though no word says what."""
    found = [
        column
        for word, column in columns.items()
        if _all_differ(column) and not re.fullmatch(f"{_NO_COUNT}|{_EPOCH}|{_STEP}", word)
    ]
    return found[0] if len(found) == 1 else [None]


def _count_up(steps: list[Any], order: list[Any]) -> bool:
    """Whether they are steps of the run, and do not restart in that order."""
    if not _all_differ(steps):
        return False
    by_step = [time for _, time in sorted(zip(steps, order, strict=True))]
    return None in order or all(a <= b for a, b in pairwise(by_step))


def _all_differ(counts: list[Any]) -> bool:
    return None not in counts and len(set(counts)) == len(counts)
