"""Which files and folders are the checkpoints that a user means."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from ema.checkpoints import names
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


def checkpoints(sources: list[Source], notes: list[str]) -> list[Path]:
    """In the order given, and in numeric order within a glob or a folder. Adds to `notes`."""
    paths = [path for source in sources for path in _matches(source, notes)]
    if not paths:
        raise ValueError("there are no checkpoints to average; give files, a glob or their folder")
    if len(paths) == 1:
        return _inside(paths[0], notes)
    seen: dict[Path, Path] = {}
    for path in paths:
        if path.suffix in (".json", ".jsonl", ".yaml", ".txt", ".md", ".log"):
            raise ValueError(f"{path} is no checkpoint; put the glob in quotes, or give its folder")
        if seen.setdefault(path.resolve(), path) is not path:
            fix = "to give it more weight, use {}"
            raise ArgumentError(f"{path} is given twice", fix, "coefficients")
    return paths


def _matches(source: Source, notes: list[str]) -> list[Path]:
    if (path := Path(source).expanduser()).exists():
        return [_folder_if_index(path)]
    found = [_folder_if_index(Path(match)) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
    if not (found := _series_among(found, notes)):
        raise ValueError(f"{source} does not exist, and matches no checkpoint; check the path")
    return found


def _inside(path: Path, notes: list[str]) -> list[Path]:
    """The checkpoints that a lone source holds, or else itself."""
    if not path.is_dir():
        return [path]
    if any(_OF_A_MODEL.fullmatch(file.name) for file in path.iterdir()):
        # The Trainer saves the final model beside its checkpoints.
        return _series_among(path.glob("checkpoint-[0-9]*"), notes) or [path]
    for inner in (path / "checkpoints", path / "checkpoint"):
        if inner.is_dir() and holds_weights(inner):
            return _inside(inner, notes)
    found = _series_among(path.iterdir(), notes)
    if len(found) == 1 and re.fullmatch(r"lightning_logs|version_\d+", found[0].name):
        return _inside(found[0], notes)
    if len(kinds := _numbered_kinds(found)) > 1 and _has_series(found):
        examples = some(kind[0].name for kind in kinds)
        raise ValueError(
            f"{path} holds several kinds of checkpoint ({examples}); give a glob for one"
        )
    return found or [path]


def _series_among(paths: Iterable[Path], notes: list[str]) -> list[Path]:
    """Those with weights. Beside a numbered series, a `last` or a `best` repeats one of it."""
    paths = sorted(paths, key=names.in_numeric_order)
    found = list(filter(holds_weights, paths))
    patterns = {_pattern(path) for path in found}
    if empty := [path.name for path in paths if path not in found and _pattern(path) in patterns]:
        notes.append(f"Left out, with no weights inside: {some(empty)}.")
    numbered = [path for path in found if "#" in _pattern(path)]
    if not _has_series(numbered):
        return found
    if _has_series(regular := [path for path in numbered if not path.name.startswith("best")]):
        numbered = regular
    if others := [path.name for path in found if path not in numbered]:
        notes.append(f"Left out, as no part of the numbered series: {some(others)}.")
    return numbered


def _has_series(paths: list[Path]) -> bool:
    return any(len(kind) > 1 for kind in _numbered_kinds(paths))


def _numbered_kinds(paths: list[Path]) -> list[list[Path]]:
    """The paths with numbers in their names, grouped by the rest of the name."""
    kinds = defaultdict(list)
    for path in paths:
        kinds[_pattern(path)].append(path)
    return [kind for pattern, kind in kinds.items() if "#" in pattern]


def _pattern(path: Path) -> str:
    """The name with # for each number, which the checkpoints of one series share."""
    return re.sub(r"-?\d+(\.\d+)?k?", "#", path.name)


def _folder_if_index(path: Path) -> Path:
    return path.parent if names.is_index(path) else path
