"""Finding the live tensors, by name, in a model, a tree or an optimizer."""

import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ema import averageable, deepspeed_private, sharding, torch_private
from ema.engine import zero
from ema.engine.caches import changing_weights
from ema.engine.containers import WeakModule
from ema.engine.entries import Entry, has_memory
from ema.engine.naming import clean_name, unwrap, walk
from ema.torch_private import pytree

_requires_grad = attrgetter("requires_grad")


class Live(ABC):
    """The tensors being trained. `changed` is cheap enough to ask at every update."""

    _seen: list[Any]
    _watched: list[Tensor]
    _shards: list[Entry]
    _frozen: list[Tensor]
    _tables: list[dict[str, Any]]

    def __init__(self) -> None:
        self.on_freed: Callable[[], None] | None = None
        self.generation = 0  # goes up at each scan that finds a change
        self.sharded = False  # as of the last scan
        self.forget()

    @property
    def model(self) -> nn.Module | None:
        return None

    @property
    def engine(self) -> Any:
        """DeepSpeed's, if the model was given in one."""
        return None

    @property
    def freed(self) -> bool:
        return False

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Around a write to the weights, or a copy of them that will be written back."""
        with changing_weights(self.model), self.regathering():
            yield

    @contextmanager
    def regathering(self) -> Iterator[None]:
        """Around a write to shards, so that the model's next call gathers what was written."""
        if self.sharded and self.model is not None:
            sharding.reshard(self.model)
        with deepspeed_private.regathering(self.engine):
            yield
            # Shards are gathered on other streams, which do not always wait for this one.
            if self.sharded and torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()

    @abstractmethod
    def entries(self) -> dict[str, Entry]:
        """Every tensor under each of its names, also those that have no values yet."""

    @abstractmethod
    def source(self) -> dict[str, Any]:
        """The user's objects that this follows, for `from_source`."""

    @abstractmethod
    def _members(self) -> list[Any]:
        """Objects of which one is replaced whenever the entries change."""

    def assemble(self, tensors: Mapping[str, Tensor]) -> Any:
        """The named tensors in the structure that the user gave."""
        return dict(tensors)

    def scan(self) -> dict[str, Entry]:
        """The entries that have values; `changed` compares with this moment."""
        entries = self.entries()
        self.generation += self.changed()
        for name, entry in entries.items():
            if not entry.sharded:
                sharding.refuse_unsupported(name, entry.tensor)
        tensors = [entry.tensor for entry in entries.values()]
        self._seen = self._members()
        self._waiting = any(is_lazy(tensor) or tensor.is_meta for tensor in tensors)
        self.sharded = any(entry.sharded for entry in entries.values())
        held = [entry for entry in entries.values() if has_memory(entry.tensor)]
        self._watched = [entry.tensor for entry in held if not entry.sharded]
        self._shards = [entry for entry in held if entry.sharded]
        self._addresses = self._locate()
        self._frozen = [
            e.tensor for e in entries.values() if not (e.buffer or e.tensor.requires_grad)
        ]
        return {n: e for n, e in entries.items() if not is_lazy(e.tensor) and not e.tensor.is_meta}

    def changed(self) -> bool:
        members = self._members()
        return (
            self._waiting
            or len(members) != len(self._seen)
            or not all(map(is_, members, self._seen))
            or self._locate() != self._addresses
            or any(map(_requires_grad, self._frozen))
        )

    def _locate(self) -> list[int]:
        # `model.to(...)` keeps the parameter objects and replaces their memory.
        shards = [entry.local for entry in self._shards]
        return list(map(Tensor.data_ptr, self._watched + shards))

    def forget(self) -> None:
        """Let go of the tensors. Until the next scan, `changed` is true."""
        self._waiting = True
        self._seen, self._watched, self._frozen, self._tables = [], [], [], []
        self._shards = []

    def _weak(self, target: Any) -> Callable[[], Any]:
        """A weak reference whose death drops everything else that holds the memory."""
        owner = weakref.ref(self)

        def release(_: object) -> None:
            if (live := owner()) is not None:
                live.forget()
                if live.on_freed:
                    live.on_freed()

        return weakref.ref(target, release)


