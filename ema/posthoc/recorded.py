"""A folder of snapshots as the source of `average_checkpoints`."""

import os
from functools import cached_property
from pathlib import Path

from torch import Tensor

from ema.checkpoints import output
from ema.checkpoints.memory import MemoryCheckpoint
from ema.checkpoints.series import Series
from ema.posthoc import snapshots
from ema.posthoc.blend import Progress
from ema.posthoc.checkpoint_average import CheckpointAverage
from ema.posthoc.rebuild import Rebuilt, reconstruct
from ema.schedules import Decay, Uniform


class RecordedAverage(CheckpointAverage):
    """The average that `reconstruct` gives. Its one path is the folder, at the last step."""

    def __init__(self, folder: Path, schedule: Decay | None) -> None:
        self._schedule = Uniform() if schedule is None else schedule
        files = [snapshots.Snapshot(file) for file in folder.glob(snapshots.SNAPSHOTS)]
        self.paths, self.coefficients, self.is_soup = [folder], [1.0], False
        self.steps = [max(file.step for file in files)]
        self.notes = [f"Rebuilt from {len(files)} snapshots."]

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return self._rebuilt.weights

    @property
    def error(self) -> float:
        return self._rebuilt.error

    @property
    def has_target(self) -> bool:
        return True

    def save(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        output.check_free(Path(path).expanduser(), self.paths)
        rebuilt = MemoryCheckpoint(self.paths[0], self.weights)
        CheckpointAverage(Series([rebuilt]), [1.0]).save(path, progress)

    @cached_property
    def _rebuilt(self) -> Rebuilt:
        rebuilt = reconstruct(self.paths[0], self._schedule)
        if rebuilt.references:
            self.notes.append("The snapshots leave out the frozen base, and so does the average.")
        return rebuilt


def is_recording(folder: Path) -> bool:
    return (folder / snapshots.INITIAL).is_file() and any(folder.glob(snapshots.SNAPSHOTS))
