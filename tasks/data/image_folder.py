"""The user's pictures, one sub-folder for each class, as people really keep them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tasks import randomness
from tasks.data import fingerprints
from tasks.data.folder_layout import Labelled, find_splits
from tasks.data.holdout import Indices, Rule, divide
from tasks.data.pictures import Size, read_image, sides
from tasks.data.splits import Splits
from tasks.history import SPLITS

DEFAULT_SIZE = 64
_CACHE_BYTES = 2 << 30


class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Its `size` may change until `keep_in_memory`, as a pretrained model may ask for another."""

    def __init__(
        self, files: Labelled, classes: list[str], size: Size, published_crop: bool
    ) -> None:
        number = {label: index for index, label in enumerate(classes)}
        self.paths = [path for path, _ in files]
        self.targets = [number[label] for _, label in files]
        self.classes = classes  # as torchvision's datasets have it
        self.size, self._published_crop = size, published_crop
        self._pixels: Tensor | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = self._read(index) if self._pixels is None else self._pixels[index].clone()
        return picture, self.targets[index]

    def keep_in_memory(self) -> None:
        pixels = torch.empty(len(self), 3, *sides(self.size), dtype=torch.uint8)
        with ThreadPoolExecutor() as pool:
            for index, picture in enumerate(pool.map(self._read, range(len(self)))):
                pixels[index] = picture
        self._pixels = pixels

    def _read(self, index: int) -> Tensor:
        return read_image(self.paths[index], self.size, self._published_crop)


def read_image_folder(
    root: Path, size: Size, by_class: bool, published_crop: bool = False
) -> Splits:
    """Classes are numbered in the sorted order of their names."""
    if not root.is_dir():
        raise ValueError(f"{root} is no folder; set task.root to the folder of your pictures")
    found = find_splits(root, by_class)
    classes = sorted({label for _, label in found["train"]})
    for split, files in found.items():
        if unknown := sorted({label for _, label in files} - set(classes)):
            raise ValueError(
                f"{split} has the class {unknown[0]!r}, which train lacks; add it there"
            )
    number = {label: index for index, label in enumerate(classes)}
    rows = {
        split: fingerprints.labelled(
            fingerprints.of_files([path for path, _ in files]),
            [number[label] for _, label in files],
            _places([path for path, _ in files]),
        )
        for split, files in found.items()
    }
    rule = Rule(partial(_by_position, found), named=True, each_class=True)
    splits = Splits()
    for split, indices in divide(rows, rule, classes).items():
        source = found.get(split, found["train"])
        splits[split] = ImageFiles([source[n] for n in indices], classes, size, published_crop)
    return splits


def _places(paths: list[Path]) -> np.ndarray:
    """Hashes of the names below the split's folder. A picture may be saved in another format."""
    depth = len(Path(os.path.commonpath({path.parent for path in paths})).parts)
    names = ("/".join(path.parts[depth:]).removesuffix(path.suffix) for path in paths)
    return fingerprints.of_bytes(map(os.fsencode, names))


def cache(sets: Sequence[ImageFiles]) -> None:
    """Read all the pictures once, if they fit."""
    if sum(len(files) * 3 * np.prod(sides(files.size)) for files in sets) <= _CACHE_BYTES:
        for files in sets:
            files.keep_in_memory()


def _by_position(found: dict[str, Labelled]) -> Indices:
    """A tenth of each class for each missing split, always leaving one picture to train on."""
    missing = [split for split in SPLITS if split not in found]
    classes: dict[str, list[int]] = {}
    for index, (_, label) in enumerate(found["train"]):
        classes.setdefault(label, []).append(index)
    indices = {split: list(range(len(files))) for split, files in found.items()}
    indices |= {split: [] for split in ["train", *missing]}
    for members in classes.values():
        order = torch.randperm(len(members), generator=randomness.generator("split")).tolist()
        size = max(1, len(members) // 10) if len(members) > len(missing) else 0
        for split in missing:
            indices[split] += [members[index] for index in order[:size]]
            order = order[size:]
        indices["train"] += [members[index] for index in order]
    return {split: np.array(chosen, int) for split, chosen in indices.items()}
