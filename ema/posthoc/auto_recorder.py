"""The recorder behind `Auto` and `decay="auto"`, which can also put weights into its model."""

import math
import os
import secrets
import sys
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ema import ranks, sharding
from ema.average import Average
from ema.engine.entries import Entry, has_memory
from ema.posthoc import candidates, search, snapshots
from ema.posthoc.recorder import Recorder
from ema.posthoc.snapshots import BEST, FROZEN, INITIAL, RAW, RECORDED, Snapshot
from ema.strategies import WithoutFrozen

FIRST_SPACING = 8
LIMIT = 30  # snapshots of two averages; with the first, newest and best weights, 63 copies
HELD = "held"  # the model's weights, if they were not trained under this recorder


class Raw(NamedTuple):
    """Weights that are no average."""

    step: int
    file: str | None
    """None for those that the model holds."""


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
        self._held: dict[str, Tensor] | None = None  # while the model holds other weights
        self.run_id: str | None = None
        """In the files and in the state, so that no other run goes on in the folder."""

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
        return self._held is None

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
            self.run_id = self._ask_first(partial(secrets.token_hex, 8), otherwise=None)
        else:
            self._refuse_another_run()
        self._claim_folder()
        if ranks.is_first() and self._room:
            size = (self._room + 1.5) * self.snapshot_bytes
            disk = f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 0.1):.1f} MB"
            short = " (the disk is short)" if self._room != self.limit else ""
            kept = f"at most {self._room} snapshots{short} in {self.folder}"
            print(f"ema: keeps {kept}, which take up to {disk}", file=sys.stderr)

    def _refuse_another_run(self) -> None:
        """A state may lack the id, as one that a DDP rank other than the first has saved does."""
        owner = self._ask_first(lambda: Snapshot(self.folder / INITIAL).run_id, otherwise=None)
        if owner and self.run_id and owner != self.run_id:
            raise RuntimeError(
                f"{self.folder} holds the snapshots of another run than the one that is resumed; "
                "give that run's own folder, or a new one"
            )
        self.run_id = owner

    def _write(self, file: str, tensors: dict[str, Tensor], **header: Any) -> None:
        super()._write(file, tensors, run_id=self.run_id, **header)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"run_id": self.run_id}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Unlike a `Recorder`, it goes on without its folder."""
        self._average.load_state_dict(state_dict["averages"])
        self.rewind(state_dict.get("run_id"))

    def rewind(self, run_id: str | None) -> None:
        """A state has been loaded, and the model is taken to hold its raw weights."""
        self._claimed, self._held, self.run_id = False, None, run_id

    def keep_if_best(self, score: float, direction: str) -> None:
        """Store the raw weights if no evaluation has found better ones. Every rank must call it."""

        def is_best() -> bool:
            before = Snapshot(path).score if (path := self.folder / BEST).exists() else math.nan
            table = {"kept": search.Trial(before), "new": search.Trial(score)}
            return search.winner(table, direction) == "new"

        if self._claimed and self.step and self._ask_first(is_best):
            self._write_state(BEST, self._raw_state(), score=score)

    def finish(self) -> tuple[list[int], dict[str, Raw]]:
        """Take the last snapshot. Returns all their steps, and the raw weights that there are.

        Every rank must call it.
        """
        self.restore()
        steps, step = ranks.on_first(lambda: (snapshots.steps_in(self.folder), self.step))
        if steps and steps[-1] >= step and not self._claimed:
            # Nothing was trained here, so the model's weights may be better than the folder's last
            # ones, or be untrained.
            raws = {candidates.RAW: self._raw_in(RAW) or Raw(step, None), HELD: Raw(step, None)}
        else:
            if step:
                self.begin()
            if not (step := ranks.on_first(lambda: self.step)):
                raise RuntimeError(
                    "no optimizer step has been recorded; create Auto before the loop, "
                    "with the optimizer that the loop steps"
                )
            self.snapshot()
            steps = ranks.on_first(lambda: snapshots.steps_in(self.folder))
            raws = {candidates.RAW: Raw(step, None)}
        if (best := self._raw_in(BEST)) and best.step != steps[-1]:
            raws[candidates.at(candidates.RAW, best.step)] = best
        return steps, raws

    def load_last_raw(self) -> None:
        """For a model into which its framework has loaded another checkpoint."""
        self.load_file(RAW)
        self._held = None

    def load_file(self, file: str | None) -> None:
        """With None, the model gets what it held at first."""
        weights: dict[str, Tensor] = {}

        def read(file: str) -> None:
            weights.update({n: t.load() for n, t in Snapshot(self.folder / file).weights.items()})

        if file:
            ranks.on_first(partial(read, file))
        self.load(weights)

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Put the first rank's whole tensors into the model, and keep its own for `restore`."""
        entries, given = self._live(), ranks.on_first(lambda: set(weights))
        if given and given.isdisjoint(entries):
            raise ValueError(f"{self.folder} holds the snapshots of another model")
        held = self._held = self._held or {}
        with self._average._tracker.live.changing(), torch.no_grad():
            for name, entry in entries.items():
                if name not in held and (name in given or entry.buffer):  # a score may change those
                    held[name] = entry.local.to("cpu", copy=True)
                if name in given:
                    entry.write(entry.from_first(weights.get(name)))
                elif name in held:
                    entry.write(held[name])

    def restore(self) -> None:
        """Give the model back what it held before `load`."""
        held, self._held = self._held, None
        if held:
            entries = self._live()
            with self._average._tracker.live.changing():
                for name, value in held.items():
                    entries[name].write(value)

    def _raw_in(self, file: str) -> Raw | None:
        path = self.folder / file
        return ranks.on_first(lambda: Raw(Snapshot(path).step, file) if path.exists() else None)

    def _live(self) -> dict[str, Entry]:
        """In the same order on every rank."""
        sharding.reshard(self._model)
        entries = sorted(self._average._entries().items())
        return {name: entry for name, entry in entries if has_memory(entry.tensor)}
