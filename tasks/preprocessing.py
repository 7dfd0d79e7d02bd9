"""What is done to a picture before a model sees it. What the user leaves open follows the weights.

Other weights' preprocessing is `published` as timm's data config, with `input_size`, `mean`, `std`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from tasks.data import images
from tasks.data.batches import as_pair, fetch, send
from tasks.data.pictures import Size, open_picture, white_of
from tasks.extras import require

Statistics = Sequence[float] | None
OPENING = (open_picture, white_of)
"""What opens a picture's file. Exports carry their source, so they use only Pillow and NumPy."""


@dataclass(frozen=True)
class Preprocessing:
    size: Size | None = None
    mean: Statistics = None
    std: Statistics = None

    def following(self, published: Mapping[str, Any], pairs: Any) -> Self:
        """With the published values for those that are not set.

        Inputs that are no pictures from 0 to 1 have had the user's own preprocessing.
        """
        if not published:
            return self
        inputs = first_inputs(pairs, 32)
        if inputs.dim() != 4 or inputs.min() < 0 or inputs.max() > 1:
            return self
        followed = self
        if self.size is None and (shape := published.get("input_size")):
            height, width = shape[-2:]
            followed = replace(followed, size=height if height == width else (height, width))
        mean, std = published.get("mean"), published.get("std")
        if self.mean is None and self.std is None and mean and std:
            if inputs.shape[1] != len(mean):
                mean, std = [sum(mean) / len(mean)], [sum(std) / len(std)]
            followed = replace(followed, mean=list(mean), std=list(std))
        return followed

    def normalised(self, inputs: Tensor) -> Tensor:
        if self.mean is not None:
            inputs = inputs - _for_channels(self.mean, inputs)
        if self.std is not None:
            inputs = inputs / _for_channels(self.std, inputs)
        return inputs

    def steps(self, shape: Sequence[int], cropped: bool) -> list[str]:
        """In words, for inputs of this shape."""
        steps, size = [], " x ".join(map(str, shape[1:]))
        if cropped:
            steps += ["turned upright", "put on white", f"scaled and cropped to {size}"]
        else:
            steps.append(f"{size} pixels")
        given = {"mean": self.mean, "std": self.std}
        listed = [f"{k} {np.round(v, 4).tolist()}" for k, v in given.items() if v is not None]
        if np.any(self.mean or 0) or np.any(np.not_equal(self.std or 1, 1)):
            return [*steps, f"normalised with {' and '.join(listed)}"]
        return [*steps, "not normalised"]

    def metadata(self, shape: Sequence[int], cropped: bool) -> dict[str, Any]:
        """As it is published, for inputs of this shape."""
        if len(shape) != 3:
            return {}

        def for_each_channel(values: Statistics, default: float) -> list[float]:
            listed = np.ravel(default if values is None else values).astype(float).tolist()
            return listed * shape[0] if len(listed) == 1 else listed

        opening = {"exif_transpose": True, "background": "white"} if cropped else {}
        return opening | {
            "input_size": list(shape),
            "interpolation": "bicubic" if cropped else "bilinear",
            "crop_mode": "center" if cropped else "squash",
            "crop_pct": 1.0,
            "mean": for_each_channel(self.mean, 0),
            "std": for_each_channel(self.std, 1),
        }


def first_inputs(pairs: Any, count: int, size: Size | None = None) -> Tensor:
    batch = fetch(pairs, torch.arange(min(count, len(pairs))), seed=0)
    if not isinstance(inputs := as_pair(batch)[0], Tensor):
        problem = f"this task needs its inputs as one tensor, and gets a {type(inputs).__name__}"
        raise ValueError(f"{problem}; for other batches, subclass tasks.DatasetTask")
    return images.to_float(inputs, size)


def published_with(model: Any, sized: bool) -> dict[str, Any]:
    """A pretrained model's, and its size only if `sized`."""
    published = dict(getattr(model, "pretrained_cfg", None) or _of_transformers(model))  # timm's
    return published if sized else published | {"input_size": None}


def of_image_processor(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From the settings of an image processor of transformers."""
    if "data_config" in settings:  # a model of timm's, in transformers' wrapper
        return dict(settings["data_config"])
    size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    size = {"shortest_edge": size} if isinstance(size, int) else size or {}
    height, width = (size.get(side) or size.get("shortest_edge") for side in ("height", "width"))
    published: dict[str, Any] = {"input_size": [3, height, width]} if height else {}
    if settings.get("do_normalize"):
        published |= {"mean": settings.get("image_mean"), "std": settings.get("image_std")}
    return published


def _of_transformers(model: Any) -> dict[str, Any]:
    if getattr(model, "main_input_name", None) != "pixel_values":
        return {}
    loader = require("transformers", extra="transformers").AutoImageProcessor
    try:
        return of_image_processor(loader.from_pretrained(model.name_or_path).to_dict())
    except (OSError, ValueError):  # not every model is published with one
        return {}


def _for_channels(values: Sequence[float], inputs: Tensor) -> Tensor:
    return send(torch.tensor(values, dtype=inputs.dtype).view(-1, 1, 1), inputs.device)
