"""Classifiers of the digits that are awkward to shard."""

import functools
import os
from pathlib import Path

import torch
from torch import nn

from tasks.models import builds_on_meta


class Routed(nn.Module):
    """Each sample takes one of its experts. Few samples take the third, and none the fourth."""

    def __init__(self, width):
        super().__init__()
        self.choices = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x, route):
        out = x.clone()
        for index in route.unique().tolist():
            out[route == index] += self.choices[index](x[route == index]).tanh().to(x.dtype)
        return out


@builds_on_meta
class Experts(nn.Module):
    def __init__(self, width=9):
        super().__init__()
        self.enter, self.leave = nn.Linear(64, width), nn.Linear(width, 10)
        self.layers = nn.ModuleList(Routed(width) for _ in range(2))
        Path(f"built-{os.environ.get('RANK')}-{self.enter.weight.device}").touch()

    def forward(self, pictures):
        route = (pictures.flatten(1).sum(1) * 7).long() % 9 // 4
        x = self.enter(pictures.flatten(1))
        for layer in self.layers:
            x = layer(x, route)
        return self.leave(x)


class Branching(nn.Module):
    """Its outermost list is chosen from, and differently on each rank."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(64, 10) for _ in range(2))

    def forward(self, pictures):
        return self.heads[int(os.environ["RANK"])](pictures.flatten(1))


@builds_on_meta
class Tied(nn.Module):
    """With a weight in two blocks, random buffers, and views that are changed in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.layers[1].weight = self.layers[0].weight
        self.head = nn.Linear(64, 10)
        self.register_buffer("shift", torch.randn(8).view(1, 8), persistent=False)
        self.register_buffer("mask", torch.rand(8) < 0.9)

    def forward(self, pictures):
        x = (pictures[:, 0] + self.shift) * self.mask
        for layer in self.layers:
            x = x + layer(x).relu_()
        return self.head(x.flatten(1))


@functools.cache
def cached_identity():
    return torch.eye(64)


class Hiding(nn.Linear):
    """With a random tensor in a closure, which no other rank could be sent."""

    def __init__(self):
        super().__init__(64, 10)
        mixing = torch.randn(64, 64) / 8 + cached_identity()
        self.mix = lambda x: x @ mixing

    def forward(self, pictures):
        return super().forward(self.mix(pictures.flatten(1)))


class Asking(nn.Linear):
    """It reads a value while it is built."""

    def __init__(self):
        super().__init__(64, 10)
        self.order = torch.randperm(64).tolist()

    def forward(self, pictures):
        return super().forward(pictures.flatten(1)[:, self.order])


class Drawing(nn.Linear):
    """Its constant is drawn on the CPU even when its weights are not."""

    def __init__(self):
        super().__init__(64, 10)
        self.mixing = torch.randn(64, 64, device="cpu") / 8

    def forward(self, pictures):
        return super().forward(pictures.flatten(1) @ self.mixing)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.GRU(8, 6, batch_first=True), nn.Linear(6, 10)

    def forward(self, pictures):
        return self.head(self.rows(pictures[:, 0])[0][:, -1])


class Choosing(Branching):
    """Every rank calls both blocks, but takes its loss from another."""

    def forward(self, pictures):
        return [head(pictures.flatten(1)) for head in self.heads][int(os.environ["RANK"])]


class Reaching(Branching):
    def forward(self, pictures):
        return pictures.flatten(1) @ self.heads[0].weight.T


class Normed(Experts):
    """With layers whose float32 buffers meet their weights."""

    def __init__(self):
        super().__init__()
        self.enter = nn.utils.spectral_norm(self.enter)
        nn.utils.parametrizations.spectral_norm(self.layers[0].choices[0])
        self.layers[1].choices[2] = nn.Sequential(
            nn.Unflatten(1, (1, 9)), nn.BatchNorm1d(1), nn.Flatten()
        )