class ModelLive(Live):
    """A module's parameters and persistent buffers, under the unwrapped model's names."""

    def __init__(self, model: nn.Module, weak: bool = False) -> None:
        super().__init__()
        inner = unwrap(model)
        self._engine = model if deepspeed_private.is_engine(model) else None
        if self._engine is not None:
            deepspeed_private.refuse_unsupported(model)
        self._model: Callable[[], Any] = WeakModule(inner, self._weak) if weak else _strong(inner)

    def source(self) -> dict[str, Any]:
        if self._engine is not None:
            raise TypeError("an average of a DeepSpeed engine cannot be pickled; use state_dict()")
        return {"model": self.model}

    @property
    def engine(self) -> Any:
        return self._engine

    @property
    def model(self) -> nn.Module | None:
        return self._model()

    @property
    def freed(self) -> bool:
        return self.model is None

    def entries(self) -> dict[str, Entry]:
        model = self._model()
        sharding.reshard(model)
        entries = {}
        for _, prefix, module in walk(model):
            rewritten = vars(module).get("max_norm") is not None  # as nn.Embedding has it
            parameters, buffers, _ = torch_private.tables(module)
            for key, tensor in parameters.items():
                if tensor is not None:
                    entries[prefix + key] = Entry(tensor, rewritten=rewritten)
            for key, buffer in buffers.items():
                if buffer is not None and torch_private.is_persistent(module, key):
                    entries[prefix + key] = Entry(buffer, buffer=True)
        for name, entry in entries.items():
            if entry.buffer and averageable.is_derived(name, entries):
                entries[name] = Entry(entry.tensor, buffer=True, derived=True)
        return entries if self._engine is None else zero.partitioned(self._engine, entries)

    def scan(self) -> dict[str, Entry]:
        modules = [module for root in self._roots() for module in root.modules()]
        self._tables = [table for module in modules for table in torch_private.tables(module)]
        return super().scan()

    def _roots(self) -> list[nn.Module]:
        """What to watch. Watching a container that was put together would keep its parts alive."""
        if not isinstance(self._model, WeakModule):
            return [self._model()]
        if (original := self._model.original) is not None:  # it may have other parts by now
            self._model = WeakModule(original, self._weak)
        return self._model.survivors()

    def _members(self) -> list[Any]:
        # The values of the modules' own dicts, in one call: far quicker than `parameters()`.
        return gc.get_referents(*self._tables)


class TreeLive(Live):
    """Tensors in nested dicts, lists and tuples, which the user may assign anew."""

    def __init__(self, tree: Any) -> None:
        super().__init__()
        self._tree = tree

    def source(self) -> dict[str, Any]:
        return {"tree": self._tree}

    def entries(self) -> dict[str, Entry]:
        entries = {}
        for path, leaf in pytree.tree_leaves_with_path(self._tree):
            name = _path_name(path)
            if name in entries:
                raise ValueError(f"two leaves of the tree are both named {name}; rename one")
            if isinstance(leaf, Tensor):
                entries[name] = Entry(leaf)
            elif isinstance(leaf, nn.Module | Iterable) and not isinstance(leaf, str | bytes):
                raise ValueError(
                    f"cannot average {name or 'the argument'} of type {type(leaf).__name__}; give "
                    "a module (nn.ModuleDict holds several), or dicts, lists and tuples of tensors"
                )
        return entries

    def _members(self) -> list[Any]:
        return pytree.tree_leaves(self._tree)

    def assemble(self, tensors: Mapping[str, Tensor]) -> Any:
        return pytree.tree_map_with_path(
            lambda path, leaf: tensors.get(_path_name(path), leaf), self._tree
        )


