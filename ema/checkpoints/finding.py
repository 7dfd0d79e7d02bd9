"""Which files and folders are the checkpoints that a user means."""

import fnmatch
import glob
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from ema.checkpoints import names, signs, timing
from ema.checkpoints.deepspeed_files import is_deepspeed, latest_tag
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.listing import holds_weights
from ema.checks import some

Source: TypeAlias = str | os.PathLike[str]

# A folder with such a file is one checkpoint, and no folder of checkpoints.
_OF_A_MODEL = re.compile(
    r"((diffusion_pytorch_|adapter_)?model\.safetensors"
    r"|(pytorch|diffusion_pytorch|adapter)_model\.bin)(\.index\.json)?"
    r"|\.metadata|model_index\.json"
)
_HOMES = ("checkpoints", "checkpoint")
_OF_THE_TRAINER = re.compile(r"checkpoint-\d+$")
_NO_CHECKPOINT = (".json", ".jsonl", ".yaml", ".txt", ".md", ".log")
_COPIES = {"best", "last", "latest", "final"}
# With the words for an average, and for a failed or interrupted save.
_NOT_OF_THE_SERIES = _COPIES | {"avg", "ave", "mean", "soup", "bad", "recovery", "tmp"}
_SCORE_OR_ENDING = re.compile(r"[a-z_]+[-_=]?-?\d+\.\d+(?!k)|\.\w+$")
_YEAR_OR_TIME = re.compile(r"date[-_. t]?\d\d|(?<![a-z\d])\d{2,}[-_. :]date")
_COUNTING = re.compile(r"global|steps?|iter(ation)?s?|epochs?|checkpoint|ckpt|milestone|\b[kmv]\b")


def checkpoints(sources: list[Source], notes: list[str]) -> list[Path]:
    """In the order given, and in numeric order within a glob or a folder. Adds to `notes`."""
    paths = [path for source in sources for path in _matches(source, notes)]
    if not paths:
        raise ValueError("there are no checkpoints to average; give files, a glob or their folder")
    seen: dict[Path, Path] = {}
    for path in paths:
        if path.suffix in _NO_CHECKPOINT and path.is_file():
            raise ValueError(f"{path} is no checkpoint; put the glob in quotes, or give its folder")
        if names.is_other_format(path):
            problem = f"{path} is in a format that cannot be averaged"
            raise ValueError(f"{problem}; give the checkpoints that it was made from")
        if seen.setdefault(path.resolve(), path) is not path:
            fix = "to give it more weight, use {}"
            raise ArgumentError(f"{path} is given twice", fix, "coefficients")
    return _inside(paths[0], notes) if len(paths) == 1 else paths


def refuse_several_kinds(source: Source, paths: list[Path]) -> None:
    """One folder or glob may hold one run's series, or one checkpoint each of several runs."""
    dated = (name for path in paths if names.CALENDAR_WORD.search(name := path.name.lower()))
    kinds = _grouped(paths, partial(_kind, is_dated=all(map(_has_a_date_in_words, dated))))
    if len(kinds) > 1 and _has_series(longest := max(kinds, key=len)):
        problem = f"{source} holds several kinds of checkpoint ({some(k[0] for k in kinds)})"
        glob_for_one = shlex.quote(str(longest[0].with_name(_glob_for(longest, paths))))
        fix = f"give a glob for one, such as {glob_for_one}, or name each checkpoint to average"
        raise ValueError(f"{problem}; {fix}")


def is_run(path: Path) -> bool:
    """Whether it is a folder of checkpoints, where it stands in the place of one."""
    if not path.is_dir():
        return False
    inner = _inside(path, [])
    if inner == [path]:
        return False
    counted = [each for each in inner if timing.is_named_by_count(each.name)]
    is_home = inner[0].parent != path and inner[0].parent.name in _HOMES
    if is_home or _has_series(counted) or any(_OF_THE_TRAINER.match(p.name) for p in inner):
        return True
    return len(inner) > 1 and all(is_named_as_a_copy(each.name) for each in inner)


def is_named_as_a_copy(name: str) -> bool:
    return not _COPIES.isdisjoint(re.findall(r"[a-z]+", name.lower()))


def final_of(run: Path) -> Path | None:
    """The Trainer saves it beside its checkpoints."""
    return run if _is_model(run) else called("final", run)


def called(word: str, folder: Path) -> Path | None:
    """The one checkpoint in a folder that has such a word as `final` in its name."""
    found = [p for p in folder.iterdir() if _telling_words(p) == {word} and holds_weights(p)]
    return found[0] if len(found) == 1 else None


def _matches(source: Source, notes: list[str]) -> list[Path]:
    if (path := Path(source).expanduser()).exists():
        return [_folder_if_index(path)]
    folder = next(parent for parent in path.parents if parent.exists())  # its [ ] are no pattern
    matches = glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True)  # noqa: PTH207
    if not matches:
        raise ValueError(f"{source} does not exist, and matches no checkpoint; check the path")
    if not (found := _series_among((_folder_if_index(folder / m) for m in matches), notes)):
        problem = (
            f"{source} matches only what seems to hold no weights ({some(sorted(matches), 3)})"
        )
        raise ValueError(f"{problem}; to average that all the same, drop the quotes")
    return found


