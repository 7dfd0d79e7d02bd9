"""Which files and folders are the checkpoints that a user means."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from ema.checkpoints import distributed, files, names
from ema.checkpoints import folder as folders
from ema.checks import some

Source: TypeAlias = str | os.PathLike[str]

_OF_A_MODEL = (*files.WEIGHT_FILES, names.DISTRIBUTED, "model_index.json")


def checkpoints(sources: list[Source], notes: list[str]) -> list[Path]:
    """In the order given, and in numeric order within a glob or a folder. Adds to `notes`."""
    paths = [path for source in sources for path in _matches(source, notes)]
    if not paths:
        raise ValueError("there are no checkpoints to average; give files, a glob or their folder")
    if not paths[1:]:
        return _inside(paths[0], notes)
    paths = [own for path in paths for own in _of_our_run(path) or [path]]
    seen: dict[Path, Path] = {}
    for path in paths:
        if path.suffix in (".json", ".jsonl", ".yaml", ".txt", ".md", ".log"):
            raise ValueError(f"{path} is no checkpoint; put the glob in quotes, or give its folder")
        if seen.setdefault(path.resolve(), path) is not path:
            raise ValueError(f"{path} is given twice; to give it more weight, use `coefficients`")
    return paths


def _matches(source: Source, notes: list[str]) -> list[Path]:
    if (path := Path(source).expanduser()).exists():
        return [_for_index(path)]
    found = [_for_index(Path(match)) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not (found := _series_among(found, notes)):
        raise ValueError(f"{source} does not exist, and matches no checkpoint; check the path")
    return found


def _inside(path: Path, notes: list[str]) -> list[Path]:
    """The checkpoints that a lone source holds, or else itself."""
    if not path.is_dir():
        return [path]
    if own := _of_our_run(path):
        return own
    if any((path / name).exists() for name in _OF_A_MODEL):
        # The Trainer saves the final model beside its checkpoints.
        return _series_among(path.glob("checkpoint-[0-9]*"), notes) or [path]
    for inner in (path / "checkpoints", path / "checkpoint"):
        if inner.is_dir() and folders.holds_weights(inner):
            return _inside(inner, notes)
    found = _series_among(path.iterdir(), notes)
    if len(found) == 1 and re.fullmatch(r"lightning_logs|version_\d+", found[0].name):
        return _inside(found[0], notes)
    if (kinds := _numbered_kinds(found))[1:] and any(kind[1:] for kind in kinds):
        examples = some(kind[0].name for kind in kinds)
        raise ValueError(
            f"{path} holds several kinds of checkpoint ({examples}); give a glob for one"
        )
    return found or [path]


def _series_among(paths: Iterable[Path], notes: list[str]) -> list[Path]:
    """Those with weights. Beside numbered ones, a `last` or a `best` is one of them again."""
    paths = sorted(paths, key=names.in_numeric_order)
    found = list(filter(folders.holds_weights, paths))
    patterns = {_pattern(path) for path in found}
    if empty := [path.name for path in paths if path not in found and _pattern(path) in patterns]:
        notes.append(f"Left out, with no weights inside: {some(empty)}.")
    if not any(kind[1:] for kind in _numbered_kinds(found)):
        return found
    if plain := [path.name for path in found if "#" not in _pattern(path)]:
        notes.append(f"Left out, with no number in the name: {some(plain)}.")
    return [path for path in found if path.name not in plain]


def _of_our_run(path: Path) -> list[Path]:
    """Given the run, or its `checkpoints`, where best weights lie beside them."""
    found = [*path.glob("step-*"), *path.glob("checkpoints/step-*")]
    return sorted(filter(distributed.is_ours, found))


def _numbered_kinds(paths: list[Path]) -> list[list[Path]]:
    kinds = defaultdict(list)
    for path in paths:
        kinds[_pattern(path)].append(path)
    return [kind for pattern, kind in kinds.items() if "#" in pattern]


def _pattern(path: Path) -> str:
    return re.sub(r"-?\d+(\.\d+)?k?", "#", path.name)


def _for_index(path: Path) -> Path:
    return path.parent if path.name.endswith(files.INDEX) else path
