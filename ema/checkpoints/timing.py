"""The step of each of a run's checkpoints, or at least their order."""

import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ema.checkpoints import names
from ema.checkpoints.base import LazyCheckpoint

MAX_STEPS = 10_000_000  # a schedule is evaluated at each
MAY_COUNT_EPOCHS = "the numbers in the names may count epochs or saves"
_TOO_LARGE = "the names' numbers are too large for steps"

_STEP, _EPOCH = r"(global)?(steps?|iters?|iterations?|updates?|it|ba)", r"e|ep|epochs?"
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
    own_names = own_names_of([saved.path for saved in checkpoints])
    columns = _numbers(own_names)
    stated = _of_all([saved.step for saved in checkpoints])
    epochs = _of_all([saved.epoch for saved in checkpoints]) or _column(columns, _EPOCH)
    bare = _bare_numbers(own_names)
    named = _column(columns, _STEP)
    if _count_up(stated, epochs):
        return Timing(stated, stated)
    if _count_up(named, epochs):
        return Timing(named, named, note="The steps are from the names.")
    orders: list[tuple[list[Any], str]] = [
        (epochs, "the checkpoints count epochs, not steps"),
        (_dates(own_names), "the checkpoints have dates, not steps"),
        (
            [*zip(epochs, stated or named or bare, strict=False)],
            "their count may restart in each epoch",
        ),
        (bare, MAY_COUNT_EPOCHS if max(bare, default=0) <= MAX_STEPS else _TOO_LARGE),
    ]
    counted = _of_all([saved.optimizer_steps for saved in checkpoints])
    for order, why_no_steps in orders:
        # An optimizer that was made anew counts from 0 again, which only another order shows.
        if _all_differ(order) and _count_up(counted, order):
            return Timing(counted, counted, note="The steps are the optimizer's count.")
        if _all_differ(order):
            return Timing(None, order, why_no_steps)
    return Timing(why_no_steps="no unique step could be inferred for each checkpoint")


def are_named_as_runs(checkpoints: list[LazyCheckpoint]) -> bool:
    """Whether they differ in a seed or the like, or lie in folders that do not count saves."""
    own_names = own_names_of([saved.path for saved in checkpoints])
    if _column(_numbers(own_names), _OF_A_RUN):
        return True
    if not any(map(is_named_by_count, own_names)) and len(set(map(settings_in, own_names))) > 1:
        return True
    in_folders = [
        name.partition("/")
        for name, saved in zip(own_names, checkpoints, strict=True)
        if "/" in name or saved.path.is_dir()
    ]
    folders = [folder for folder, _, _ in in_folders]
    if len(set(folders)) < len(folders):
        return True
    if not folders or any(map(is_named_by_count, folders)):
        return False
    if any(is_named_by_count(inner) for _, _, inner in in_folders):
        return True
    # Numbered folders are a sweep's jobs if their steps do not rise with those numbers.
    order = _dates(folders) or _bare_numbers(folders)
    stated = _of_all([saved.step for saved in checkpoints])
    return len(order) < len(checkpoints) or bool(stated and not _count_up(stated, order))


def count_saves(paths: list[Path]) -> bool:
    """Whether the names have numbers that could count one run's saves."""
    own_names = own_names_of(paths)
    numbered = [name for name in own_names if names.numbers(name)]
    return any(map(is_named_by_count, own_names)) or bool(numbered and _numbers(numbered))


def settings_in(name: str) -> tuple[str, ...]:
    """
    >>> settings_in("net_lr3e-4_seed=2_step100.pt")
    ('lr3e-4', 'seed=2')
    """
    number = r"\d*\.?\d+(?:e-\d+)?"
    return tuple(re.findall(rf"(?<![a-z])(?:{_OF_A_RUN}|{_SETTING})[-_=]?{number}", name.lower()))


def is_named_by_count(name: str) -> bool:
    """Whether the name says that it is one of a run's saves."""
    words = rf"{_STEP}|{_EPOCH}|checkpoint|ckpt"
    return any(re.fullmatch(words, word) for word in names.numbers(name))


def own_names_of(paths: list[Path]) -> list[str]:
    """Each path without the folders that all share."""
    whole = [Path(os.path.normpath(path.absolute())) for path in paths]
    shared = os.path.commonpath([path.parent for path in whole])
    return [path.relative_to(shared).as_posix() for path in whole]


def _numbers(own_names: list[str]) -> dict[str, list[int]]:
    """By their word, the numbers that every name has and that are not all the same."""
    found = [names.numbers(name) for name in own_names]
    columns: dict[str, Any] = {word: [each.get(word) for each in found] for word in found[0]}
    return {word: c for word, c in columns.items() if None not in c and len(set(c)) > 1}


def _column(columns: dict[str, list[int]], words: str) -> list[int]:
    return next((column for word, column in columns.items() if re.fullmatch(words, word)), [])


def _dates(own_names: list[str]) -> list[tuple[int, ...]]:
    return _of_all([names.date_in(name) for name in own_names])


def _bare_numbers(own_names: list[str]) -> list[int]:
    """The only numbers that could count something, though no word says what."""
    if len({tuple(names.CALENDAR_WORD.findall(name.lower())) for name in own_names}) > 1:
        return []  # they are days of different months, or hours of a 12-hour clock
    found = [
        column
        for word, column in _numbers(own_names).items()
        if not re.fullmatch(f"{_NO_COUNT}|{_EPOCH}|{_STEP}", word)
    ]
    return found[0] if len(found) == 1 and _all_differ(found[0]) else []


def _count_up(steps: list[int], order: list[Any]) -> bool:
    """Whether they are steps of the run, and do not restart in that order, if there is one."""
    by_step = [time for _, time in sorted(zip(steps, order, strict=False))]
    return _all_differ(steps) and all(a <= b for a, b in pairwise(by_step))


def _of_all(values: list[Any]) -> list[Any]:
    """Empty unless every checkpoint has one."""
    return [] if None in values else values


def _all_differ(values: list[Any]) -> bool:
    return bool(values) and len(set(values)) == len(values)