def _inside(path: Path, notes: list[str]) -> list[Path]:
    """The checkpoints that a lone source holds, or else itself."""
    if not path.is_dir():
        return [path]
    if _is_model(path):  # the Trainer saves the final model beside its checkpoints
        return _series_among(path.glob("checkpoint-[0-9]*"), notes) or [path]
    for inner in (path / name for name in _HOMES):
        if inner.is_dir() and _has_checkpoints(inner):
            return _inside(inner, notes)
    found = _series_among(path.iterdir(), notes)
    if len(found) == 1 and found[0].is_dir() and not timing.is_named_by_count(found[0].name):
        return _inside(found[0], notes)
    return found or [path]


def _is_model(folder: Path) -> bool:
    if is_deepspeed(folder) or (latest_tag(folder) and (folder / "trainer_state.json").exists()):
        return True
    return any(_OF_A_MODEL.fullmatch(file.name) for file in folder.iterdir())


def _has_checkpoints(path: Path) -> bool:
    """Its own, or those in folders that are no part of a model."""
    if holds_weights(path):
        return True
    inner = path.iterdir() if path.is_dir() and not path.name.startswith(".") else ()
    return any(_has_checkpoints(each) for each in inner if each.is_dir())


def _series_among(paths: Iterable[Path], notes: list[str]) -> list[Path]:
    """Those with weights. Beside a numbered series, a `last` or a `best` repeats one of it."""
    paths = sorted(paths, key=names.in_numeric_order)
    found = list(filter(_has_checkpoints, paths))
    patterns = {_pattern(path) for path in found}
    if empty := [path.name for path in paths if path not in found and _pattern(path) in patterns]:
        notes.append(f"Left out, with no weights inside: {some(empty)}.")
    numbered = [path for path in found if "#" in _pattern(path)]
    counted = [path for path in numbered if timing.is_named_by_count(path.name)]
    has_settings = len({timing.settings_in(path.name) for path in numbered}) > 1
    if not counted and (has_settings or any(map(is_run, numbered))):  # a sweep
        kept = [path for path in found if path in numbered or not _telling_words(path)]
    elif _has_series(numbered) or (counted and len(numbered) > 1):
        fewest = min(map(_telling_words, numbered), key=len)
        kept = [path for path in numbered if not _telling_words(path) > fewest]
    else:
        return found
    stems = {path.stem for path in kept}
    kept = [path for path in kept if not _spans_two(path.stem, stems)]
    if others := [path.name for path in found if path not in kept]:
        notes.append(f"Left out, as no part of the numbered series: {some(others)}.")
    return kept


def _spans_two(stem: str, stems: set[str]) -> bool:
    """As `step_10-15` does, which is an average from `step_10` to `step_15`."""
    ends = re.fullmatch(r"(.*?)(\d+)-(\d+)", stem)
    return ends is not None and {ends[1] + ends[2], ends[1] + ends[3]} <= stems


def _telling_words(path: Path) -> frozenset[str]:
    """Such as `best` or `ema`. They tell nothing if all the names have them."""
    words = re.findall(r"[a-z]+", path.name.lower())
    return frozenset(w for w in words if w in _NOT_OF_THE_SERIES or signs.names_an_average(w))


def _has_series(paths: list[Path]) -> bool:
    return any(len(group) > 1 for group in _grouped(paths, _pattern))


def _grouped(paths: list[Path], key: Callable[[Path], object]) -> list[list[Path]]:
    """Of the paths with numbers in their names."""
    groups = defaultdict(list)
    for path in paths:
        if "#" in _pattern(path):
            groups[key(path)].append(path)
    return list(groups.values())


def _pattern(path: Path) -> str:
    """The name with # for each number."""
    return re.sub(r"-?\d+(\.\d+)?(e-\d+)?[kKM]?", "#", names.unversioned(path).name)


def _kind(path: Path, is_dated: bool = False) -> object:
    """What one run's checkpoints share: their folder, and the name less its counts and scores.

    >>> [_kind(Path(name))[1] for name in ("G_epoch3.pt", "G_step5-val_loss=0.3.pt", "D_500.pt")]
    ['g', 'g', 'd']
    """
    name = path.name.lower()
    words = _SCORE_OR_ENDING.sub(" ", names.CALENDAR_WORD.sub("date", name) if is_dated else name)
    rest = _COUNTING.sub(" ", re.sub(r"[^a-z]", " ", words))
    return path.parent, "".join(rest.split()), timing.settings_in(path.name)


def _has_a_date_in_words(name: str) -> bool:
    """A day is certain only with a year, a time or a count, since it may be the count itself.

    >>> [_has_a_date_in_words(name) for name in ("30-dec-2026", "dec30_step5", "net_dec_30")]
    [True, True, False]
    """
    rest, found = names.DATE_IN_WORDS.subn("date", name)
    return bool(found and (_YEAR_OR_TIME.search(rest) or timing.is_named_by_count(rest)))


def _glob_for(series: list[Path], among: list[Path]) -> str:
    """The first one's name, with a wildcard for each number that the series does not share."""
    pieces = [re.split(r"(\d+)", path.name) for path in series]
    columns = list(zip(*(each for each in pieces if len(each) == len(pieces[0])), strict=True))
    others = [path.name for path in among if path not in series]
    globs = (
        "".join(column[0] if len(set(column)) == 1 else wildcard for column in columns)
        for wildcard in ("*", "[0-9]*", "*[0-9]")
    )
    return min(globs, key=lambda each: len(fnmatch.filter(others, each)))


def _folder_if_index(path: Path) -> Path:
    return path.parent if names.is_index(path) else path
