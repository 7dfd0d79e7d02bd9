"""Making a model compute with an average, and what its views keep from one call to the next."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.checks import some
from ema.engine import caches
from ema.view.guards import CopyOnWrite, Watcher, storage, storages
from ema.view.memory import Memory
from ema.view.overlay import Changes, Overlay, without_caches


class Request(NamedTuple):
    path: str  # of the submodule
    method: str | None  # None only reads, so nothing is watched or kept
    modes: Mapping[str, bool]  # by path, what `train()` has set on the view
    inputs: tuple[tuple[Any, ...], dict[str, Any]]  # the arguments, by position and by name
    needs_weights: bool = True  # False spares a sharded model the work of putting them in


class ViewState:
    """What the views of one average keep between calls."""

    memory: Memory
    averages: dict[str, Tensor]  # as they are in the engine's memory

    def __init__(self) -> None:
        self.generation: int | None = None  # of the model that `memory` is for
        self.revision: int | None = None  # of the average that it has loaded
        # For each module, an empty one that holds the hooks that were registered on its view.
        self.hooks: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        self._kept: Changes = {}  # what calls have set, and the next one starts from
        self._latest: Changes = {}  # what the last call has set, for reading attributes
        self._updated = False  # whether the average has changed since the last call
        self._watched: set[Hashable] = set()
        self._written: set[str] = set()  # parameters that some call writes to

    def load(self, values: Mapping[str, Tensor]) -> None:
        self.memory.load(values)
        self._updated = True

    @contextmanager
    def overlaid(self, model: nn.Module, request: Request) -> Iterator[Overlay]:
        """Inside, `model` computes with the average. Afterwards it is as it was."""
        modules = self.memory.modules()
        _refuse_merged_adapters(modules)
        if request.method and self._updated:
            self._kept, self._updated = without_caches(self._kept), False
        shards = self.memory.shards if self.memory.shards.entries else None
        with ExitStack() as stack:
            with torch.inference_mode(False), torch.no_grad():
                if request.needs_weights:
                    self.memory.gather()
                self.memory.reset()
                parameters = self.memory.parameters
                earlier = self._kept if request.method else self._latest
                overlay = Overlay(self.memory.stand_ins, earlier, shards)
                stack.callback(overlay.restore)
                caching = {m: m.training for m in modules if caches.may_cache(m)}
                overlay.apply(modules, self.hooks)
                self._set_modes(model, caching, request.modes)
                mode_wrote = _any_written(parameters)
                for name in self._written & parameters.keys():
                    parameters[name].own()
            stack.enter_context(torch_private.empty_parametrization_cache())
            stack.enter_context(torch.no_grad())
            if shards and request.needs_weights:
                stack.enter_context(shards.holding(request.path, request.method))
            if request.method is None:
                yield overlay
                return
            with self._guarded(overlay, request):
                yield overlay
            self._latest = overlay.changes()
            # The weights and hooks will be put back, so reset flags such as `merged` too.
            wrote = mode_wrote or (request.method != "__call__" and _any_written(parameters))
            if not wrote and not overlay.changed_hooks():
                self._kept = self._latest

    def _set_modes(
        self, model: nn.Module, caching: Mapping[nn.Module, bool], modes: Mapping[str, bool]
    ) -> None:
        """Runs the `train()` of the `caching` modules, which are given with their live modes."""
        memory = self.memory
        if evaluating := [module for module, training in caching.items() if not training]:
            # They drop their caches, or unmerge adapters, for which they need the raw weights.
            for name, parameter in memory.parameters.items():
                parameter.share(memory.raw[name])
            for module in evaluating:
                if not module.training:
                    caches.set_mode(module, True)
            for name, parameter in memory.parameters.items():
                if memory.borrowed[name] is not memory.raw[name]:
                    parameter.share(memory.borrowed[name])
        if caching:
            caches.set_mode(model, False)
        for module in evaluating:
            if module.training:  # a parent's train() has not passed the mode on
                caches.set_mode(module, False)
        for path, training in modes.items():
            model.get_submodule(path).train(training)

    @contextmanager
    def _guarded(self, overlay: Overlay, request: Request) -> Iterator[None]:
        """A method's first call finds the parameters that it writes to. Later ones copy those."""
        parameters, borrowed = self.memory.parameters, self.memory.borrowed
        kind = (request.path, request.method, *request.modes.items())
        versions = list(map(torch_private.version, parameters.values()))
        if kind in self._watched:
            try:
                yield
            finally:
                self._refuse_writes(parameters, versions)
            return
        allowed = storages((request.inputs, borrowed))
        raw = {storage(t): name for name, t in self.memory.raw.items() if storage(t) not in allowed}
        # An attribute may be another view of a raw weight, such as its transpose.
        raw |= {storage(c): raw[storage(t)] for t, c in overlay.copies.items() if storage(t) in raw}
        with Watcher(borrowed, raw) as watcher:
            yield
        self._written |= watcher.written.keys()
        if watcher.read:
            raise RuntimeError(
                f"the view reached the raw {some(sorted(watcher.read))}, which something holds "
                "outside its module; reach it as an attribute of the module, or use applied()"
            )
        self._watched.add(kind)

    def _refuse_writes(self, parameters: Mapping[str, CopyOnWrite], versions: list[int]) -> None:
        if list(map(torch_private.version, parameters.values())) == versions:
            return
        if names := [
            name
            for (name, parameter), version in zip(parameters.items(), versions, strict=True)
            if torch_private.version(parameter) != version
            and parameter.data_ptr() == self.memory.borrowed[name].data_ptr()
        ]:
            self._written.update(names)
            self.revision = None  # a converted copy can be made again
            raise RuntimeError(
                f"a view wrote to {some(names)}, in memory that it shares with the average or the "
                "model; write through .data, or use applied() or module()"
            )


def _any_written(parameters: Mapping[str, CopyOnWrite]) -> bool:
    return not all(map(attrgetter("shared"), parameters.values()))


def _refuse_merged_adapters(modules: list[Any]) -> None:
    """PEFT's `merge_adapter` adds the raw adapter to the base, which a view shares."""
    for layer in modules:
        for adapter in vars(layer).get("merged_adapters", ()):
            pairs = layer.named_parameters()
            if any(p.requires_grad and adapter in name.split(".") for name, p in pairs):
                raise RuntimeError("the model's adapter is merged; unmerge it to call a view")
