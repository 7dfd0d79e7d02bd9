"""metrics.jsonl and TensorBoard events, which a resume rewinds to its checkpoint.

Each write opens and closes its file, so that a checkpoint knows how long the file is.
"""

import os
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from trainer import ranks
from trainer.store.run import EVENTS, Run, to_json

# Unsmoothed, because TensorBoard's smoothing would make the raw curve look like an average's.
VALIDATION_CURVES = "http://localhost:6006/?tagFilter=%5Eval%2F&smoothing=0#timeseries"


class EventWriter:
    """One TensorBoard run. SummaryWriter writes from a thread, which hides a full disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self.path = folder / f"{EVENTS}{time.time():.6f}.ema-trainer"
        self.write(file_version="brain.Event:2")
        # Makes a TensorBoard that is already open forget what it read from this step on.
        self.write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, prefix: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self.write(step=step, summary=summary.scalar(f"{prefix}/{name}", value))

    def write(self, **fields: Any) -> None:
        with self.path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class Loggers:
    """On ranks other than 0 it writes nothing."""

    def __init__(self, run: Run, names: list[str], step: int, lengths: Mapping[str, int]) -> None:
        self._folder, self._names = run.path, names if ranks.IS_MAIN else []
        if ranks.IS_MAIN:
            run.rewind_rows(step)
        for name, file in self._event_files().items():
            if name not in lengths:
                file.unlink()
            elif file.stat().st_size > lengths[name]:
                os.truncate(file, lengths[name])
        self._writers = {name: EventWriter(run.path / name, step) for name in self._names}

    def hparams(self, settings: Mapping[str, Any], decays: Mapping[str, float]) -> None:
        """One row of the HParams table for each of the weights."""
        cells = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in settings.items()
            if value not in (None, []) and key != "ema.decay" and not key.endswith("_target_")
        }
        for name, writer in self._writers.items():
            # The page shows the first five names that differ, in alphabetical order.
            own = {"ema.weights": name} | ({"ema.decay": decays[name]} if name in decays else {})
            # Only the second summary: with the first, runs whose keys differ lose their columns.
            writer.write(summary=summary.hparams(cells | own, {})[1])

    def row(self, step: int, weights: str, split: str, values: Mapping[str, float]) -> None:
        if ranks.IS_MAIN:
            own = {"step": step, "weights": weights, "split": split}
            for name in own.keys() & values.keys():
                warnings.warn(f"metrics.jsonl has its own {name}; rename the task's", stacklevel=1)
            line = to_json(own | dict(values) | own)
            with (self._folder / "metrics.jsonl").open("ab") as file:
                file.write(f"{line}\n".encode())
            self._writers[weights].scalars(step, split, values)

    def pictures(self, step: int, weights: str, pictures: Mapping[str, Tensor]) -> None:
        for tag, picture in pictures.items() if ranks.IS_MAIN else ():
            image = summary.image(tag, picture.float().nan_to_num(), dataformats="CHW")
            self._writers[weights].write(step=step, summary=image)

    def lengths(self) -> dict[str, int]:
        """Puts all that was logged safely on disk, and returns each event file's length."""
        for path in (self._folder / "metrics.jsonl", *self._event_files().values()):
            with path.open("ab") as file:
                os.fsync(file.fileno())
        return {name: file.stat().st_size for name, file in self._event_files().items()}

    def _event_files(self) -> dict[str, Path]:
        files = (f for name in self._names for f in (self._folder / name).glob(f"{EVENTS}*"))
        return {f"{file.parent.name}/{file.name}": file for file in files}
