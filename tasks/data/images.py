"""The built-in image sets, as bytes of shape (channels, height, width) with their labels."""

import gzip
import socket
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tasks import history, randomness
from tasks.data.batches import InMemory, subset
from tasks.data.image_folder import DEFAULT_SIZE, read_image_folder
from tasks.data.pictures import Size, sides
from tasks.data.splits import Splits, complete_splits

NAMES = ("digits", "mnist", "fashion_mnist", "cifar10", "image_folder")
_IDX_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
_DOWNLOAD_TIMEOUT = 8  # seconds; torchvision sets none


def load(
    data: Any,
    root: str | None,
    image_size: Size | None,
    by_class: bool = True,
    published_crop: bool = False,
) -> Splits:
    """The splits of a built-in set by name, or of the user's own datasets."""
    if not isinstance(data, str):
        return complete_splits(data, pairs=True)
    if data not in NAMES:
        raise ValueError(f"data is {data!r}; use one of {', '.join(NAMES)}, or a _target_")
    if root is not None and Path(str(root)).is_file() and not history.current().unchecked:
        fix = "for texts, add task=text or task=language"
        raise ValueError(f"root is the file {root}, and this task is for pictures; {fix}")
    if data == "digits":
        return complete_splits(_digits(), pairs=True, built_in=True)
    if root is None:
        raise ValueError(f"{data} needs a folder; set task.root=FOLDER")
    folder = Path(str(root)).expanduser()
    if data == "image_folder":
        return read_image_folder(folder, image_size or DEFAULT_SIZE, by_class, published_crop)
    given = _cifar10(folder) if data == "cifar10" else _idx_set(data, folder)
    return complete_splits(given, pairs=True, built_in=True)


def to_float(images: Tensor, size: Size | None, antialias: bool = False) -> Tensor:
    """Bytes become 0 to 1; other data is left as the user's dataset gave it."""
    images = images / 255 if images.dtype == torch.uint8 else images
    if size is not None and images.shape[-2:] != sides(size):
        images = F.interpolate(images, sides(size), mode="bilinear", antialias=antialias)
    return images


def _digits() -> dict[str, InMemory]:
    """Optical Recognition of Handwritten Digits (E. Alpaydin and C. Kaynak), from scikit-learn."""
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (pixels.view(-1, 1, 8, 8) * 255 / 16).round().to(torch.uint8)
    whole = InMemory(images, labels.long())
    order = torch.randperm(len(whole), generator=randomness.generator("split"))
    parts = {"val": order[:360], "test": order[360:720], "train": order[720:]}
    return {name: subset(whole, indices) for name, indices in parts.items()}


def _idx_set(name: str, root: Path) -> dict[str, InMemory]:
    kind = "MNIST" if name == "mnist" else "FashionMNIST"
    stems = [stem for pair in _IDX_FILES.values() for stem in pair]

    def find() -> dict[str, Path] | None:
        for folder in (root / kind / "raw", root):
            paths = [folder / f"{stem}{ending}" for ending in (".gz", "") for stem in stems]
            found = {p.name.removesuffix(".gz"): p for p in paths if p.is_file()}
            if len(found) == len(stems):
                return found
        return None

    if find() is None:
        _download(kind, root, f"{', '.join(f'{stem}.gz' for stem in stems)} in {root}")
    files = find() or {}
    splits = {}
    for split, pair in _IDX_FILES.items():
        images, labels = (_read_idx(files[stem]) for stem in pair)
        if len(images) != len(labels):
            raise ValueError(f"{files[pair[0]]} has {len(images)} images for {len(labels)} labels")
        splits[split] = InMemory(images[:, None], labels.long())
    return splits


def _read_idx(path: Path) -> Tensor:
    # torchvision cannot read gzipped files in place, and the folder may be read-only.
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        return torch.from_numpy(values.reshape(shape).copy())
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error, IndexError, ValueError):
        raise ValueError(f"{path} is damaged or is no IDX file; download it again") from None


def _cifar10(root: Path) -> dict[str, InMemory]:
    sets = _download("CIFAR10", root, f"cifar-10-python.tar.gz in {root}")
    return {
        split: InMemory(
            torch.from_numpy(s.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(s.targets)
        )
        for split, s in zip(("train", "test"), sets, strict=True)
    }


def _download(kind: str, root: Path, needed: str) -> list[Any]:
    import torchvision

    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        dataset = getattr(torchvision.datasets, kind)
        return [dataset(root, train=train, download=True) for train in (True, False)]
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().splitlines()[-1]
        raise OSError(
            f"cannot download {kind} ({cause}). Put {needed}, or set task.root to their folder"
        ) from None
    finally:
        socket.setdefaulttimeout(before)
