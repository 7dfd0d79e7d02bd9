"""Velocity models for flow matching, called as `model(x, t)` with t from 0 to 1."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.models import builds_on_meta


class TimeEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer(
            "frequencies", math.pi * torch.logspace(-1, 4, 16, 2), persistent=False
        )
        self.project = nn.Sequential(nn.Linear(32, width), nn.SiLU())

    def forward(self, times: Tensor) -> Tensor:
        angles = times[:, None] * self.frequencies
        return self.project(torch.cat([angles.sin(), angles.cos()], dim=1))


class FiLMBlock(nn.Module):
    """A residual block whose normalised input is scaled and shifted by the time."""

    def __init__(self, norm: nn.Module, body: nn.Module, width: int, time_width: int) -> None:
        super().__init__()
        self.norm, self.body, self.film = norm, body, nn.Linear(time_width, 2 * width)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift = self.film(time).view(len(x), -1, *[1] * (x.dim() - 2)).chunk(2, dim=1)
        return x + self.body(self.norm(x) * (1 + scale) + shift)


@builds_on_meta
class ResidualMLP(nn.Module):
    """A residual MLP on flattened pictures, for very small ones such as the digits.

    Called as `model(x, times)`, with one time for each picture, it returns a velocity of x's shape.

    Args:
        input_shape: the shape of one picture.
        width: the number of hidden features.
        depth: the number of residual blocks.

    Example:
        >>> ResidualMLP((1, 8, 8))(torch.zeros(2, 1, 8, 8), torch.rand(2)).shape
        torch.Size([2, 1, 8, 8])
    """

    def __init__(self, input_shape: tuple[int, ...], width: int = 128, depth: int = 2) -> None:
        super().__init__()
        size = math.prod(input_shape)
        self.time, self.enter = TimeEmbedding(width), nn.Linear(size, width)
        self.blocks = nn.ModuleList(self._block(width) for _ in range(depth))
        self.leave, self.gate = nn.Linear(width, size), nn.Linear(width, size)

    @staticmethod
    def _block(width: int) -> FiLMBlock:
        body = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        return FiLMBlock(nn.LayerNorm(width), body, width, width)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        time, flat = self.time(times), x.flatten(1)
        hidden = self.enter(flat)
        for block in self.blocks:
            hidden = block(hidden, time)
        # Much of the velocity is a multiple of the input, which need not pass through the blocks.
        return (self.leave(hidden) + self.gate(time) * flat).view_as(x).clone()


@builds_on_meta
class UNet(nn.Module):
    """A small U-Net of three resolutions, for pictures of any size.

    Called as `model(x, times)`, with one time for each picture, it returns a velocity of x's shape.

    Args:
        in_chans: the pictures' channels.
        width: the channels at full resolution. Each lower resolution has twice as many.

    Example:
        >>> UNet(in_chans=3)(torch.zeros(2, 3, 9, 14), torch.rand(2)).shape
        torch.Size([2, 3, 9, 14])
    """

    def __init__(self, in_chans: int, width: int = 16) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.time = TimeEmbedding(widths[-1])
        steps = list(pairwise(widths))
        self.enter = nn.Conv2d(in_chans, width, 3, padding=1)
        self.down = nn.ModuleList(nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in steps)
        self.down_blocks = nn.ModuleList(self._block(b, widths[-1]) for _, b in steps)
        self.up = nn.ModuleList(nn.Conv2d(b, a, 1) for a, b in reversed(steps))
        self.up_blocks = nn.ModuleList(self._block(a, widths[-1]) for a, _ in reversed(steps))
        self.leave = nn.Conv2d(width, in_chans, 3, padding=1)

    @staticmethod
    def _block(width: int, time_width: int) -> FiLMBlock:
        first, second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        body = nn.Sequential(nn.SiLU(), first, nn.SiLU(), second)
        return FiLMBlock(nn.GroupNorm(math.gcd(4, width), width), body, width, time_width)

    def forward(self, x: Tensor, times: Tensor) -> Tensor:
        time, hidden, skips = self.time(times), self.enter(x), []
        for down, block in zip(self.down, self.down_blocks, strict=True):
            skips.append(hidden)
            hidden = block(down(hidden), time)
        for up, block in zip(self.up, self.up_blocks, strict=True):
            skip = skips.pop()
            hidden = block(F.interpolate(up(hidden), skip.shape[-2:]) + skip, time)
        return self.leave(hidden)
