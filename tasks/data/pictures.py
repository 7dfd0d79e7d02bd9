"""From a picture's file to its pixels."""

import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import InterpolationMode, center_crop, resize

Size = int | tuple[int, int]
"""A square's side, or a height and a width."""


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def read_image(path: Path, size: Size, published_crop: bool = False) -> Tensor:
    """The picture as bytes, scaled and cropped at the centre to `size`.

    A `published_crop` is torchvision's and timm's, at whole pixels of the scaled picture.
    """
    height, width = sides(size)
    try:
        image = open_picture(path)
        if published_crop and height == width:
            image = center_crop(resize(image, [height], InterpolationMode.BICUBIC), [height])
        else:
            image = ImageOps.fit(image, (width, height))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise OSError(f"cannot read the image {path} ({error}); convert or remove it") from None
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def open_picture(path: str | Path) -> Image.Image:
    """Upright, on white if it is transparent, and in 8-bit RGB."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip these to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        peak = white_of(values, path) if image.mode == "F" else 65535
        image = Image.fromarray((values * 255 / peak).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def white_of(values: np.ndarray, path: str | Path) -> int:
    """The value of white in a float picture, 1 or 255. Filters overshoot both a little."""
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
