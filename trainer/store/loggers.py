"""metrics.jsonl and TensorBoard events, which a resume rewinds to its checkpoint."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from ema.schedules import Schedule
from trainer import ranks
from trainer.config.schema import Config, flatten
from trainer.store.run import EVENTS, Run, to_json

# Unsmoothed, because TensorBoard's smoothing would make the raw curve look like an average's.
VALIDATION_CURVES = "http://localhost:6006/?tagFilter=%5Eval%2F&smoothing=0#timeseries"


class EventWriter:
    """One TensorBoard run. It writes at once, so that a checkpoint knows how long the file is."""

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self.file = (folder / f"{EVENTS}{time.time():.6f}.ema-trainer").open("ab", buffering=0)
        self._records = RecordWriter(_FullWrites(self.file))
        self._write(file_version="brain.Event:2")
        # Makes a TensorBoard that is already open forget what it read from this step on.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, prefix: str, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._write(step=step, summary=summary.scalar(f"{prefix}/{name}", value))

    def image(self, step: int, tag: str, picture: Tensor) -> None:
        self._write(
            step=step, summary=summary.image(tag, picture.float().nan_to_num(), dataformats="CHW")
        )

    def hparams(self, values: dict[str, Any]) -> None:
        # Only the second summary: with the first, runs whose keys differ lose their columns.
        self._write(summary=summary.hparams(values, {})[1])

    def _write(self, **fields: Any) -> None:
        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


class _FullWrites:
    """An unbuffered file takes only part of a write when the disk fills; the rest then raises."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, content: bytes) -> None:
        while content:
            content = content[self._file.write(content) :]


class Loggers:
    """On ranks other than 0 it writes nothing."""

    def __init__(self, run: Run, names: list[str], step: int, lengths: Mapping[str, int]) -> None:
        self._run = run
        self._writers: dict[str, EventWriter] = {}
        self._rows: IO[bytes] | None = None
        if not ranks.IS_MAIN:
            return
        run.rewind_rows(step)
        for file in self._event_files(names):
            if (length := lengths.get(file.relative_to(run.path).as_posix())) is None:
                file.unlink()
            elif file.stat().st_size > length:
                os.truncate(file, length)
        self._rows = (run.path / "metrics.jsonl").open("ab", buffering=0)
        self._writers = {name: EventWriter(run.path / name, step) for name in names}

    def describe(self, config: Config, schedules: Mapping[str, Schedule]) -> None:
        """One row of the HParams table for each of the weights."""
        settings = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in flatten(config.plain()).items()
            if value not in (None, []) and not key.endswith("_target_")
        }
        settings.pop("ema.decay", None)
        for name, writer in self._writers.items():
            own = {}
            if (schedule := schedules.get(name)) is not None:  # its cap, or else its last decay
                own["ema.decay"] = getattr(schedule, "decay", schedule(config.train.steps))
            choices = self._run.origin()["choices"]
            # The page shows the first five names that differ, in alphabetical order.
            writer.hparams({"ema.weights": name, **choices, **settings, **own})

    def row(self, step: int, weights: str, split: str, values: Mapping[str, float]) -> None:
        if self._rows:
            line = to_json({"step": step, "weights": weights, "split": split, **values})
            _FullWrites(self._rows).write(f"{line}\n".encode())
            self._writers[weights].scalars(step, split, values)

    def pictures(self, step: int, weights: str, pictures: Mapping[str, Tensor]) -> None:
        for tag, picture in pictures.items() if self._rows else ():
            self._writers[weights].image(step, tag, picture)

    def lengths(self) -> dict[str, int]:
        """Puts all that was logged safely on disk, and returns each event file's length."""
        for opened in self._opened():
            os.fsync(opened.fileno())
        files = self._event_files(list(self._writers))
        return {file.relative_to(self._run.path).as_posix(): file.stat().st_size for file in files}

    def close(self) -> None:
        for opened in self._opened():
            opened.close()

    def _opened(self) -> list[IO[bytes]]:
        return (
            [self._rows, *(writer.file for writer in self._writers.values())] if self._rows else []
        )

    def _event_files(self, names: list[str]) -> list[Path]:
        return [file for name in names for file in (self._run.path / name).glob(f"{EVENTS}*")]
