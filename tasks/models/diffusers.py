"""diffusers' UNet, and its conventions for a flow.

There a timestep falls from 1,000 (noise) to 0 (data), and a model predicts noise minus data.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tasks.extras import require
from tasks.models import builds_on_meta

SCHEDULER = {"_class_name": "FlowMatchHeunDiscreteScheduler", "num_train_timesteps": 1000}


@builds_on_meta
def unet(input_shape: tuple[int, ...], width: int = 32, **options: Any) -> nn.Module:
    """Build a `diffusers.UNet2DModel` that fits the pictures.

    It halves them up to three times, while their sides stay whole and 4 pixels or more.

    Args:
        input_shape: the (channels, height, width) of one picture.
        width: the channels of the first level, a multiple of 8. The others have twice as many.
        **options: arguments of `UNet2DModel`, which replace those chosen here.

    Returns:
        The model itself, with no wrapper.

    Example:
        >>> unet((1, 28, 28), width=8).config.block_out_channels
        [8, 16, 16]
    """
    channels, *sides = input_shape
    fitting = [n for n in (1, 2, 3) if min(sides) >= 4 * 2**n and math.gcd(*sides) % 2**n == 0]
    levels = len(options.get("down_block_types", ())) or 1 + len(fitting)
    widths = options.get("block_out_channels") or [width] + [2 * width] * (levels - 1)
    if math.gcd(*sides) % (step := 2 ** (len(widths) - 1)):
        fix = f"set task.image_size to a multiple of {step}"
        raise ValueError(f"{len(widths)} levels cannot halve pictures of {sides}; {fix}")
    if any(count % options.get("norm_num_groups", 8) for count in widths):
        raise ValueError(f"the levels have {widths} channels; use multiples of norm_num_groups, 8")
    fitted = {
        "sample_size": sides[0] if sides[0] == sides[1] else sides,
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": widths,
        "down_block_types": ["DownBlock2D"] * len(widths),
        "up_block_types": ["UpBlock2D"] * len(widths),
        "layers_per_block": 1,
        "norm_num_groups": 8,
    }
    with torch.device("cpu"):  # the tensors that an import makes need values
        kind = require("diffusers", extra="diffusers").UNet2DModel
    return kind(**fitted | options)


def is_diffusers(model: nn.Module) -> bool:
    """Not so for a subclass with a `forward` of its own, which is called like any user's model."""
    forward = getattr(type(model), "forward", None)
    return str(getattr(forward, "__module__", "")).startswith("diffusers.")


def velocity(model: nn.Module, x: Tensor, times: Tensor) -> Tensor:
    return -model(x, (1 - times) * 1000).sample


def sample(model: nn.Module, x: Tensor, steps: int) -> Tensor:
    """With diffusers' own scheduler, so that its pipeline draws the very same pictures."""
    kind = getattr(require("diffusers", extra="diffusers"), str(SCHEDULER["_class_name"]))
    scheduler = kind.from_config(SCHEDULER)
    scheduler.set_timesteps(steps, device=x.device)
    for timestep in scheduler.timesteps:
        x = scheduler.step(model(x, timestep).sample.float(), timestep, x).prev_sample
    return x