class ListLive(Live):
    """A fixed list of tensors, or of (name, tensor) pairs. Parameters are held weakly."""

    def __init__(self, items: Iterable[Any], weak: bool = False) -> None:
        super().__init__()
        if isinstance(items, Tensor) or not isinstance(items, Iterable):
            raise ValueError(f"got a {type(items).__name__}; give a module or a list of tensors")
        listed = list(items.items() if isinstance(items, Mapping) else items)
        self._named = all(isinstance(item, tuple) and len(item) == 2 for item in listed)
        pairs = listed if self._named else list(enumerate(listed))
        self._refs: dict[str, Callable[[], Any]] = {}
        for name, tensor in pairs:
            if not isinstance(tensor, Tensor):
                raise ValueError(f"item {name} is a {type(tensor).__name__}; give tensors")
            if (name := clean_name(str(name))) in self._refs:
                raise ValueError(f"two parameters are both named {name}; give each its own name")
            loose = weak and isinstance(tensor, nn.Parameter)
            self._refs[name] = self._weak(tensor) if loose else _strong(tensor)

    def source(self) -> dict[str, Any]:
        return {"tensors": {name: ref() for name, ref in self._refs.items()}, "named": self._named}

    @property
    def freed(self) -> bool:
        return any(ref() is None for ref in self._refs.values())

    def entries(self) -> dict[str, Entry]:
        return {name: Entry(ref()) for name, ref in self._refs.items()}

    def _members(self) -> list[Any]:
        return []

    def scan(self) -> dict[str, Entry]:
        entries = super().scan()
        self._watched, self._frozen, self._shards = [], [], []  # they would keep parameters alive
        self._plain = [has_memory(ref()) for ref in self._refs.values()]
        self._trained = [ref().requires_grad for ref in self._refs.values()]
        self._addresses = self._locate_listed()
        return entries

    def _locate_listed(self) -> list[int]:
        tensors = compress([ref() for ref in self._refs.values()], self._plain)
        return list(map(Tensor.data_ptr, map(sharding.local, tensors) if self.sharded else tensors))

    def changed(self) -> bool:
        if self._waiting:
            return True
        trained = [ref().requires_grad for ref in self._refs.values()]
        return self._locate_listed() != self._addresses or trained != self._trained

    def assemble(self, tensors: Mapping[str, Tensor]) -> Any:
        return dict(tensors) if self._named else list(tensors.values())


class OptimizerLive(Live):
    """An optimizer's parameters, under the model's names where there is one."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module | None) -> None:
        super().__init__()
        self.optimizer = optimizer
        self._inner = None if model is None else ModelLive(model)
        self.optimized: set[int] = set()
        self.outside: set[int] = set()  # those of them that the model lacks

    def source(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "model": None} | (
            self._inner.source() if self._inner else {}
        )

    @property
    def model(self) -> nn.Module | None:
        return self._inner.model if self._inner else None

    @property
    def engine(self) -> Any:
        return self._inner.engine if self._inner else None

    def _parameters(self) -> list[Tensor]:
        if self.engine is not None and (trained := deepspeed_private.with_masters(self.engine)):
            return list(trained)  # the optimizer itself holds flat partitions
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _given_names(self) -> list[str]:
        return [n for group in self.optimizer.param_groups for n in group.get("param_names", ())]

    def entries(self) -> dict[str, Entry]:
        parameters = self._parameters()
        self.optimized = set(map(id, parameters))
        if self._inner is None:
            return ListLive(
                zip(names, parameters, strict=True)
                if (names := self._given_names())
                else parameters
            ).entries()
        entries = self._inner.entries()
        in_model = {id(entry.tensor) for entry in entries.values()}
        if self.optimized.isdisjoint(in_model):
            raise ValueError(
                "the optimizer holds none of the model's parameters; build it after the model's "
                "parameters are final (after sharding or load_state_dict(assign=True))"
            )
        others = [p for p in parameters if id(p) not in in_model]
        self.outside = set(map(id, others))
        return entries | {f"optimizer:{i}": Entry(p) for i, p in enumerate(others)}

    def scan(self) -> dict[str, Entry]:
        if self._inner:
            self._inner.scan()
        return super().scan()

    def _members(self) -> list[Any]:
        return self._parameters() + (self._inner._members() if self._inner else [])

    def assemble(self, tensors: Mapping[str, Tensor]) -> Any:
        return dict(tensors) if self._given_names() else list(tensors.values())


def from_source(source: Mapping[str, Any]) -> Live:
    """Follow unpickled objects, and hold them, since nothing else may.

    They are not looked into yet: a model that holds its own average is still empty at this point.
    """
    if "tree" in source:
        return TreeLive(source["tree"])
    if "tensors" in source:
        listed = ListLive([])
        listed._named = source["named"]
        listed._refs = {name: _strong(tensor) for name, tensor in source["tensors"].items()}
        return listed
    model = ModelLive(nn.Module())
    model._model = _strong(source["model"])
    if "optimizer" not in source:
        return model
    optimized = OptimizerLive(source["optimizer"], None)
    optimized._inner = None if source["model"] is None else model
    return optimized


def _strong(target: Any) -> Callable[[], Any]:
    return lambda: target


def _path_name(path: tuple[Any, ...]) -> str:
    parts = (getattr(k, "key", getattr(k, "idx", getattr(k, "name", k))) for k in path)
    return ".".join(map(str, parts))
