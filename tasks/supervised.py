"""What classification and regression ask of a model, and what a pretrained one asks of them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tasks.data import images
from tasks.data.splits import fetch, send
from tasks.extras import require

Statistics = Sequence[float] | None


def input_sizes(inputs: Tensor) -> dict[str, Any]:
    """The facts of a batch's inputs, under the names that models' constructors use."""
    shape = tuple(inputs.shape[1:])
    return {"input_shape": shape, "in_features": math.prod(shape), "in_chans": shape[0]}


def predict(model: nn.Module, inputs: Tensor) -> Tensor:
    """The outputs in float32. A Hugging Face model gives them as `logits`."""
    outputs = model(inputs)
    return getattr(outputs, "logits", outputs).float()


def first_inputs(pairs: Any, count: int, image_size: int | None = None) -> Tensor:
    batch = fetch(pairs, torch.arange(min(count, len(pairs))), seed=0)
    return images.to_float(batch[0], image_size)


def expected_statistics(model: Any, pairs: Any) -> tuple[Statistics, Statistics]:
    """The mean and std that a pretrained model expects, unless the data is normalised already."""
    known = getattr(model, "pretrained_cfg", None) or _processor_settings(model)  # timm's name
    mean, std = known.get("mean"), known.get("std")
    inputs = first_inputs(pairs, 32)
    if not (mean and std) or inputs.dim() != 4 or inputs.min() < 0 or inputs.max() > 1:
        return None, None
    if inputs.shape[1] == len(mean):
        return list(mean), list(std)
    return [sum(mean) / len(mean)], [sum(std) / len(std)]


def _processor_settings(model: Any) -> dict[str, Any]:
    if getattr(model, "main_input_name", None) != "pixel_values":
        return {}
    loader = require("transformers", extra="transformers").AutoImageProcessor
    try:
        processor = loader.from_pretrained(model.name_or_path)
    except (OSError, ValueError):  # not every model is published with one
        return {}
    if getattr(processor, "do_normalize", False):
        return {"mean": processor.image_mean, "std": processor.image_std}
    return getattr(processor, "data_config", {})  # a model of timm's, in transformers' wrapper


def normalised(inputs: Tensor, mean: Statistics, std: Statistics) -> Tensor:
    if mean is not None:
        inputs = inputs - _for_channels(mean, inputs)
    if std is not None:
        inputs = inputs / _for_channels(std, inputs)
    return inputs


def _for_channels(values: Sequence[float], inputs: Tensor) -> Tensor:
    return send(torch.tensor(values, dtype=inputs.dtype).view(-1, 1, 1), inputs.device)


def describe(mean: Statistics, std: Statistics) -> str:
    """The end of a data summary."""
    given = {name: v for name, v in (("mean", mean), ("std", std)) if v is not None}
    listed = " and ".join(f"{name} {np.round(v, 4).tolist()}" for name, v in given.items())
    return listed and f"; normalised with {listed}"


def preprocessing(shape: Sequence[int], mean: Statistics, std: Statistics, cropped: bool) -> Any:
    """How a picture becomes an input of this shape, in the terms of timm's data config."""
    if len(shape) != 3:
        return {}

    def for_each_channel(values: Statistics, default: float) -> list[float]:
        listed = np.ravel(default if values is None else values).astype(float).tolist()
        return listed * shape[0] if len(listed) == 1 else listed

    return {
        "input_size": list(shape),
        "interpolation": "bicubic" if cropped else "bilinear",
        "crop_mode": "center" if cropped else "squash",
        "crop_pct": 1.0,
        "mean": for_each_channel(mean, 0),
        "std": for_each_channel(std, 1),
    }
