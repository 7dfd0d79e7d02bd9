"""Where a run's figures and pictures go: metrics.jsonl, PNG files, TensorBoard and trackers."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import methodcaller
from typing import Any, Protocol

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ema.files import atomic_write
from tasks import randomness
from trainer import console
from trainer.errors import describe
from trainer.parallel import ranks
from trainer.store import tensorboard
from trainer.store.run import Run, to_json


class Logger(Protocol):
    """Records one of the weights. All get the same tags, so that their curves overlay."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    def picture(self, step: int, name: str, image: Image) -> None: ...

    def close(self, status: str) -> None: ...


class Tracker:
    """The loggers of one entry of `loggers`. After a failure, they are only closed."""

    def __init__(self, label: str, make: Callable[..., Logger]) -> None:
        self._label, self._make, self._failed = label, make, False
        self._loggers: dict[str, Logger] = {}

    def open(self, weights: str, **facts: Any) -> None:
        if not self._failed:
            with self._guarded():
                self._loggers[weights] = self._make(weights=weights, **facts)

    def tell(self, weights: str, call: Callable[[Logger], None]) -> None:
        if not self._failed:
            with self._guarded():
                call(self._loggers[weights])

    def close(self, status: str) -> None:
        for logger in self._loggers.values():
            with self._guarded():
                logger.close(status)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        states = randomness.get_states()  # what a tracker draws must not change the training
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self._failed:
                cause = describe(error).splitlines()[0][:300]
                console.warn(
                    f"the logger {self._label} failed, and training goes on without it ({cause})"
                )
            self._failed = True
        finally:
            randomness.set_states(states)


class Loggers:
    """On ranks other than 0 it writes nothing."""

    def __init__(
        self,
        run: Run,
        settings: Mapping[str, dict[str, Any]],
        trackers: list[Tracker],
        step: int,
        lengths: Mapping[str, int],
    ) -> None:
        """`settings` are by weights, and `lengths` are those of the checkpoint of this `step`."""
        self._run, self._names = run, list(settings) if ranks.IS_MAIN else []
        self._trackers, self._boards = trackers, {}
        if ranks.IS_MAIN:
            run.rewind_rows(step)
        tensorboard.rewind(run.path, self._names, lengths)
        for name in self._names:
            self._boards[name] = tensorboard.TensorBoard(run.path / name, step)
            if not step:
                self._boards[name].hparams(settings[name])
            for tracker in trackers:
                tracker.open(
                    name, folder=run.path, record_id=run.record_id(name), settings=settings[name]
                )

    def row(self, step: int, weights: str, split: str, values: Mapping[str, float]) -> None:
        if ranks.IS_MAIN:
            own = {"step": step, "weights": weights, "split": split}
            for name in own.keys() & values.keys():
                warnings.warn(f"metrics.jsonl has its own {name}; rename the task's", stacklevel=1)
            line = to_json(own | dict(values) | own)
            with (self._run.path / "metrics.jsonl").open("ab") as file:
                file.write(f"{line}\n".encode())
            tagged = {f"{split}/{name}": value for name, value in values.items()}
            self._tell(weights, methodcaller("scalars", step, tagged))

    def pictures(self, step: int, weights: str, pictures: Mapping[str, Tensor]) -> None:
        for name, picture in pictures.items() if ranks.IS_MAIN else ():
            pixels = (picture.float().nan_to_num() * 255).clamp(0, 255).to("cpu", torch.uint8)
            image = to_pil_image(pixels)
            file = self._run.path / weights / (re.sub(r"[^\w-]", "_", name) + ".png")
            with atomic_write(file) as unfinished:
                image.save(unfinished, "PNG")
            self._tell(weights, methodcaller("picture", step, name, image))

    def close(self, status: str) -> None:
        for board in self._boards.values():
            board.close(status)
        for tracker in self._trackers:
            tracker.close(status)

    def lengths(self) -> dict[str, int]:
        """Puts all that was logged safely on disk, and returns each event file's length."""
        events = tensorboard.event_files(self._run.path, self._names)
        for path in (self._run.path / "metrics.jsonl", *events.values()):
            with path.open("ab") as file:
                os.fsync(file.fileno())
        return {name: file.stat().st_size for name, file in events.items()}

    def _tell(self, weights: str, call: Callable[[Logger], None]) -> None:
        call(self._boards[weights])
        for tracker in self._trackers:
            tracker.tell(weights, call)
