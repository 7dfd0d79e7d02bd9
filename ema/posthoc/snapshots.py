"""The files of a post-hoc recording, version 2. docs/formats.md describes them."""

import copy
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from ema.checkpoints.lazy import LazyTensor, MemoryTensor, chunks
from ema.checkpoints.safetensors_file import SafetensorsFile
from ema.posthoc import profiles
from ema.posthoc.weighted_sum import weighted_sum, widened
from ema.schedules import Power

FORMAT, VERSION = "ema-posthoc", 2
RECORDED = {"power-0.05": Power(0.05), "power-0.1": Power(0.10)}
INITIAL, RAW, SNAPSHOTS = "initial.safetensors", "raw.safetensors", "step-*.safetensors"
BEST = "best.safetensors"  # the raw weights that a framework's evaluations found best
FROZEN = "frozen"  # the reference to a parameter that stays in the user's model
_NEGLIGIBLE = 1e-7  # a basis with a smaller coefficient is not read

Resolve = Callable[[str], Tensor]


class Snapshot(SafetensorsFile):
    """One file of a recording: a snapshot, the initial weights or the newest raw ones."""

    step: int

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(path)
        except ValueError:
            advice = "" if path.name == INITIAL else "; delete it to rebuild from the others"
            raise ValueError(f"{path} is damaged{advice}") from None
        header = json.loads(self.metadata.get(FORMAT, "{}"))
        if header.get("version") not in (1, VERSION):
            raise ValueError(f"{path} is no snapshot, or is from a newer ema-trainer")
        self.step = header["step"]
        self.aliases: dict[str, str] = header.get("aliases", {})
        self.references: dict[str, str] = header.get("references", {})  # version 1 has none
        self.run_id: str | None = header.get("run_id")
        self.score: float = header.get("score", math.nan)

    def group(self, label: str) -> dict[str, LazyTensor]:
        """The tensors of one recorded average, or with "live" those that are not averaged."""
        prefix, named = f"{label}/", self.weights.items()
        return {key.removeprefix(prefix): t for key, t in named if key.startswith(prefix)}


class Recording:
    """A folder of snapshots.

    Attributes:
        snapshots: oldest first.
        raw: the newest raw weights, or the initial ones if a resume has deleted those.
        bases: every recorded average, and the raw weights, with their tensors.
        start: the initial value of each tensor that was averaged.
    """

    def __init__(self, folder: Path, resolve: Resolve | None = None) -> None:
        self.snapshots = sorted(map(Snapshot, folder.glob(SNAPSHOTS)), key=lambda file: file.step)
        if not self.snapshots:
            raise ValueError(f"{folder} holds no snapshots; write them with ema.posthoc.Recorder")
        self.last = self.snapshots[-1]
        self.initial = Snapshot(folder / INITIAL)
        self.raw = Snapshot(folder / RAW) if (folder / RAW).exists() else self.initial
        self.bases = {
            profiles.Basis(snapshot.step, schedule.gamma + 1): snapshot.group(label)
            for snapshot in self.snapshots
            for label, schedule in RECORDED.items()
        }
        if self.raw.step:
            self.bases[profiles.Basis(self.raw.step, profiles.RAW)] = self.raw.weights
        self.start = self._start(self.last.group(next(iter(RECORDED))), resolve)

    def until(self, step: int) -> "Recording":
        """Without the bases that an average of this step does not need, which may have diverged."""
        end = next(snapshot.step for snapshot in self.snapshots if snapshot.step >= step)
        if end == self.last.step:
            return self
        earlier = copy.copy(self)
        earlier.bases = {basis: saved for basis, saved in self.bases.items() if basis.step <= end}
        return earlier

    def combine(self, coefficients: list[float], step: int) -> dict[str, Tensor]:
        """The state dict with these coefficients of `bases`. The initial weights get the rest."""
        nearest = min(self.snapshots, key=lambda snapshot: abs(snapshot.step - step))
        unaveraged = self.raw.weights | nearest.group("live")
        weights = {name: t.load() for name, t in unaveraged.items() if name not in self.start}
        terms = zip(self.bases.values(), coefficients, strict=True)
        needed = [(basis, value) for basis, value in terms if abs(value) > _NEGLIGIBLE]
        for name in self.start:
            weights[name] = self._sum(name, needed)
        aliases = self.last.aliases.items()
        return weights | {alias: weights[name] for alias, name in aliases if name in weights}

    def _sum(self, name: str, terms: list[tuple[dict[str, LazyTensor], float]]) -> Tensor:
        start = self.start[name]
        initial = start.load()
        result = initial.to(torch.promote_types(initial.dtype, torch.float32), copy=True)
        # A parameter that an early snapshot lacks was frozen then, at its initial value.
        tensors = [start, *(basis.get(name, start) for basis, _ in terms)]
        coefficients = [1 - sum(value for _, value in terms), *(value for _, value in terms)]
        if all(is_unchanged(tensor.load(), initial) for tensor in tensors[1:]):
            return result  # the snapshots may have rounded it
        wide = torch.promote_types(initial.dtype, torch.float64)
        for chunk in chunks(tensors[-1].like):
            total = weighted_sum(tensors, coefficients, chunk, wide).total
            if name.endswith("running_var"):  # negative coefficients can take a variance below 0
                smallest = torch.stack([widened(t.read(chunk)) for t in tensors]).amin(0)
                total = total.maximum(smallest / 2)
            result[chunk] = total
        return result

    def _start(self, names: Iterable[str], resolve: Resolve | None) -> dict[str, LazyTensor]:
        stored, references = self.initial.weights, self.initial.references
        start = {name: stored[name] for name in names if name in stored}
        for name in sorted(set(names) - stored.keys()):
            if references.get(name, FROZEN) == FROZEN:
                # It was added or unfrozen later, and the longer average is nearest to its start.
                values = (snapshot.group(list(RECORDED)[-1]) for snapshot in self.snapshots)
                start[name] = next(group[name] for group in values if name in group)
                continue
            if resolve is None:
                problem = f"{name} has changed, and the recording only refers to its first value"
                raise ValueError(f"{problem}; pass resolve")
            start[name] = MemoryTensor(self.initial.path, resolve(references[name]))
        return start


def steps_in(folder: Path) -> list[int]:
    """The steps of a folder's snapshots, oldest first."""
    return sorted(Snapshot(path).step for path in folder.glob(SNAPSHOTS))


def is_unchanged(recorded: Tensor, initial: Tensor) -> bool:
    return recorded.equal(initial.to(recorded.dtype))
