"""A folder of snapshots as the source of `average_checkpoints`."""

from pathlib import Path
from typing import Any

from ema.checkpoints.memory import MemoryCheckpoint
from ema.checkpoints.series import Series
from ema.posthoc import snapshots
from ema.posthoc.checkpoint_average import CheckpointAverage
from ema.posthoc.rebuild import reconstruct
from ema.schedules import Decay, Uniform


class RecordedAverage(CheckpointAverage):
    """The average that `reconstruct` gives, as the one checkpoint that it is made of."""

    def __init__(self, folder: Path, schedule: Decay | None, step: Any = None) -> None:
        rebuilt = reconstruct(folder, Uniform() if schedule is None else schedule, step)
        steps, notes = [rebuilt.step], ["The average is rebuilt from the snapshots."]
        if rebuilt.references:
            notes.append("The snapshots leave out the frozen base, and so does the average.")
        checkpoint = MemoryCheckpoint(folder, rebuilt.weights)
        super().__init__(Series([checkpoint], steps, steps, notes=notes), [1.0])
        self._error, self.has_target = rebuilt.error, True
        self.snapshot_steps = [s for s in snapshots.steps_in(folder) if s < rebuilt.step] + steps


def is_recording(folder: Path) -> bool:
    return (folder / snapshots.INITIAL).is_file() and any(folder.glob(snapshots.SNAPSHOTS))
