"""TensorBoard's events, which a resume rewinds to its checkpoint.

Each write opens and closes its file, so that a checkpoint knows how long the file is.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from trainer.store.run import EVENTS

# Unsmoothed, because TensorBoard's smoothing would make the raw curve look like an average's.
VALIDATION_CURVES = "http://localhost:6006/?tagFilter=%5Eval%2F&smoothing=0#timeseries"


class TensorBoard:
    """One TensorBoard run. SummaryWriter writes from a thread, which hides a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self.path = folder / f"{EVENTS}{time.time():.6f}.ema-trainer"
        self._write(file_version="brain.Event:2")
        # Makes a TensorBoard that is already open forget what it read from this step on.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        for tag, value in values.items():
            self._write(step=step, summary=summary.scalar(tag, value))

    def picture(self, step: int, name: str, image: Image) -> None:
        pixels = np.atleast_3d(np.array(image))
        self._write(step=step, summary=summary.image(name, pixels, dataformats="HWC"))

    def close(self, status: str) -> None:
        pass

    def hparams(self, settings: Mapping[str, Any]) -> None:
        """Write this run's row of the HParams table."""
        cells = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in settings.items()
            if value not in (None, []) and not key.endswith("_target_")
        }
        # Only the second summary: with the first, runs whose keys differ lose their columns.
        self._write(summary=summary.hparams(cells, {})[1])

    def _write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def event_files(run: Path, names: list[str]) -> dict[str, Path]:
    files = (file for name in names for file in (run / name).glob(f"{EVENTS}*.ema-trainer"))
    return {f"{file.parent.name}/{file.name}": file for file in files}


def rewind(run: Path, names: list[str], lengths: Mapping[str, int]) -> None:
    for name, file in event_files(run, names).items():
        if name not in lengths:
            file.unlink()
        elif file.stat().st_size > lengths[name]:
            os.truncate(file, lengths[name])
