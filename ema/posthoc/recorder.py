"""Recording a run, so that its averages can be rebuilt afterwards."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ema import ranks, sharding
from ema.average import Average
from ema.checks import check_count, some
from ema.engine.entries import Entry
from ema.engine.live import ModelLive
from ema.engine.naming import plain_state, unwrap
from ema.files import save_tensors
from ema.fragments import Fragment
from ema.posthoc import thinning
from ema.posthoc.snapshots import BEST, FORMAT, INITIAL, RAW, RECORDED, SNAPSHOTS, VERSION, Snapshot
from ema.strategies import ParameterListEMA, StateDictEMA

T = TypeVar("T")
Refer = Callable[[str, Tensor], str | None]

_STATE_VERSION = 1


class Recorder:
    """Records a run, so that `reconstruct` can rebuild the average of any schedule afterwards.

    It tracks two power averages and writes snapshots of them. Call `update()` after every optimizer
    step, and `snapshot()` after the last one. With several processes every rank calls both, and
    rank 0 writes.

    Args:
        model: the module to record.
        folder: where the snapshots go. It holds one recording.
        snapshot_every: the number of updates between snapshots.
        limit: keep at most this many snapshots, or fewer if the disk is short. The spacing then
            doubles as the run grows, and older ones are thinned to match.
        dtype: the snapshots' type on disk; float16 or bfloat16 halves them.
        trainable_only: record trainable parameters only, such as LoRA's adapters.
        like: an average of this model; record the very tensors that it tracks.
        refer: given a name and a tensor, returns a string to store in its place if the caller can
            get that tensor again, as from a frozen base's own files, and otherwise None.
        **options: `device`, `include`, `exclude`, `buffers` and `check_finite`, as for a strategy.

    Raises:
        ValueError: for `decay`, `every`, `start` or `sync_every`, which would spoil the recording,
            and for `like` together with another option that chooses tensors.

    Example:
        >>> import os, tempfile, torch, ema
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     recorder = ema.posthoc.Recorder(torch.nn.Linear(2, 1), folder, snapshot_every=2)
        ...     for _ in range(3):
        ...         recorder.update()
        ...     recorder.snapshot()
        ...     sorted(name for name in os.listdir(folder) if name.startswith("step"))
        ['step-0000000002.safetensors', 'step-0000000003.safetensors']
    """

    # A recorder that an earlier release pickled has none of these.
    _refer: Refer | None = None
    limit: int | None = None
    _room: int | None = None

    def __init__(
        self,
        model: nn.Module,
        folder: str | os.PathLike[str],
        snapshot_every: int,
        *,
        limit: int | None = None,
        dtype: torch.dtype = torch.float32,
        trainable_only: bool = False,
        like: Average | None = None,
        refer: Refer | None = None,
        **options: Any,
    ) -> None:
        if breaking := options.keys() & {"decay", "every", "start", "sync_every"}:
            raise ValueError(
                f"{some(sorted(breaking))} would break the profiles of the recorded averages; "
                "record without, and pass the schedule to reconstruct()"
            )
        if dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"dtype is {dtype}; use float32, float16, bfloat16 or float64")
        if not isinstance(model, nn.Module):
            raise ValueError(f"model is a {type(model).__name__}; pass a module")
        if like and (trainable_only or options.keys() & {"include", "exclude", "buffers"}):
            raise ValueError("like chooses the tensors; drop trainable_only, buffers and the globs")
        self.folder = Path(folder)
        self.snapshot_every = check_count(snapshot_every, "snapshot_every", least=1)
        self._model, self._dtype, self._refer = unwrap(model), dtype, refer
        self.limit = None if limit is None else check_count(limit, "limit", least=2)
        self._claimed = False
        if like:
            self._average: Average = _SameTensors(model, like, **options)
        elif trainable_only:
            self._average = ParameterListEMA(model, RECORDED, **options)
        else:
            self._average = self._new_average(model, **options)

    def _new_average(self, model: nn.Module, **options: Any) -> Average:
        return StateDictEMA(model, RECORDED, **options)

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._average.step

    @property
    def snapshot_bytes(self) -> int:
        """About how much disk one snapshot takes, if `refer` leaves out what is frozen."""
        entries, tracker = self._average._entries(), self._average._tracker
        tracked = [entries[name] for name in tracker.shadows.stacks]
        elements = sum(e.like.numel() for e in tracked if not (self._refer and e.frozen))
        return len(RECORDED) * elements * self._dtype.itemsize

    def room(self) -> int | None:
        """Return how many snapshots would be kept. On a sharded model every rank must call it.

        Returns:
            `limit`, or less if that would take over half of the free disk. None without a limit.
        """
        if self.limit is None:
            return None
        fitting = partial(thinning.fitting, self.limit, self.folder, self.snapshot_bytes)
        return self._ask_first(fitting, otherwise=self.limit)

    def update(self) -> None:
        """Update the two averages, and write a snapshot if one is due.

        Raises:
            RuntimeError: at the first update, if the folder holds another recording.
        """
        self._claim_folder()
        self._average.update()
        if self.step % self._spacing() == 0:
            self.snapshot()

    def snapshot(self) -> None:
        """Write the two averages and the raw weights as they are now."""
        self._claim_folder()
        self._average._require_raw("snapshot()")
        if self.step == 0:
            return
        entries, tracker = self._average._entries(), self._average._tracker
        averages = {average: self._average._values(average) for average in RECORDED}
        tensors = {}
        for name, entry in entries.items():
            if name in tracker.shadows.stacks and all(
                name in values for values in averages.values()
            ):
                for average, values in averages.items():
                    tensors[f"{average}/{name}"] = entry.as_shard(values[name])
            elif not entry.frozen:
                tensors[f"live/{name}"] = entry.as_shard(entry.local)
        # A snapshot needs no references: what it lacks is at its initial value.
        kept, _ = self._gathered(tensors, prefixed=True)
        self._write(f"step-{self.step:010d}.safetensors", kept, aliases=tracker.aliases)
        self._write_state(RAW, self._raw_state())
        self._thin()

    def sync(self, name: str | None = None) -> None:
        """Refuse, since a recording can be rebuilt only if its averages were never reset.

        Raises:
            RuntimeError: always.
        """
        raise RuntimeError("a hard sync would break the profiles of the recorded averages")

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, besides the folder.

        Returns:
            A copy on the CPU of the two averages, with their step.
        """
        return {"format": FORMAT, "version": _STATE_VERSION, "averages": self._average.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. The next update deletes the snapshots that are newer.

        Args:
            state_dict: what `state_dict()` of a recorder on the same folder returned.

        Raises:
            ValueError: if the state is not a recorder's, or the folder lacks its recording.
        """
        if (state_dict.get("format"), state_dict.get("version")) != (FORMAT, _STATE_VERSION):
            raise ValueError("the state is not a Recorder's, or is from a newer ema-trainer")
        if (
            state_dict["averages"]["step"]
            and ranks.is_first()
            and not (self.folder / INITIAL).exists()
        ):
            raise ValueError(f"{self.folder} lacks this recording's files; pass its own folder")
        self._average.load_state_dict(state_dict["averages"])
        self._claimed = False

    def _claim_folder(self) -> None:
        """Put off until the first update, because until then a state may be loaded."""
        if self._claimed:
            return
        if self.step == 0 and self._ask_first(lambda: any(self.folder.glob(SNAPSHOTS))):
            raise RuntimeError(
                f"{self.folder} holds another recording; delete it or use a new folder. To go on "
                "with it, create this first and then load the saved state"
            )
        self._room = self.room()
        if self.step == 0:
            entries, values = self._average._entries(), self._average._values(None)
            averaged = {n: entries[n].as_shard(v) for n, v in values.items()}
            self._write_state(INITIAL, self._raw_state() | averaged)
        if ranks.is_first():
            for path in chain(*map(self.folder.glob, (SNAPSHOTS, RAW, BEST))):
                if Snapshot(path).step > self.step:
                    path.unlink()
        self._claimed = True

    def _raw_state(self) -> dict[str, Any]:
        """The model's state dict. Under DeepSpeed it has the master weights."""
        entries = self._average._entries().values()
        shards = {id(e.tensor): e.as_shard(e.local) for e in entries if e.sharded}
        return {name: shards.get(id(v), v) for name, v in plain_state(self._model).items()}

    def _ask_first(self, question: Callable[[], T], otherwise: Any = False) -> T:
        """What rank 0 finds on its disk. Others need it only if they help to gather the weights."""
        if any(entry.sharded for entry in self._average._entries().values()):
            return ranks.on_first(question)
        return question() if ranks.is_first() else otherwise

    def _spacing(self) -> int:
        every = self.snapshot_every
        return thinning.spacing(self.step, every, self._room) if self._room else every

    def _thin(self) -> None:
        self._room = self.room()  # the run's other files may have taken some
        if self._room and ranks.is_first():
            paths = {int(p.stem.removeprefix("step-")): p for p in self.folder.glob(SNAPSHOTS)}
            for step in thinning.surplus(sorted(paths), self._room):
                paths[step].unlink()

    def _gathered(
        self, tensors: Mapping[str, Any], prefixed: bool
    ) -> tuple[dict[str, Tensor], dict[str, str]]:
        """On the writing rank, the tensors to store and the references for the others."""
        kept, references = {}, {}
        # Gathering needs the same order on every rank.
        for key in sorted(key for key, t in tensors.items() if isinstance(t, Tensor | Fragment)):
            with torch.no_grad():
                tensor = sharding.whole(tensors[key]).detach()
            if not ranks.is_first():
                continue
            average, name = key.split("/", 1) if prefixed else ("", key)
            if self._refer and (reference := self._refer(name, tensor)):
                references[name] = reference
            else:
                kept[key] = (
                    _narrowed(tensor, self._dtype) if average in RECORDED else tensor
                ).cpu()
        return kept, references

    def _write_state(self, file: str, state: Mapping[str, Any], **header: Any) -> None:
        kept, references = self._gathered(state, prefixed=False)
        self._write(file, kept, references=references, **header)

    def _write(self, file: str, tensors: dict[str, Tensor], **header: Any) -> None:
        if ranks.is_first():
            self.folder.mkdir(parents=True, exist_ok=True)
            header |= {"version": VERSION, "step": self.step}
            save_tensors(self.folder / file, tensors, {FORMAT: json.dumps(header)})


class _SameTensors(Average):
    """The recorded averages, of the tensors that another average tracks."""

    def __init__(self, model: nn.Module, like: Average, **options: Any) -> None:
        self._like = like
        own = {"buffers": like._tracker.settings.buffers}
        super().__init__(ModelLive(model), RECORDED, own, **options)

    def _wants(self, entry: Entry) -> bool:
        return self._like._tracker.tracks(entry.tensor)

    def _entries(self) -> dict[str, Entry]:
        self._like._entries()  # so that it has seen any change to the model
        return super()._entries()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # A recording that was begun without `like` goes on with the buffers that it has.
        tracker = self._tracker
        tracker.settings = replace(tracker.settings, buffers=state_dict["settings"]["buffers"])
        super().load_state_dict(state_dict)


def _narrowed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in the snapshots' type, unless it is complex or would overflow."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex() or (tensor.numel() and tensor.abs().max() > torch.finfo(dtype).max):
        return tensor
    return tensor.to(dtype)
