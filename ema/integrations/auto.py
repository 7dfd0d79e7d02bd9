"""What both callbacks do with `decay="auto"`, whatever the framework."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ema import ranks, sharding
from ema.engine.steps import innermost, stepper
from ema.integrations import after_real_steps
from ema.posthoc import scoring, selection
from ema.posthoc.auto_recorder import AutoRecorder
from ema.posthoc.selection import Judge, Selection
from ema.posthoc.snapshots import Snapshot

_OPTIONS = ("snapshot_every", "limit", "dtype", "device")


def is_auto(options: Mapping[str, Any]) -> bool:
    return isinstance(decay := options.get("decay"), str) and decay == "auto"


class AutoCallback:
    """Records each batch in which some optimizer really stepped, and searches at the end."""

    def __init__(self, folder: str | os.PathLike[str] | None, options: Mapping[str, Any]) -> None:
        self._options = {key: value for key, value in options.items() if key != "decay"}
        if unknown := sorted(self._options.keys() - set(_OPTIONS)):
            raise ValueError(f'{unknown[0]} is no option with decay="auto"; drop it')
        self._folder = folder
        self._recorder: AutoRecorder | None = None
        self._result: Selection | None = None
        self._optimizers: list[Any] = []
        self._removers: list[Callable[[], None]] = []
        self._stepped = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_removers": []}  # a pickled optimizer loses its hooks

    @property
    def result(self) -> Selection:
        """The winner, the table and the verdict, once training has ended."""
        if self._result is None:
            raise RuntimeError("there is no result in this process; it comes when training ends")
        return self._result

    def restore(self) -> None:
        """Put the last raw weights back into the model, in place of the winner."""
        if self._recorder:
            self._recorder.restore()

    def _start(
        self,
        model: nn.Module,
        optimizers: Iterable[Any],
        default_folder: Path,
        saved: Mapping[str, Any] | None,
    ) -> None:
        """`saved` is what `_state` gave for the checkpoint that is resumed."""
        self._stop()
        folder = ranks.on_first(lambda: _folder_for(self._folder, default_folder, saved))
        self._optimizers = [innermost(stepper(each, model)) for each in optimizers]
        self._recorder = recorder = AutoRecorder(model, folder, **self._options)
        self._result = None
        if saved:
            recorder.load_state_dict(saved)
        recorder.begin()
        self._removers = after_real_steps(self._optimizers, model, self._note_step)

    def _note_step(self) -> None:
        self._stepped = True

    def _end_batch(self) -> None:
        if self._recorder and self._stepped:
            self._recorder.update()
        self._stepped = False

    def _state(self) -> dict[str, Any]:
        """Whole on rank 0. Every rank of a sharded model must call it."""
        if self._recorder is None:
            return {}
        state = self._recorder.state_dict() | {"folder": str(self._recorder.folder)}
        return sharding.whole_on_host(state, keep=ranks.is_first())

    def _note_evaluation(self, score: float, direction: str) -> None:
        """The framework has scored the raw weights, during training."""
        if self._recorder and self._removers:
            agreed = scoring.value(ranks.gather(scoring.Part(score)))
            self._recorder.keep_if_best(agreed, direction)

    def _select(self, judge: Judge) -> None:
        self._stop()
        if self._recorder and self._recorder.step:
            self._result = selection.select(
                self._recorder, replace(judge, optimizers=self._optimizers)
            )
            if ranks.is_first():
                print(f"\n{self._result}", flush=True)

    def _stop(self) -> None:
        for remove in self._removers:
            remove()
        self._removers, self._stepped = [], False


def _folder_for(given: Any, default: Path, saved: Mapping[str, Any] | None) -> Path:
    """A run that is resumed into another place leaves the original's snapshots as they are."""
    if not saved:
        return Path(given) if given else _unused(default)
    source = Path(saved["folder"])
    here = Path(given).expanduser() if given else default.with_name(source.name)
    if not source.is_dir() or here.resolve() == source.resolve():
        return here
    if not given:
        here = _unused(default)
    if not any(here.glob("*.safetensors")):
        here.mkdir(parents=True, exist_ok=True)
        for file in source.glob("*.safetensors"):
            if Snapshot(file).step <= saved["averages"]["step"]:
                _link_or_copy(file, here / file.name)
    return here


def _link_or_copy(file: Path, to: Path) -> None:
    """A recording replaces its files and never writes into one, so two may share them."""
    try:
        to.hardlink_to(file)
    except OSError:
        shutil.copyfile(file, to)


def _unused(folder: Path) -> Path:
    """An earlier run in the same place keeps its snapshots."""
    others = (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
    return next(path for path in itertools.chain([folder], others) if not path.exists())
