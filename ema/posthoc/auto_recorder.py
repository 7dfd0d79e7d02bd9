"""The recorder behind `Auto` and `decay="auto"`, which can also put weights into its model."""

import math
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ema import ranks, sharding
from ema.average import Average
from ema.engine.caches import changing_weights
from ema.engine.entries import has_memory
from ema.engine.naming import plain_state
from ema.engine.swap import write
from ema.posthoc import search, snapshots
from ema.posthoc.recorder import Recorder
from ema.posthoc.snapshots import BEST, FROZEN, INITIAL, RAW, RECORDED, Snapshot
from ema.strategies import WithoutFrozen

FIRST_SPACING = 8
LIMIT = 30  # snapshots of two averages; with the first, newest and best weights, 63 copies


class AutoRecorder(Recorder):
    """Records what is trained and the buffers, in a bounded number of snapshots."""

    def __init__(
        self,
        model: nn.Module,
        folder: str | os.PathLike[str],
        snapshot_every: int = FIRST_SPACING,
        limit: int = LIMIT,
        **options: Any,
    ) -> None:
        folder = Path(folder).expanduser().absolute()  # a script may change its folder later
        super().__init__(model, folder, snapshot_every, limit=limit, **options)
        self._raw: dict[str, Tensor] | None = None  # while the model holds other weights

    def _new_average(self, model: nn.Module, **options: Any) -> Average:
        return WithoutFrozen(model, RECORDED, **options)

    def _gathered(
        self, tensors: Mapping[str, Any], prefixed: bool
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """A frozen base is not even gathered."""
        tracker, entries = self._average._tracker, self._average._entries()
        frozen = {n for n, e in entries.items() if e.frozen and n not in tracker.shadows.stacks}
        frozen |= {alias for alias, name in tracker.aliases.items() if name in frozen}
        trained = {name: tensor for name, tensor in tensors.items() if name not in frozen}
        kept, _ = super()._gathered(trained, prefixed)
        return kept, dict.fromkeys(sorted(frozen), FROZEN)

    @property
    def holds_raw(self) -> bool:
        return self._raw is None

    @property
    def has_buffers(self) -> bool:
        return any(entry.buffer for entry in self._average._entries().values())

    def begin(self) -> None:
        """Before the first update, this takes the folder and says how much disk it needs."""
        if self._claimed:
            return
        if self.step and not self._ask_first((self.folder / INITIAL).exists, otherwise=True):
            warnings.warn(
                f"{self.folder} lacks the snapshots of the run that is resumed, so the averages "
                "start here; to search the whole run, put its folder there",
                stacklevel=2,
            )
            self._average.load_state_dict(self._average.state_dict() | {"step": 0})
        if self.step == 0:  # weights may have been loaded since the averages were made
            for name in RECORDED:
                self._average.sync(name)
        self._claim_folder()
        if ranks.is_first() and self._room:
            size = (self._room + 1.5) * self.snapshot_bytes
            disk = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
            short = " (the disk is short)" if self._room != self.limit else ""
            kept = f"at most {self._room} snapshots{short} in {self.folder}"
            print(f"ema: keeps {kept}, which take up to {disk}", file=sys.stderr)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Unlike a `Recorder`, it goes on without its folder."""
        self._average.load_state_dict(state_dict["averages"])
        self.rewind()

    def rewind(self) -> None:
        """A state has been loaded, and the model is taken to hold its raw weights."""
        self._claimed, self._raw = False, None

    def keep_if_best(self, score: float, direction: str) -> None:
        """Store the raw weights if no evaluation has found better ones. Every rank must call it."""

        def is_best() -> bool:
            before = Snapshot(path).score if (path := self.folder / BEST).exists() else math.nan
            table = {"kept": search.Trial(before), "new": search.Trial(score)}
            return search.winner(table, direction) == "new"

        if self._claimed and self.step and self._ask_first(is_best):
            self._write_state(BEST, plain_state(self._model), score=score)

    def finish(self) -> list[int]:
        """Take the last snapshot, and return all their steps. Every rank must call it."""
        self.restore()
        stored = ranks.on_first(lambda: snapshots.steps_in(self.folder))
        if not self._claimed and stored and stored[-1] >= self.step:
            # Nothing was trained here, so the folder knows more than the model does.
            self._load_file(RAW)
            self._raw = None
            return stored
        if not self.step:
            raise RuntimeError(
                "no optimizer step has been recorded; create Auto before the loop, "
                "with the optimizer that the loop steps"
            )
        self.begin()
        self.snapshot()
        return ranks.on_first(lambda: snapshots.steps_in(self.folder))

    def best_raw_step(self) -> int | None:
        path = self.folder / BEST
        return ranks.on_first(lambda: Snapshot(path).step if path.exists() else None)

    def load_best_raw(self) -> None:
        self._load_file(BEST)

    def load_last_raw(self) -> None:
        """For a model into which its framework has loaded another checkpoint."""
        self._load_file(RAW)
        self._raw = None

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Put the first rank's whole tensors into the model, and keep its own for `restore`."""
        entries = self._changing()
        if self._raw is None:
            self._raw = {n: sharding.local(t).to("cpu", copy=True) for n, t in entries.items()}
        raw = self._raw
        given = ranks.on_first(lambda: set(weights))
        with changing_weights(self._model), torch.no_grad():
            for name, live in entries.items():
                value = ranks.from_first(weights.get(name), live) if name in given else raw[name]
                write(sharding.local(live), value)

    def restore(self) -> None:
        """Give the model back what it held before `load`."""
        raw, self._raw = self._raw, None
        if raw is not None:
            entries = self._changing()
            with changing_weights(self._model):
                for name, value in raw.items():
                    write(sharding.local(entries[name]), value)

    def _load_file(self, file: str) -> None:
        weights: dict[str, Tensor] = {}

        def read() -> None:
            weights.update({n: t.load() for n, t in Snapshot(self.folder / file).weights.items()})

        ranks.on_first(read)
        self.load(weights)

    def _changing(self) -> dict[str, Tensor]:
        """The live tensors that the recording has, in the same order on every rank."""
        sharding.reshard(self._model)
        entries, tracked = self._average._entries(), self._average._tracker.shadows.stacks
        return {
            name: entry.tensor
            for name, entry in sorted(entries.items())
            if name in tracked or (entry.buffer and has_memory(entry.tensor))
        }
