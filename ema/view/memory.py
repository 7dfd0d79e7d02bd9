"""The memory that a view computes with: the average's own wherever it can, and else a copy."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ema.engine.entries import Entry, has_memory, identity
from ema.engine.live import Live, ModelLive
from ema.engine.transfer import converted, copy_
from ema.torch_private import foreach_copy_, shift_versions
from ema.view.guards import CopyOnWrite
from ema.view.overlay import same_values
from ema.view.shards import Shards

Copies = tuple[list[Tensor], list[Tensor]]  # targets and their sources

_ALIGNMENT = 16  # in bytes; CUDA's fused attention needs it


class Memory:
    """For the model as it is now. A tied weight has one name, which is its first.

    `stand_ins` has, by the `id` of a live tensor, what takes its place in a call.
    """

    def __init__(self, model: nn.Module, live: Live, entries: Mapping[str, Entry]) -> None:
        self.shards = Shards(live, entries)
        firsts = {identity(entry.tensor): name for name, entry in entries.items()}
        self._names: dict[int, str] = {}
        for name, entry in ModelLive(model).entries().items():
            if is_lazy(entry.tensor) or entry.tensor.is_meta:
                raise RuntimeError(f"{name} has no values yet; call the model before its view")
            if _is_plain(entry) and firsts[identity(entry.tensor)] not in self.shards.entries:
                self._names[id(entry.tensor)] = firsts[identity(entry.tensor)]
        self._entries = {name: entries[name] for name in self._names.values()}
        self.raw = {n: e.tensor.data for n, e in self._entries.items() if not e.buffer}
        # Weakly, so that a view does not keep the model alive.
        self._modules = [weakref.ref(module) for module in model.modules()]
        self._converted: dict[str, Tensor] = {}
        self._values: Mapping[str, Tensor] | None = None
        self._shares_base = False  # which has to be checked again after each update

    def modules(self) -> list[Any]:
        """The model's, without the walk through it that each call would otherwise repeat."""
        return [module for reference in self._modules if (module := reference()) is not None]

    def load(self, values: Mapping[str, Tensor]) -> None:
        """Compute with `values` from now on, and with the live tensors where there are none."""
        if self._values is None or self._shares_base or not same_values(values, self._values):
            self._values, self._shares_base = values, False
            self.borrowed = {name: self._usable(name, values.get(name)) for name in self.raw}
            names = [n for n in self._converted if n in values and not self._entries[n].sharded]
            self._conversions = _by_type((self._converted[n], values[n]) for n in names)
            self._make_stand_ins(values)
        _copy(self._conversions)
        self.shards.values = values
        self._gathered = False
        torch.autograd.graph.increment_version(list(self.parameters.values()))

    def gather(self) -> None:
        """ZeRO-1 and 2 compute with whole weights. Every rank must call this after a `load`."""
        if not self._gathered:
            for name, whole in self._converted.items():
                if (entry := self._entries[name]).sharded:
                    whole.copy_(entry.as_shard(self.shards.values[name]).whole(whole.dtype))
            self._gathered = True

    def reset(self) -> None:
        """Undo what the last call did to the stand-ins, and read the buffers anew."""
        if self._fingerprint() != self._as_made:
            self._make_stand_ins(self._values or {})
        _copy(self._buffer_copies)

    def _make_stand_ins(self, values: Mapping[str, Tensor]) -> None:
        self.parameters = {name: CopyOnWrite(t.data, False) for name, t in self.borrowed.items()}
        for name, parameter in self.parameters.items():
            vars(parameter).update(vars(self._entries[name].tensor))
        # Some modules watch these counts to know when their caches are stale.
        shift_versions(tuple(self.parameters.values()))
        # A forward pass may write to buffers, so they are always copies.
        live = {name: e.tensor.data for name, e in self._entries.items() if e.buffer}
        buffers = {name: tensor.clone() for name, tensor in live.items()}
        self._buffer_copies = _by_type((buffers[n], values.get(n, live[n])) for n in buffers)
        named = self.parameters | buffers
        self.stand_ins = {key: named[name] for key, name in self._names.items()}
        self._as_made = self._fingerprint()

    def _fingerprint(self) -> tuple[list[int], bool]:
        addresses = list(map(Tensor.data_ptr, self.stand_ins.values()))
        return addresses, any(map(attrgetter("requires_grad"), self.parameters.values()))

    def _usable(self, name: str, value: Tensor | None) -> Tensor:
        raw = self.raw[name]
        if value is None:
            return raw
        entry, fits = self._entries[name], (value.dtype, value.device) == (raw.dtype, raw.device)
        if fits and not entry.sharded and not value.data_ptr() % _ALIGNMENT:
            return value
        if name not in self._converted:
            # A half-precision base under LoRA has a float32 average, which equals it.
            is_base = entry.frozen and not entry.sharded
            if is_base and raw.equal(converted(value, raw.device, raw.dtype)):
                self._shares_base = True
                return raw
            self._converted[name] = torch.empty_like(raw)
        return self._converted[name]


def _is_plain(entry: Entry) -> bool:
    """Others, such as a quantized base, are never averaged, and stay in the model."""
    tensor = entry.tensor
    return has_memory(tensor) and (entry.averageable or type(tensor) in (Tensor, nn.Parameter))


def _by_type(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Copies]:
    """On CUDA, torch 2.9's `foreach` copy takes a whole list to be of its first tensor's type."""
    groups: dict[Any, Copies] = defaultdict(lambda: ([], []))
    for target, source in pairs:
        targets, sources = groups[target.dtype, target.device, source.dtype, source.device]
        targets.append(target)
        sources.append(source)
    return list(groups.values())


def _copy(groups: list[Copies]) -> None:
    for targets, sources in groups:
        if targets[0].device == sources[0].device:
            foreach_copy_(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                copy_(target, source)
