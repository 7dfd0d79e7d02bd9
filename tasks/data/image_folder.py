"""The user's pictures, one sub-folder for each class, as people really keep them."""

import os
import unicodedata
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from tasks import randomness
from tasks.data.splits import SPLITS, InMemory, Splits, complete_splits

_SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
# Pictures that Pillow reads only with a plugin. They must not be dropped in silence.
_OTHER_PICTURES = {".heic", ".heif", ".avif", ".jxl"}
_NOT_PICTURES = {".h5", ".hdf", ".mpg", ".mpeg", ".ps", ".eps", ".bufr", ".grib"}
_CACHE_BYTES = 2 << 30

Labelled = list[tuple[Path, str]]


class ImageFiles(Dataset[tuple[Tensor, int]]):
    def __init__(self, paths: list[Path], labels: list[int], size: int) -> None:
        self.paths, self.targets, self.size = paths, labels, size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return read_image(self.paths[index], self.size), self.targets[index]

    def in_memory(self) -> InMemory:
        images = torch.empty(len(self), 3, self.size, self.size, dtype=torch.uint8)
        with ThreadPoolExecutor() as pool:
            for index, image in enumerate(pool.map(lambda p: read_image(p, self.size), self.paths)):
                images[index] = image
        return InMemory(images, torch.tensor(self.targets))


def read_image_folder(root: Path, size: int) -> Splits:
    """Classes are numbered in the sorted order of their names."""
    if not root.is_dir():
        raise ValueError(f"{root} is no folder; set task.root to the folder of your pictures")
    found = _find_splits(root)
    classes = sorted({label for _, label in found["train"]})
    for split, files in found.items():
        if unknown := sorted({label for _, label in files} - set(classes)):
            raise ValueError(
                f"{split} has the class {unknown[0]!r}, which train lacks; add it there"
            )
    _hold_out(found)
    number = {label: index for index, label in enumerate(classes)}
    sets = {
        split: ImageFiles([path for path, _ in files], [number[label] for _, label in files], size)
        for split, files in found.items()
    }
    fits = sum(map(len, sets.values())) * 3 * size**2 <= _CACHE_BYTES
    return complete_splits({split: s.in_memory() if fits else s for split, s in sets.items()})


def read_image(path: Path, size: int) -> Tensor:
    """Upright, RGB, scaled and cropped at the centre to `size`."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these to white
            values = np.asarray(image, dtype=np.float32)
            peak = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
            image = Image.fromarray((values * 255 / peak).clip(0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = ImageOps.fit(image.convert("RGB"), (size, size))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"cannot read the image {path} ({error}); convert or remove it") from None
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _find_splits(root: Path) -> dict[str, Labelled]:
    folders = [path for path in root.iterdir() if path.is_dir() and not _is_litter(path.name)]
    named = [
        (_SPLIT_FOLDERS[p.name.lower()], p) for p in folders if p.name.lower() in _SPLIT_FOLDERS
    ]
    splits = dict(named)
    if len(splits) < len(named):
        raise ValueError(f"{root} has two folders for one split; keep one each of train, val, test")
    if "train" not in splits:
        if named and len(named) == len(folders):
            raise ValueError(f"{root} has {folders[0].name} but no train folder; add it")
        splits = {"train": root}
    elif others := [p for p in folders if p not in splits.values() and any(_pictures(p))]:
        warnings.warn(f"{others[0]} is not train, val or test, so it is not used", stacklevel=2)
    found = {split: _labelled(folder, split) for split, folder in splits.items()}
    if not found["train"]:
        raise ValueError(
            f"{splits['train']} holds no pictures; put them in one folder for each class"
        )
    return {split: files for split, files in found.items() if files}


def _labelled(folder: Path, split: str) -> Labelled:
    paths = sorted(_pictures(folder), key=lambda path: _composed(path.as_posix()))
    loose = [path for path in paths if path.parent == folder]
    files = [(p, _composed(p.relative_to(folder).parts[0])) for p in paths if p.parent != folder]
    if loose and not files and split == "train":
        return [(path, "") for path in loose]  # one class: enough for a generative model
    if loose:
        warnings.warn(
            f"{len(loose)} pictures in {folder} are in no class's folder, so they are not used",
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


def _hold_out(found: dict[str, Labelled]) -> None:
    """Move a tenth of each class to each missing split, always leaving one picture to train on."""
    missing = [split for split in SPLITS if split not in found]
    classes: dict[str, Labelled] = {}
    for file in found["train"]:
        classes.setdefault(file[1], []).append(file)
    found.update({split: [] for split in ["train", *missing]})
    for files in classes.values():
        order = torch.randperm(len(files), generator=randomness.generator("split")).tolist()
        size = max(1, len(files) // 10) if len(files) > len(missing) else 0
        for split in missing:
            found[split] += [files[index] for index in order[:size]]
            order = order[size:]
        found["train"] += [files[index] for index in order]
    if empty := [split for split, files in found.items() if not files]:
        raise ValueError(f"too few pictures for a {empty[0]} split; give 3 or more of each class")
