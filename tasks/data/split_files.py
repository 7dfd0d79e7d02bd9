"""The files of each split, from one file or from a folder of files that are named for theirs."""

import re
import warnings
from collections import defaultdict
from pathlib import Path

from tasks.history import SPLITS

MAX_BYTES = 2 * 10**9

_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev"), "val"
)
# A split may come in shards, such as train-00000-of-00002.parquet.
_NAME = re.compile(rf"({'|'.join(_SPLITS)})([-_]\d+(-of-\d+(-[0-9a-f]+)?)?)?", re.IGNORECASE)
_DATA = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_PACKED = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save its sheet as CSV UTF-8"),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip"), "unpack it"),
}


def find(root: str) -> dict[str, list[Path]]:
    """By split. A folder that `datasets` saved counts as a file."""
    path = Path(str(root)).expanduser()
    if not path.exists():
        raise ValueError(f"{path} is no file; set task.root to a file, or to a folder of splits")
    found = {"train": [path]} if path.is_file() or _is_saved(path) else _in_folder(path)
    paths = [each for split in found.values() for each in split]
    if packed := [each for each in paths if each.suffix.lower() in _PACKED]:
        raise ValueError(
            f"{packed[0]} cannot be read as it is; {_PACKED[packed[0].suffix.lower()]}"
        )
    check_size(path, sum(map(_size, paths)))
    return found


def check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} has {size / 1e9:.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB, "
            "since all its tokens are kept in memory; give a part of it"
        )


def _in_folder(folder: Path) -> dict[str, list[Path]]:
    found, others = defaultdict(list), []
    # The Hub has them in a folder `data`, or in a folder for each split.
    for entry in sorted(filter(_holds_data, [*folder.glob("*"), *folder.glob("*/*")])):
        if entry.parent != folder and _is_saved(entry.parent):
            continue
        place = entry.relative_to(folder)
        parts = place.parts[1:] if place.parts[:-1] == ("data",) else place.parts
        if name := _NAME.fullmatch(parts[0].partition(".")[0]):
            found[_SPLITS[name[1].lower()]].append(entry)
        elif len(parts) == 1:
            others.append(str(place))
    naming = "name the files train, validation and test"
    if "train" not in found:
        example = f", such as {folder / others[0]}" if others else ""
        problem = f"{folder} has no file called train, such as train.csv"
        raise ValueError(f"{problem}; {naming}, or set task.root to one file{example}")
    for split, paths in found.items():
        _check_shards(folder, split, [str(path.relative_to(folder)) for path in paths])
    if others:
        unread = f"{folder} also has {', '.join(others[:4])}, which is not read"
        warnings.warn(f"{unread}; to use a split, {naming}", stacklevel=1)
    return {split: found[split] for split in SPLITS if split in found}


def _check_shards(folder: Path, split: str, names: list[str]) -> None:
    if len({re.sub(r"\d[^.]*", "#", name) for name in names}) > 1:
        raise ValueError(f"{folder} has {' and '.join(names[:3])} for the {split} split; keep one")
    if (shards := re.search(r"-of-(\d+)", names[0])) and int(shards[1]) != len(names):
        problem = f"{folder} has {len(names)} of the {int(shards[1])} shards of the {split} split"
        raise ValueError(f"{problem}; add the others, or rename these without -of-")


def _holds_data(path: Path) -> bool:
    if path.name.startswith((".", "dataset_dict.", "dataset_info")):
        return False
    return _is_saved(path) or (path.is_file() and path.suffix.lower() in (*_DATA, *_PACKED))


def _is_saved(path: Path) -> bool:
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def _size(path: Path) -> int:
    files = path.glob("data-*.arrow") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)
