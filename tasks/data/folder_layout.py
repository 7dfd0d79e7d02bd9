"""Which of a folder's pictures are of which split and class, as people really arrange them."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
# Pictures that Pillow reads only with a plugin. They must not be dropped in silence.
_OTHER_PICTURES = {".heic", ".heif", ".avif", ".jxl"}
_NOT_PICTURES = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps", ".bufr", ".grib"}

Labelled = list[tuple[Path, str]]
_Names = list[tuple[str, ...]]  # each picture's folders and name, below the root


def find_splits(root: Path, by_class: bool) -> dict[str, Labelled]:
    """The pictures of each split that the folder has, each with the folder that is its class.

    With `by_class`, a lone folder around the classes' folders is not taken for the only class.
    """
    paths = sorted(_pictures(root), key=lambda path: _composed(path.as_posix()))
    if not paths:
        raise ValueError(f"{root} holds no pictures; put them in one folder for each class")
    whole = [path.relative_to(root).parts for path in paths]
    depth = _wrappers(whole)
    depth -= bool(depth and whole[0][depth - 1].lower() in _SPLIT_WORDS)  # a lone split
    top, names = root.joinpath(*whole[0][:depth]), _splits_first([name[depth:] for name in whole])
    if not (folders := _split_folders(top, names)):
        _warn_of_unknown_splits(top, names)
        return {"train": _labelled(root, dict(zip(paths, whole, strict=True)), "train", by_class)}
    if others := sorted({name[0] for name in names if name[1:]} - set(folders.values())):
        warnings.warn(
            f"{top / others[0]} is not train, val or test, so it is not used", stacklevel=2
        )
    found = {}
    for split, folder in folders.items():
        inside = {p: name[1:] for p, name in zip(paths, names, strict=True) if name[0] == folder}
        found[split] = _labelled(top / folder, inside, split, by_class)
    return {split: files for split, files in found.items() if files}


def _wrappers(names: _Names) -> int:
    """How many folders hold only one further folder of folders, as an archive leaves them."""
    depth = 0
    while all(len(name) > depth + 2 and name[depth] == names[0][depth] for name in names):
        depth += 1
    return depth


def _split_of(folder: str) -> str | None:
    """The split in a name such as `training_set`, `seg_test` or `val2017`."""
    words = [
        word.lower().removesuffix("set").removesuffix("data") for word in _WORDS.findall(folder)
    ]
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def _splits_first(names: _Names) -> _Names:
    """Turns `class/split/picture` into `split/class/picture`."""
    if not all(len(name) > 2 for name in names):
        return names
    inner = {_split_of(folder) for folder in {name[1] for name in names}}
    if None in inner or "train" not in inner or len(inner) < 2:
        return names
    return [(str(_split_of(name[1])), name[0], *name[2:]) for name in names]


def _split_folders(root: Path, names: _Names) -> dict[str, str]:
    """By split, its folder. Empty if the folders are classes, even if one of them is `train`."""
    folders = sorted({name[0] for name in names if name[1:]})
    flat = {name[0] for name in names if len(name) == 2}  # these hold pictures themselves
    named = {folder: split for folder in folders if (split := _split_of(folder))}
    exact = {folder: split for folder, split in named.items() if folder.lower() in _SPLIT_WORDS}
    if "train" in exact.values():  # then `train_old` is a spare, but `test_set` may be needed
        named = {f: s for f, s in named.items() if f in exact or s not in exact.values()}
    trains = {folder for folder, split in named.items() if split == "train"}
    if not trains and named and len(exact) == len(folders):
        raise ValueError(f"{root} has {folders[0]} but no train folder; add it")
    if trains <= flat:  # a split without classes, or a class such as `bullet_train`
        certain = len(exact) > 1 or len(flat - named.keys()) <= len(exact)
    else:
        certain = bool(exact) or trains < named.keys() or not _subfolders_differ(names)
    if not trains or not certain:
        return {}
    splits = {split: folder for folder, split in named.items()}
    if twice := [(f, splits[s]) for f, s in named.items() if splits[s] != f]:
        first, second = twice[0]
        raise ValueError(f"{root} has {first} and {second} for one split; rename or move one")
    return splits


def _labelled(
    folder: Path, names: dict[Path, tuple[str, ...]], split: str, by_class: bool
) -> Labelled:
    depth = _wrappers(list(names.values())) if by_class else 0
    files = [(path, _composed(name[depth])) for path, name in names.items() if name[depth + 1 :]]
    if not files and split == "train":
        return [(path, "") for path in names]  # one class: enough for a generative model
    if loose := len(names) - len(files):
        warnings.warn(
            f"{loose} pictures in {folder} are in no class's folder, so they are not used",
            stacklevel=2,
        )
    return files


def _subfolders(names: _Names) -> list[set[str]]:
    """For each folder, the folders in it."""
    found: dict[str, set[str]] = {name[0]: set() for name in names if name[1:]}
    for name in names:
        if name[2:]:
            found[name[0]].add(name[1])
    return list(found.values())


def _subfolders_differ(names: _Names) -> bool:
    first, *others = _subfolders(names)
    return any(other != first for other in others)


def _warn_of_unknown_splits(root: Path, names: _Names) -> None:
    sets = _subfolders(names)
    if 2 <= len(sets) <= 3 and len(sets[0]) > 1 and not _subfolders_differ(names):
        folders = " and ".join(sorted({name[0] for name in names if name[1:]}))
        warnings.warn(
            f"{folders} in {root} are taken as the classes, though they hold folders of the same "
            "names; if they are splits, rename them to train, val and test",
            stacklevel=2,
        )


def _pictures(folder: Path) -> Iterator[Path]:
    readable = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    endings = (readable | _OTHER_PICTURES) - _NOT_PICTURES
    for parent, folders, files in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if not _is_litter(name) and not here.is_relative_to((here / name).resolve())
        ]
        paths = (Path(parent, name) for name in files if not _is_litter(name))
        yield from (path for path in paths if path.suffix.lower() in endings)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores an accent apart from its letter
