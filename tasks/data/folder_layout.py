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
_SPLIT_WORD = re.compile("|".join(sorted(_SPLIT_WORDS, key=len, reverse=True)), re.IGNORECASE)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
# Pictures that Pillow reads only with a plugin. They must not be dropped in silence.
_OTHER_PICTURES = {".heic", ".heif", ".avif", ".jxl"}
_NOT_PICTURES = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps", ".bufr", ".grib"}

Labelled = list[tuple[Path, str]]
_Names = dict[Path, tuple[str, ...]]  # each picture's folders and name, below the root


def find_splits(root: Path, by_class: bool) -> dict[str, Labelled]:
    """The pictures of each split that the folder has, each with the folder that is its class.

    With `by_class` the classes matter, so folders that only look like them are seen through.
    """
    paths = sorted(_pictures(root), key=lambda path: _composed(path.as_posix()))
    if not paths:
        raise ValueError(f"{root} holds no pictures; put them in one folder for each class")
    names = {path: path.parts[len(root.parts) :] for path in paths}
    while by_class and _wrappers(names) and not _exact(names):
        root, names = root / next(iter(names.values()))[0], _without(names, 1)
    folders = _exact_splits(root, names, by_class) or (_other_splits(names) if by_class else {})
    if unused := sorted(_folders(names) - set(folders.values())) if folders else []:
        warnings.warn(
            f"{root / unused[0]} is not train, val or test, so it is not used", stacklevel=2
        )
    parts = {split: (root / f, _inside(names, f)) for split, f in folders.items()}
    parts = parts or {"train": (root, names)}
    depth = _wrappers(parts["train"][1]) if by_class else 0
    found = {}
    for split, (folder, inside) in parts.items():
        inside = _without(inside, min(depth, _wrappers(inside)))
        if by_class and split == "train":
            _check_classes(folder, inside)
        found[split] = _labelled(folder, inside, split)
    return {split: files for split, files in found.items() if files}


def _folders(names: _Names) -> set[str]:
    return {name[0] for name in names.values() if name[1:]}


def _inside(names: _Names, folder: str) -> _Names:
    return {path: name[1:] for path, name in names.items() if name[1:] and name[0] == folder}


def _without(names: _Names, depth: int) -> _Names:
    return {path: name[depth:] for path, name in names.items()}


def _wrappers(names: _Names) -> int:
    """How many folders hold only one further folder of folders, as an archive leaves them."""
    depth, first = 0, next(iter(names.values()))
    while all(len(name) > depth + 2 and name[depth] == first[depth] for name in names.values()):
        depth += 1
    return depth


def _exact(names: _Names) -> dict[str, str]:
    return {
        f: _SPLIT_WORDS[f.lower()] for f in sorted(_folders(names)) if f.lower() in _SPLIT_WORDS
    }


def _exact_splits(root: Path, names: _Names, by_class: bool) -> dict[str, str]:
    """By split, the folder that has just its name, if there is one for training."""
    named, folders = _exact(names), _folders(names)
    splits = {split: folder for folder, split in named.items()}
    if len(splits) < len(named):
        raise ValueError(f"{root} has two folders for one split; keep one each of train, val, test")
    if "train" not in splits:
        if named and len(named) == len(folders):
            raise ValueError(f"{root} has {min(named)} but no train folder; add it")
        return {}
    # Beside other classes, a lone `train` with no folders in it is the vehicle.
    alone = len(named) == 1 < len(folders)
    train_is_a_class_name = alone and not _folders(_inside(names, splits["train"]))
    return {} if train_is_a_class_name and by_class else splits


def _split_of(folder: str) -> str | None:
    """The split in a name such as `training_set`, `seg_test` or `val2017`."""
    words = [w.lower().removesuffix("set").removesuffix("data") for w in _WORDS.findall(folder)]
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def _other_splits(names: _Names) -> dict[str, str]:
    """`steam_train` may be a class, so it takes a second split with some of the same classes."""
    named = {folder: split for folder in sorted(_folders(names)) if (split := _split_of(folder))}
    splits = {split: folder for folder, split in named.items()}
    if len(splits) < len(named) or "train" not in splits:
        return {}
    inside = {split: _inside(names, folder) for split, folder in splits.items()}
    classes = {split: _folders(_without(part, _wrappers(part))) for split, part in inside.items()}
    train = classes.pop("train")
    return splits if any(train & others for others in classes.values()) else {}


def _check_classes(root: Path, names: _Names) -> None:
    """Folders that are about to be taken for classes may be something else."""
    below: dict[str, set[tuple[str, ...]]] = {folder: set() for folder in sorted(_folders(names))}
    for name in names.values():
        if name[2:]:
            below[name[0]].add(name[1:-1])
    inner = {folder: {path[0] for path in paths} for folder, paths in below.items()}
    for folder, paths in below.items():
        if len(inner[folder] & (below.keys() - {folder})) > 1:
            raise ValueError(
                f"{root / folder} holds the classes once more; remove one of the copies"
            )
        for path in sorted(paths):
            if any(_SPLIT_WORDS.get(part.lower()) == "train" for part in path[:-1]):
                raise ValueError(
                    f"{root.joinpath(folder, *path)} is a class in a split, so {folder} is none; "
                    "set task.root to the folder that holds the splits"
                )
    splits, kinds = set(map(_split_of, below)), set(map(frozenset, inner.values()))
    if "train" in splits and len(splits - {None}) > 1:
        if len({_SPLIT_WORD.sub("", folder) for folder in below}) < len(below):
            raise ValueError(
                f"the folders in {root} are splits, but not of the same classes; "
                "give each one folder for each class, and name them train, val and test"
            )
        doubt = "their names are like those of splits"
    elif any({"train", "test"} <= set(map(_split_of, each)) for each in inner.values()):
        doubt = "the splits inside them are mixed"
    elif 2 <= len(inner) <= 3 and len(kinds) == 1 and len(*kinds) > 1:
        doubt = "they hold folders of the same names"
    else:
        return
    warnings.warn(
        f"the folders in {root} are taken as the classes, though {doubt}; "
        "for splits, put folders named train, val and test above the classes",
        stacklevel=2,
    )


def _labelled(folder: Path, names: _Names, split: str) -> Labelled:
    files = [(path, _composed(name[0])) for path, name in names.items() if name[1:]]
    if not files and split == "train":
        return [(path, "") for path in names]  # one class: enough for a generative model
    if loose := len(names) - len(files):
        warnings.warn(
            f"{loose} pictures in {folder} are in no class's folder, so they are not used",
            stacklevel=2,
        )
    return files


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
