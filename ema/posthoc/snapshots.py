"""The files of a post-hoc recording, version 2. docs/formats.md describes them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ema.checks import some
from ema.posthoc import movement, profiles
from ema.schedules import Power

FORMAT, VERSION = "ema-posthoc", 2
RECORDED = {"power-0.05": Power(0.05), "power-0.1": Power(0.10)}
INITIAL, RAW, SNAPSHOTS = "initial.safetensors", "raw.safetensors", "step-*.safetensors"

Resolve = Callable[[str], Tensor]


class Recording:
    """A folder of snapshots, read one tensor at a time."""

    def __init__(self, folder: Path, resolve: Resolve | None = None) -> None:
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
        self.raw_step = read_header(self.newest)["step"]
        if self.raw_step:
            self.sources[profiles.Basis(self.raw_step, profiles.RAW)] = (self.newest, "")
        self.bases = list(self.sources)
        self.references: dict[str, str] = _references(self.newest)
        changed = _averaged_names(self.snapshots[self.last]) & {*_references(folder / INITIAL)}
        if changed and resolve is None:
            problem = (
                f"{min(changed)} has changed, and the recording only refers to its first value"
            )
            raise ValueError(f"{problem}; pass resolve")
        self._resolve = resolve if changed else None

    def measure(self) -> tuple[Tensor, Tensor]:
        """Each step's squared change, as `step_sizes` gives it, and each basis's rounding."""
        snapshots = [self.snapshots[step] for step in sorted(self.snapshots)]
        files = [self.folder / INITIAL, *snapshots, *[self.newest] * (self.raw_step >= self.last)]
        stamped = tuple((path, path.stat().st_mtime_ns) for path in files)
        sizes, rounding = _measure(stamped, self._resolve)
        noise = [rounding * (basis.exponent != profiles.RAW) for basis in self.bases]
        return sizes, sizes.new_tensor(noise)

    def distance_to_raw(self, weights: dict[str, Tensor], step: int) -> float | None:
        """Squared, if the recording has the raw weights of that step."""
        if step != self.raw_step:
            return None
        averaged, raw = _averaged_names(self.snapshots[self.last]), _read(self.newest)
        return sum(_square(_wide(value) - weights[name]) for name, value in raw if name in averaged)

    def combine(self, coefficients: list[float], step: int) -> dict[str, Tensor]:
        nearest = self.snapshots[min(self.snapshots, key=lambda other: abs(other - step))]
        last = self.snapshots[self.last]
        names = _averaged_names(last)
        initial = _initial(self.folder / INITIAL, names, self._resolve)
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
        aliases = read_header(last)["aliases"].items()
        return weights | {alias: weights[name] for alias, name in aliases if name in weights}


@lru_cache(maxsize=1)  # a search rebuilds many averages from one recording
def _measure(files: tuple[tuple[Path, int], ...], resolve: Resolve | None) -> tuple[Tensor, float]:
    """Each step's squared change, and a snapshot's squared rounding error.

    `files` has the initial weights, the snapshots and perhaps the raw weights, with their times.
    """
    (first, _), *later = files
    label, schedule = next(iter(RECORDED.items()))
    exponent, snapshots = schedule.gamma + 1, [path for path, _ in later if path.name != RAW]
    names = _averaged_names(snapshots[-1])
    initial = _initial(first, names, resolve)
    averages, means = dict(initial), dict(initial)
    points, moved, gains = [movement.Point(0)], [], [1.0]
    for path in snapshots:
        # A power average less what it kept of the one before is a mean of the steps between them.
        start, step = points[-1].end, read_header(path)["step"]
        gain, distance, rounding = 1 / (1 - (start / step) ** exponent), 0.0, 0.0
        for name, value in _read(path, f"{label}/"):
            if name in initial and not value.equal(initial[name].to(value.dtype)):
                mean = _wide(averages[name]).lerp(_wide(value), gain)
                distance += _square(mean - means[name])
                averages[name], means[name] = value, mean
                # Rounding errs evenly within half a unit in the last place.
                rounding += _square(_wide(value)) * torch.finfo(value.dtype).eps ** 2 / 24
        between = torch.arange(start, step, dtype=torch.float64, device="cpu")
        points.append(movement.Point(start, gain * (1 - (between / step) ** exponent)))
        moved.append(distance)
        gains.append(gain)
    # Each distance has the rounding errors of three snapshots in it, times these gains.
    noise = [rounding * (b**2 + (a + b - 1) ** 2 + (a - 1) ** 2) for a, b in pairwise(gains)]
    for raw, _ in later[len(snapshots) :]:
        points.append(movement.Point(read_header(raw)["step"]))
        moved.append(sum(_square(_wide(v) - means[n]) for n, v in _read(raw) if n in means))
        noise.append(rounding * (gain**2 + (gain - 1) ** 2))
    distances = [max(all_ - rounded, all_ / 10) for all_, rounded in zip(moved, noise, strict=True)]
    return movement.step_sizes(points, distances, points[-1].end), rounding


def _averaged_names(snapshot: Path) -> set[str]:
    with _open(snapshot) as file:
        keys = file.keys()
    return {key.partition("/")[2] for key in keys if not key.startswith("live/")}


def _initial(file: Path, names: set[str], resolve: Resolve | None) -> dict[str, Tensor]:
    stored = {name: value for name, value in _read(file) if name in names}
    if resolve is None:
        return stored
    return stored | {name: resolve(to) for name, to in _references(file).items() if name in names}


def _references(file: Path) -> dict[str, str]:
    return dict(read_header(file).get("references", {}))  # version 1 has none


def _square(tensor: Tensor) -> float:
    """A buffer may hold NaN or infinities, which say nothing of how far the weights moved."""
    return movement.square(tensor.nan_to_num(0, 0, 0))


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
    if header.get("version") not in (1, VERSION):
        raise ValueError(f"{path} is no snapshot, or is from a newer ema-trainer")
    return header
