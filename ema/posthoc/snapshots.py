"""The files of a post-hoc recording, version 1. docs/formats.md describes them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ema.checks import some
from ema.posthoc import profiles
from ema.schedules import Power

FORMAT, VERSION = "ema-posthoc", 1
RECORDED = {"power-0.05": Power(0.05), "power-0.1": Power(0.10)}
INITIAL, RAW, SNAPSHOTS = "initial.safetensors", "raw.safetensors", "step-*.safetensors"


class Recording:
    """A folder of snapshots, read one tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.snapshots = {
            read_header(path)["step"]: path for path in sorted(folder.glob(SNAPSHOTS))
        }
        if not self.snapshots:
            raise ValueError(f"{folder} holds no snapshots; write them with ema.posthoc.Recorder")
        self.last = max(self.snapshots)
        self.sources = {
            profiles.Basis(step, schedule.gamma + 1): (path, f"{name}/")
            for step, path in self.snapshots.items()
            for name, schedule in RECORDED.items()
        }
        # A resume may have deleted the raw weights, which were ahead of its checkpoint.
        self.newest = folder / (RAW if (folder / RAW).exists() else INITIAL)
        if raw_step := read_header(self.newest)["step"]:
            self.sources[profiles.Basis(raw_step, profiles.RAW)] = (self.newest, "")
        self.bases = list(self.sources)

    def noise(self) -> list[float]:
        """Each basis's rounding error, against the size of a step as the last snapshot shows it."""
        short, long = (dict(_read(self.snapshots[self.last], f"{name}/")) for name in RECORDED)
        rounding = gap = 0.0
        for name, value in short.items():
            if (moved := float((_wide(value) - _wide(long[name])).abs().square().sum())) > 0:
                gap += moved
                # Rounding errs evenly within half a unit in the last place.
                rounding += (
                    float(_wide(value).abs().square().sum())
                    * torch.finfo(value.dtype).eps ** 2
                    / 24
                )
        in_steps = profiles.gap(self.last, *(s.gamma + 1 for s in RECORDED.values()))
        noise = rounding * in_steps / gap if gap else 0.0
        return [0.0 if basis.exponent == profiles.RAW else noise for basis in self.bases]

    def combine(self, coefficients: list[float], step: int) -> dict[str, Tensor]:
        nearest = self.snapshots[min(self.snapshots, key=lambda other: abs(other - step))]
        last = self.snapshots[self.last]
        initial = dict(_read(self.folder / INITIAL))
        with _open(last) as file:
            keys = file.keys()
        names = {key.partition("/")[2] for key in keys if not key.startswith("live/")}
        if late := sorted(names - initial.keys()):
            raise ValueError(
                f"{some(late)} did not exist when the recording began; it has no profile"
            )
        changes = {name: torch.zeros_like(_wide(initial[name])) for name in names}
        floors = {name: _wide(initial[name]) for name in names if name.endswith("running_var")}
        moved = set()
        for (path, prefix), coefficient in zip(self.sources.values(), coefficients, strict=True):
            # A parameter that an early snapshot lacks was frozen then, at its initial value.
            for name, value in _read(path, prefix):
                if name in changes:
                    changes[name].add_(_wide(value) - _wide(initial[name]), alpha=coefficient)
                    if name not in moved and not value.equal(initial[name].to(value.dtype)):
                        moved.add(name)
                if name in floors:
                    floors[name] = floors[name].minimum(value)
        weights = dict(_read(self.newest)) | dict(_read(nearest, "live/"))
        for name in names:
            value = changes.pop(name).add_(initial[name]) if name in moved else initial[name]
            if name in floors:  # negative coefficients can overshoot a variance
                value = value.maximum(floors[name] / 2)
            weights[name] = value.to(torch.promote_types(initial[name].dtype, torch.float32))
        return weights | {
            alias: weights[name] for alias, name in read_header(last)["aliases"].items()
        }


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in the snapshots' type, unless that would overflow or cannot hold it."""
    if tensor.is_complex() or (tensor.numel() and tensor.abs().max() > torch.finfo(dtype).max):
        return tensor
    return tensor.to(dtype)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError:
        advice = "; delete it to rebuild from the others" if path.name != INITIAL else ""
        raise ValueError(f"{path} is damaged{advice}") from None


def _read(path: Path, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    with _open(path) as file:
        for key in filter(lambda key: key.startswith(prefix), file.keys()):
            yield key.removeprefix(prefix), file.get_tensor(key)


def read_header(path: Path) -> dict[str, Any]:
    with _open(path) as file:
        header = json.loads((file.metadata() or {}).get(FORMAT, "{}"))
    if header.get("version") != VERSION:
        raise ValueError(f"{path} is no snapshot, or is from a newer ema-trainer")
    return header
