"""Where a run's figures and pictures go: metrics.jsonl, PNG files, TensorBoard and trackers."""

import os
import re
import warnings
from collections.abc import Callable, Mapping
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ema.files import atomic_write
from trainer.parallel import ranks
from trainer.store import tensorboard
from trainer.store.run import Run, to_json
from trainer.store.trackers import Logger, Tracker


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
        """`settings` are by weights. The logs are cut back to their `lengths` at `step`."""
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
            self._log(weights, methodcaller("scalars", step, tagged))

    def pictures(self, step: int, weights: str, pictures: Mapping[str, Tensor]) -> None:
        if not ranks.IS_MAIN:
            return
        for name, picture in pictures.items():
            pixels = (picture.float().nan_to_num() * 255).clamp(0, 255).to("cpu", torch.uint8)
            image = to_pil_image(pixels)
            file = self._run.path / weights / (re.sub(r"[^\w-]", "_", name) + ".png")
            with atomic_write(file) as unfinished:
                image.save(unfinished, "PNG")
            self._log(weights, methodcaller("picture", step, name, image))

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

    def _log(self, weights: str, call: Callable[[Logger], None]) -> None:
        call(self._boards[weights])
        for tracker in self._trackers:
            tracker.log(weights, call)
