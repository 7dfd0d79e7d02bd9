"""The user's pictures, one sub-folder for each class, as people really keep them."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import InterpolationMode, center_crop, resize

from tasks import randomness
from tasks.data.folder_layout import Labelled, find_splits
from tasks.data.splits import SPLITS, InMemory, Splits, complete_splits

_CACHE_BYTES = 2 << 30


class ImageFiles(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, paths: list[Path], labels: list[int], size: int, published_crop: bool
    ) -> None:
        self.paths, self.targets, self.size = paths, labels, size
        self.read = partial(read_image, size=size, published_crop=published_crop)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.read(self.paths[index]), self.targets[index]

    def in_memory(self) -> InMemory:
        images = torch.empty(len(self), 3, self.size, self.size, dtype=torch.uint8)
        with ThreadPoolExecutor() as pool:
            for index, image in enumerate(pool.map(self.read, self.paths)):
                images[index] = image
        return InMemory(images, torch.tensor(self.targets))


def read_image_folder(
    root: Path, size: int, by_class: bool, published_crop: bool = False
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
    _hold_out(found)
    number = {label: index for index, label in enumerate(classes)}
    sets = {
        split: ImageFiles(
            [path for path, _ in files], [number[label] for _, label in files], size, published_crop
        )
        for split, files in found.items()
    }
    fits = sum(map(len, sets.values())) * 3 * size**2 <= _CACHE_BYTES
    splits = complete_splits({split: s.in_memory() if fits else s for split, s in sets.items()})
    splits["train"].classes = classes  # as torchvision's datasets have it
    return splits


def read_image(path: Path, size: int, published_crop: bool = False) -> Tensor:
    """Upright, RGB, scaled and cropped at the centre to `size`.

    A `published_crop` is torchvision's and timm's, at whole pixels of the scaled picture.
    """
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these to white
            values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
            peak = _float_peak(values, path) if image.mode == "F" else 65535
            image = Image.fromarray((values * 255 / peak).clip(0, 255).round().astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("RGB")
        if published_crop:
            image = center_crop(resize(image, [size], InterpolationMode.BICUBIC), [size])
        else:
            image = ImageOps.fit(image, (size, size))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"cannot read the image {path} ({error}); convert or remove it") from None
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _float_peak(values: np.ndarray, path: Path) -> int:
    """The value of white, 1 or 255. Filters overshoot both a little."""
    low, high = np.quantile(values, (0.01, 0.99))
    if high > 1.5 * 255 or low < -max(0.5, high / 4):
        raise ValueError(f"its values go from {low:.3g} to {high:.3g}, not 0 to 1 or 0 to 255")
    if values.max() <= 1.5:
        return 1
    if 0 < high <= 1.5:
        warnings.warn(
            f"{path} is nearly black, as a few pixels up to {values.max():.3g} make 255 its white; "
            "if that should be 1, clip them",
            stacklevel=2,
        )
    return 255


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
