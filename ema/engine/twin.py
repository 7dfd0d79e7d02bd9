"""A second model that computes with an average, and has as little memory of its own as it can."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ema import torch_private
from ema.checks import some
from ema.engine.blocks import in_memory_order
from ema.engine.caches import changing_weights, may_cache
from ema.engine.copy_on_write import CopyOnWrite
from ema.engine.copying import frozen_copy
from ema.engine.entries import Entry, has_memory, identity
from ema.engine.live import ModelLive
from ema.engine.mirror import Mirror
from ema.engine.probe import Probe, storage, storages


class Twin:
    """A copy of `model` whose parameters read the average, or else the live model.

    Its buffers are its own, since a forward pass may write to them. Attributes of the types in
    `shared` are not copied.
    """

    def __init__(
        self, model: nn.Module, entries: Mapping[str, Entry], shared: tuple[type, ...]
    ) -> None:
        self.generation = -1  # of the live model, when it was last followed
        self.loaded = False  # whether it knows where the average's memory is
        self.current = False  # whether it has seen the latest update
        self._structure = _structure(model)
        self._parameters: dict[str, CopyOnWrite] = {}
        self._buffers: dict[str, Tensor] = {}
        self._casts: dict[str, Tensor] = {}
        self._written: set[str] = set()  # parameters that some call writes to
        self._probed: set[tuple[str, str]] = set()
        self._entries = entries
        replaced = {
            id(value): value
            for module in model.modules()
            for value in (module, *vars(module).values())
            if isinstance(value, shared)
        }
        self._stand_ins = self._match(model)
        with changing_weights(model):
            self.module = frozen_copy(model, replaced | self._stand_ins)
        self._mirror = Mirror(model, self.module)
        self._caches = any(map(may_cache, self.module.modules()))
        own = set(map(id, (*self._parameters.values(), *self._buffers.values())))
        self._slots = [
            (table, key, tensor)
            for module in self.module.modules()
            for table in torch_private.tables(module)[:2]
            for key, tensor in table.items()
            if id(tensor) in own
        ]

    def _match(self, model: nn.Module) -> dict[int, Tensor]:
        """By the `id` of each of the model's tensors, the twin's."""
        firsts = {identity(entry.tensor): name for name, entry in self._entries.items()}
        stand_ins = {}
        for name, entry in ModelLive(model).entries().items():
            if is_lazy(entry.tensor) or entry.tensor.is_meta:
                raise RuntimeError(f"{name} has no values yet; call the model before its view")
            stand_ins[id(entry.tensor)] = self._stand_in(firsts[identity(entry.tensor)], entry)
        return stand_ins

    def _stand_in(self, name: str, entry: Entry) -> Tensor:
        tensor = entry.tensor
        if not _is_plain(entry):  # such as a quantized base, which is never averaged
            return tensor
        if entry.buffer:
            if name not in self._buffers:
                self._buffers[name] = tensor.detach().clone()
            return self._buffers[name]
        if name not in self._parameters:
            self._parameters[name] = parameter = CopyOnWrite(tensor.data, requires_grad=False)
            vars(parameter).update(vars(tensor))
            parameter.share(tensor.data)
        return self._parameters[name]

    def follow(self, model: nn.Module, entries: Mapping[str, Entry]) -> bool:
        """Take the model's new tensors. False if it differs so much that it needs a new twin."""
        fits = _structure(model) == self._structure and entries.keys() == self._entries.keys()
        if fits:
            self._entries, self.loaded = entries, False
            self._stand_ins = self._match(model)
        return fits

    def load(
        self, model: nn.Module | None, values: Mapping[str, Tensor], averaged: Set[str]
    ) -> None:
        """Compute with `values` from now on, and with the live tensors where there are none."""
        self._values = values
        if self._mirror.differs():
            self._mirror.catch_up(self._stand_ins)
        self._sources = [values.get(n, self._entries[n].tensor.data) for n in self._buffers]
        self._statistics = defaultdict(list)  # the averaged buffers, flat, by device
        for name in self._buffers.keys() & averaged & values.keys():
            self._statistics[values[name].device].append(in_memory_order(values[name])[0].view(-1))
        with changing_weights(model), changing_weights(self.module):
            self._memory = {name: self._read(name, values.get(name)) for name in self._parameters}
            for name, parameter in self._parameters.items():
                parameter.share(self._memory[name])
                if name in self._written:
                    parameter.own()
            self._reset()
        if self._mirror.differs():  # a change of mode has dropped the model's caches
            self._mirror.remember()
        self._converted = [n for n, t in self._memory.items() if t is not values.get(n, t)]
        self._mark_changed()
        self.loaded, self._whole = True, values.keys() >= averaged

    def refresh(self) -> bool:
        """Catch up in the quick way that serves after most updates. False if it takes `load`."""
        if not self.loaded or not all(p.shared for p in self._parameters.values()):
            return False
        if self._mirror.differs():
            if self._caches:
                return False
            self._mirror.catch_up(self._stand_ins)
        if not self.current:
            finite = all(math.isfinite(torch.cat(each).sum()) for each in self._statistics.values())
            if self._caches or not (self._whole and finite):  # then live buffers may stand in
                return False
            for name in self._converted:
                self._memory[name] = self._read(name, self._values[name])
                self._parameters[name].share(self._memory[name])
            self._mark_changed()
        self._reset()
        return True

    def _mark_changed(self) -> None:
        if not self.current:
            self._mirror.drop_caches()
        # Some modules watch these counts to know when their caches are stale.
        torch.autograd.graph.increment_version(list(self._parameters.values()))
        self._versions, self.current = self._read_versions(), True

    def _read_versions(self) -> list[int]:
        return list(map(torch_private.version, self._parameters.values()))

    def _read(self, name: str, value: Tensor | None) -> Tensor:
        entry = self._entries[name]
        live = entry.tensor.data
        if value is None:
            return live
        if (value.dtype, value.device) == (live.dtype, live.device):
            return value
        if name in self._casts:
            return self._casts[name].copy_(value)
        cast = value.to(live)
        if entry.frozen and torch.equal(cast, live):  # a half-precision base under LoRA
            return live
        return self._casts.setdefault(name, cast)

    def _reset(self) -> None:
        """Undo what a forward pass did to the buffers, and take the live ones anew."""
        for table, key, tensor in self._slots:
            table[key] = tensor
        if self._buffers:
            torch_private.foreach_copy_(list(self._buffers.values()), self._sources)

    def submodule(self, path: str) -> Any:
        return functools.reduce(getattr, path.split("."), self.module) if path else self.module

    def call(self, path: str, method: str, arguments: Any, options: Any) -> Any:
        """Run a method of the submodule at `path`. Its first run is watched."""
        function = getattr(self.submodule(path), method)
        with torch.no_grad():
            if not torch.compiler.is_compiling() and (path, method) not in self._probed:
                result = self._probe(method, function, arguments, options)
                self._probed.add((path, method))
                return result
            try:
                return function(*arguments, **options)
            finally:
                self._after_call(method)

    def _probe(self, method: str, function: Any, arguments: Any, options: Any) -> Any:
        """Finds the parameters that it writes to, and any way in which it reaches raw weights."""
        allowed = storages((arguments, options, self._memory))
        raw = {name: self._entries[name].tensor for name in self._memory}
        probe = Probe(self._memory, {n: t for n, t in raw.items() if storage(t) not in allowed})
        modules = list(self.module.modules())
        try:
            with probe:
                result = function(*arguments, **options)
        finally:
            self._written |= probe.written.keys()
            self.loaded &= self._read_versions() == self._versions and not probe.written
            self._versions = self._read_versions()
            self._after_call(method)
        if modules != list(self.module.modules()) and method != "__call__":
            self.generation, self._structure = -1, []  # the next call makes a new twin
            raise RuntimeError(f"{method}() changes the layers of a view; call it on module()")
        if probe.read:
            raise RuntimeError(
                f"the view reached the raw {some(sorted(probe.read))} through a global or another "
                "object that cannot be copied; reach layers through self, or use applied()"
            )
        return result

    def state_dict(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Copies, except of what is shared with the live model."""
        live = storages([entry.tensor for entry in self._entries.values() if entry.frozen])
        state = self.submodule(path).state_dict(*arguments, **options)
        for name, value in state.items():
            if isinstance(value, Tensor) and storages(value) - live:
                state[name] = value.detach().clone()
        return state

    @torch_private.never_compiled
    def _after_call(self, method: str) -> None:
        if method != "__call__" and not all(p.shared for p in self._parameters.values()):
            self._mirror.forget()  # its write will be undone, so its note of it must be too
        # What is left is a write by an alias or a torch function that the first call did not make.
        if (versions := self._read_versions()) == self._versions:
            return
        self.loaded = False
        written = [
            n for n, a, b in zip(self._memory, versions, self._versions, strict=True) if a != b
        ]
        if names := [
            name
            for name in written
            if self._parameters[name].data_ptr() == self._memory[name].data_ptr()
        ]:
            self._written.update(names)
            raise RuntimeError(
                f"a view wrote to {some(names)}, which changed the average, or the model if that "
                "is not averaged; write through .data, or use applied() or module()"
            )


def _is_plain(entry: Entry) -> bool:
    tensor = entry.tensor
    return has_memory(tensor) and (entry.averageable or type(tensor) in (Tensor, nn.Parameter))


def _structure(model: nn.Module) -> list[Any]:
    """Equal for as long as a copy of the model can stand in for it."""
    tensors = [
        (name, type(t), t.shape, t.dtype, t.device) if _is_plain(entry) else (name, id(t))
        for name, entry in ModelLive(model).entries().items()
        for t in [entry.tensor]
    ]
    return [*tensors, *((n, id(module), type(module)) for n, module in model.named_modules())]
