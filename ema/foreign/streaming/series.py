"""Finding a run's checkpoints, and the step of each."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

from ema.checks import check_count, some
from ema.foreign import files
from ema.foreign.streaming import distributed, folders, names
from ema.foreign.streaming.tensors import Saved

Source: TypeAlias = str | os.PathLike[str]

_OF_A_MODEL = (*files.WEIGHT_FILES, names.DISTRIBUTED, "model_index.json")
_STEP, _EPOCH = r"(global)?(steps?|iters?|iterations?|updates?|ba)", r"e|ep|epochs?"
_NO_TIME = r"seed|fold|run|trial|rank|v|version"


@dataclass
class Series:
    """Checkpoints in the order in which they were given or found."""

    checkpoints: list[Saved]
    steps: list[int] | None
    ranks: list[int]
    """What orders them in time: the steps, else any number that counts up, else their places."""
    why_no_steps: str = ""
    notes: list[str] = field(default_factory=list)

    def oldest_first(self) -> list[int]:
        return sorted(range(len(self.ranks)), key=self.ranks.__getitem__)

    def only(self, places: list[int]) -> "Series":
        ranks = [self.ranks[place] for place in places]
        checkpoints = [self.checkpoints[place] for place in places]
        return replace(self, checkpoints=checkpoints, steps=self.steps and ranks, ranks=ranks)


def find(sources: Source | Iterable[Source], steps: Sequence[int] | None = None) -> Series:
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    matches = [path for source in listed for path in _matches(source)]
    paths, notes = [], []
    for path in matches:
        inside, passed_over = _checkpoints_in(path, alone=len(matches) == 1)
        paths += inside
        notes += [f"Left out, with no number in the name: {some(passed_over)}."] * bool(passed_over)
    if not paths:
        raise ValueError("there are no checkpoints to average; give files, a glob or their folder")
    seen: dict[Path, Path] = {}
    for path in paths:
        if seen.setdefault(path.resolve(), path) is not path:
            raise ValueError(f"{path} is given twice; to give it more weight, use `coefficients`")
    series = _timed([folders.read(path) for path in paths])
    series.notes = notes + series.notes * (steps is None)
    if steps is not None:
        steps = [check_count(step, "a step", least=0) for step in steps]
        check_pairing(series, steps, "steps", risky=steps == sorted(steps))
        if not _tell_apart(steps):
            raise ValueError("two of the steps are the same; give each checkpoint its own")
        return Series(series.checkpoints, steps, steps, notes=series.notes)
    return series


def check_pairing(series: Series, values: Sequence[Any], what: str, risky: bool) -> None:
    """Values go with the checkpoints in the order given, which a shell's glob gets wrong."""
    paths = [saved.path for saved in series.checkpoints]
    if len(values) != len(paths):
        problem = f"there are {len(values)} {what} for {len(paths)} checkpoints ({some(paths)})"
        raise ValueError(f"{problem}; give one for each")
    by_alphabet = [str(path) for path in paths] == sorted(map(str, paths))
    if risky and by_alphabet and paths != sorted(paths, key=names.in_numeric_order):
        raise ValueError(
            f"the checkpoints are in alphabetical order ({some(paths, 3)}), so the {what} may not "
            "be in theirs; put the glob in quotes, which gives numeric order"
        )


def _matches(source: Source) -> list[Path]:
    path = Path(source).expanduser()
    if path.exists():
        return [path.parent if path.name.endswith(files.INDEX) else path]
    found = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    found = [match.parent if match.name.endswith(files.INDEX) else match for match in found]
    if not (found := sorted(filter(folders.holds_weights, found), key=names.in_numeric_order)):
        raise ValueError(f"{source} does not exist, and matches no checkpoint; check the path")
    return found


def _checkpoints_in(path: Path, alone: bool) -> tuple[list[Path], list[str]]:
    """The path itself, or the checkpoints that it holds and the names of any others."""
    if not path.is_dir():
        return [path], []
    children = sorted(filter(folders.holds_weights, path.iterdir()), key=names.in_numeric_order)
    if any((path / name).exists() for name in _OF_A_MODEL):
        # The Trainer saves the final model beside its checkpoints.
        own = [child for child in children if re.fullmatch(r"checkpoint-\d+", child.name)]
        return own if alone and own else [path], []
    if inner := [c for c in children if c.is_dir() and re.fullmatch("checkpoints?", c.name)]:
        return _checkpoints_in(inner[0], alone)
    if own := list(filter(distributed.is_ours, children)):  # beside them lie best weights
        return own, []
    kinds = defaultdict(list)
    for child in children:
        kinds[re.sub(r"-?\d+(\.\d+)?k?", "#", child.name)].append(child)
    numbered = [kind for pattern, kind in kinds.items() if "#" in pattern]
    if not any(kind[1:] for kind in numbered):
        return children if alone and children else [path], []
    if numbered[1:]:
        examples = some(kind[0].name for kind in numbered)
        raise ValueError(
            f"{path} holds several kinds of checkpoint ({examples}); give a glob for one"
        )
    return numbered[0], [child.name for child in children if child not in numbered[0]]


def _timed(checkpoints: list[Saved]) -> Series:
    steps: list[Any] = [saved.step for saved in checkpoints]
    epochs: list[Any] = [saved.epoch for saved in checkpoints]
    if _tell_apart(steps):
        by_step = [epoch for _, epoch in sorted(zip(steps, epochs, strict=True))]
        if None in epochs or all(a <= b for a, b in pairwise(by_step)):  # else they restart
            return Series(checkpoints, steps, steps)
    counters = _counters([saved.path for saved in checkpoints])
    named = [word for word in counters if re.fullmatch(_STEP, word)]
    words = named or [word for word in counters if not re.fullmatch(_NO_TIME, word)]
    if len(words) == 1:
        counts = counters[words[0]]
        like_epochs = epochs in (counts, [count - 1 for count in counts])
        if named or not (like_epochs or re.fullmatch(_EPOCH, words[0])):
            return Series(checkpoints, counts, counts, notes=["The steps are from the names."])
        epochs = counts
    if _tell_apart(epochs):
        return Series(checkpoints, None, epochs, "the checkpoints count epochs, not steps")
    why = "neither the checkpoints nor their names tell a step of its own for each"
    return Series(checkpoints, None, steps if None not in steps else list(range(len(steps))), why)


def _counters(paths: list[Path]) -> dict[str, list[int]]:
    """By the word before them, the numbers that every name has and no two share."""
    parts = [path.absolute().parts for path in paths]
    common = Path(os.path.commonpath([path.absolute() for path in paths]))
    shared = min(len(common.parts), len(parts[0]) - 1)
    found = [names.numbers("/".join(own[shared:])) for own in parts]
    columns: dict[str, Any] = {word: [each.get(word) for each in found] for word in found[0]}
    return {word: column for word, column in columns.items() if _tell_apart(column)}


def _tell_apart(counts: list[Any]) -> bool:
    return None not in counts and len(set(counts)) == len(counts)
