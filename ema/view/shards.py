"""A view of a model that gathers its weights from shards, as under FSDP2 and ZeRO-3.

The framework reads its own shards, so no stand-in would reach it. For the length of a call the
shards hold the average instead, and their raw values wait beside them on the device.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ema import deepspeed_private, sharding, torch_private
from ema.engine.entries import Entry
from ema.engine.live import Live
from ema.engine.transfer import write
from ema.view.guards import storages


class Shards:
    def __init__(self, live: Live, entries: Mapping[str, Entry]) -> None:
        self._live = live
        self.entries: dict[str, Any] = {
            name: entry for name, entry in entries.items() if entry.model_shard is not None
        }
        self.values: Mapping[str, Tensor] = {}  # the average
        self._aside: dict[str, Tensor] = {}  # what the shards do not hold at the moment

    @contextmanager
    def holding(self, path: str, method: str | None) -> Iterator[None]:
        """Every rank must enter this. `method` is the one that will run on the module at `path`."""
        values = self.values
        # Any other method may write to the weights that are not averaged, as by merging an adapter.
        names = self.entries.keys() & values.keys() if method == "__call__" else self.entries
        with ExitStack() as undo:
            undo.enter_context(deepspeed_private.keeping_active(self._live.engine))
            undo.callback(setattr, self, "_aside", self._aside)
            self._aside = {}
            undo.callback(self._put_back)
            with self._live.regathering(), torch.inference_mode(False):
                self._aside = {name: self.entries[name].model_shard.clone() for name in names}
                for name in self._aside.keys() & values.keys():
                    write(self.entries[name].model_shard, values[name])
            if method:
                _gather_around(self._live.model, path)
            yield

    def _put_back(self) -> None:
        with self._live.regathering():
            for name, raw in self._aside.items():
                write(self.entries[name].model_shard, raw)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The raw shards, for a signal's handler that saves the model."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        with torch_private.without_dispatch_modes():
            for name, aside in self._aside.items():
                self._aside[name] = (shard := self.entries[name].model_shard).clone()
                write(shard, aside)

    def detached(self, value: Tensor) -> Tensor:
        """A result that shares memory with a weight would be raw, or freed, after the call."""
        if sharding.is_sharded(value):
            return value.detach().clone()
        model: Any = self._live.model
        shared = storages(value) & storages(list(model.parameters()))
        return value.detach().clone() if shared else value


def prepare(model: nn.Module) -> None:
    """Leaves an FSDP2 model sharded, and set up as its first forward pass would leave it."""
    units = sharding.units(model)
    if any(map(torch_private.is_in_fsdp_forward, units)):
        raise RuntimeError(
            "a view cannot run inside the forward pass of the FSDP2 module that it views; "
            "call it before or after that, and pass its result in"
        )
    for unit in units:
        torch_private.start_fsdp(unit)
    sharding.reshard(model)


def _gather_around(model: Any, path: str) -> None:
    """FSDP2 gathers a unit's weights when it is called, but not for a method or a part of it."""
    parts = path.split(".") if path else []
    for depth in range(len(parts) + 1):
        if sharding.is_unit(module := model.get_submodule(".".join(parts[:depth]))):
            module.unshard()
