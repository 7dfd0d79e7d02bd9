"""The behaviour that all strategies share."""

import copy
import functools
import math
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from ema import pickles, schedules, state
from ema.checks import check_decay, some
from ema.engine import pooling
from ema.engine.copying import frozen_copy
from ema.engine.entries import Entry, identity
from ema.engine.export import pair_up, part_for
from ema.engine.interrupts import Protected, uninterrupted
from ema.engine.live import Live, ModelLive
from ema.engine.naming import plain_state
from ema.engine.shadows import non_finite
from ema.engine.status import Holding, Status
from ema.engine.steps import refuse_graph_capture
from ema.engine.swap import Swap, memory_of
from ema.engine.tracking import Tracker
from ema.engine.transfer import converted
from ema.settings import Settings
from ema.view import View, overlay, shards
from ema.view.memory import Memory
from ema.view.state import Request, ViewState

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A", bound="Average")

_OPTIONS = {"decay", "device", "keep_settings", *Settings().encode()}


def _atomic(method: Callable[Concatenate[A, P], T]) -> Callable[Concatenate[A, P], T]:
    """Neither a signal nor another thread sees this method half done."""

    @functools.wraps(method)
    def locked(self: A, /, *arguments: P.args, **options: P.kwargs) -> T:
        with self._state_lock:
            return method(self, *arguments, **options)

    return uninterrupted(locked)


class Average(ABC):
    """One or several running averages of the same weights: the base class of all strategies.

    Each starts as the weights at construction. Update n = 1, 2, ... does
    `average += (1 - decay(n)) * (weights - average)`. Where a method takes a `name`, it is one of
    `names`, and None is the first average. Build a strategy such as `StateDictEMA`, which passes
    the options below on to this class.

    Args:
        decay: a number, a schedule, any function of n, or a list or `{name: ...}` of these.
        every: do the arithmetic every k-th call, with the product of the k decays.
        start: follow the live weights through this many calls; the schedule counts from there.
        dtype: float32 (or the weights' type if wider), float64, or bfloat16 rounded at random.
        device: where the averages live; by default with their weights.
        include, exclude: globs on the tensors' names.
        check_finite: raise before a non-finite weight reaches any average.
        keep_settings: when a state is loaded, keep these options in place of the saved ones.

    Raises:
        ValueError: if an option is invalid, a glob matches nothing, or nothing is left to average.

    Example:
        >>> import torch, ema
        >>> avg = ema.StateDictEMA(torch.nn.Linear(2, 1), {"fast": 0.9, "slow": ema.Warmup(0.999)})
        >>> for _ in range(10):
        ...     avg.update()
        >>> avg.step, avg.decays
        (10, {'fast': 0.9, 'slow': 0.55})
    """

    acts = False
    """Whether training should read the first average, as a policy that collects rollouts."""

    trainable_only = False
    """Whether frozen parameters and buffers are left out, and so come from the live model."""

    def __init__(
        self,
        live: Live,
        decay: schedules.Decays,
        own: Mapping[str, Any] | None = None,
        /,
        *,
        every: int = 1,
        start: int = 0,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | None = None,
        include: str | list[str] | None = None,
        exclude: str | list[str] | None = None,
        check_finite: bool = False,
        keep_settings: bool = False,
    ) -> None:
        self._keep_settings, self._state_lock = keep_settings, threading.RLock()
        settings = Settings(every, start, dtype, include, exclude, check_finite, **(own or {}))
        self._progress = state.Progress(schedules.by_name(decay))
        self._tracker = Tracker(live, len(self.names), settings, device)
        self._status = Status()
        self._decays_at(1)
        everything = live.entries()
        settings.check_globs(everything)
        entries = self._entries()
        waiting = everything.keys() - entries.keys() - self._tracker.aliases.keys()
        if not self._tracker.shadows.stacks and not waiting:
            raise ValueError(
                f"nothing to average among {len(everything)} tensors; check that the iterable is "
                "not used up, that parameters require gradients, and include and exclude"
            )

    @abstractmethod
    def _wants(self, entry: Entry) -> bool:
        """Whether to start averaging this tensor. Once it is averaged, it stays so."""

    @property
    def names(self) -> list[str]:
        """The averages' names, in the order in which `decay` gave them."""
        return list(self._progress.schedules)

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self._progress.step

    @property
    def decays(self) -> dict[str, float]:
        """Each average's decay at the latest update, or at the first if there was none."""
        return dict(zip(self.names, self._decays_at(max(self.step, 1)), strict=True))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(self.names)}, step={self.step})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS and not hasattr(type(self), name):
            raise AttributeError(
                f"setting {name} would have no effect; pass {name}=... to a new average with "
                "keep_settings=True, and load this one's state_dict() into it"
            )
        super().__setattr__(name, value)

    @_atomic
    def __getstate__(self) -> dict[str, Any]:
        self._back_up_raw()
        engine = ("_tracker", "_progress", "_status", "_state_lock")
        own = {name: value for name, value in vars(self).items() if name not in engine}
        return own | pickles.dump(self._tracker, self._progress, self._status)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        own = {"_keep_settings": False} | attributes
        self._tracker, self._progress, self._status = pickles.load(own)
        vars(self).update(own, _state_lock=threading.RLock())

    @_atomic
    def update(self) -> None:
        """Move every average towards the live weights. Call it once after each optimizer step.

        Raises:
            RuntimeError: inside `applied()`, or while the model holds an average that
                `restore()` has yet to take out, or while a CUDA graph is captured.
            FloatingPointError: with `check_finite`, if a weight is not finite. No average changes.
        """
        self._require_raw("update()")
        refuse_graph_capture()
        tracker, progress = self._tracker, self._progress
        settings, step = tracker.settings, progress.step + 1
        decays = self._decays_at(step)
        if tracker.live.changed():
            tracker.refresh(self._wants)
            self._status.removed = frozenset()  # training goes on with the model as it is
        due = step <= settings.start or (step - settings.start) % settings.every == 0
        rates, pending = [], []
        for decay, earlier in zip(decays, progress.pending, strict=True):
            product = earlier * decay
            waits = not due or (tracker.shadows.pools and pooling.must_wait(decay, product, step))
            rates.append(0.0 if waits else 1 - product)
            pending.append(product if waits else 1.0)
        if settings.sync_every and step % settings.sync_every == 0:
            rates[0] = pending[0] = 1.0
        if any(rates):
            self._blend(rates, step)
        if progress.loaded:
            tracker.revision += 1
        progress.step, progress.pending, progress.loaded = step, pending, {}
        self._status.copied = False

    @_atomic
    def sync(self, name: str | None = None) -> None:
        """Set one average to the live weights.

        Args:
            name: the average to overwrite.
        """
        self._require_raw("sync()")
        index = self._index(name)
        self._entries()
        self._blend([float(i == index) for i in range(len(self.names))], self.step)
        self._progress.pending[index], self._progress.loaded = 1.0, {}

    def applied(self, name: str | None = None, *, in_place: bool = False) -> Protected:
        """Put an average into the model for the length of a `with` block.

        Whatever happens inside, the average stays as it is. Afterwards the averaged tensors and the
        buffers hold exactly what they held before, also after an exception or Ctrl-C. They are
        backed up in the host's memory.

        Args:
            name: the average to apply.
            in_place: exchange the weights with the average instead, for a host that is short of
                memory. A write to a parameter inside the block then changes the average.

        Returns:
            The context manager.

        Raises:
            RuntimeError: when an `in_place` block ends, if a write changed the average.

        Example:
            >>> import torch, ema
            >>> model = torch.nn.Linear(1, 1)
            >>> _ = torch.nn.init.zeros_(model.bias)
            >>> avg = ema.StateDictEMA(model, decay=0.75)
            >>> _ = torch.nn.init.ones_(model.bias)  # an optimizer step
            >>> avg.update()
            >>> with avg.applied():
            ...     model.bias.item()
            0.25
            >>> model.bias.item()
            1.0
        """
        return Protected(functools.partial(self._swapped, name, in_place))

    @contextmanager
    def _swapped(self, name: str | None, in_place: bool) -> Iterator[None]:
        # The lock is held at the start and at the end, so that a thread can save in between.
        with self._state_lock, ExitStack() as undo:
            swap = Swap(self._tracker.live, self._entries(), self._values(name), in_place)
            if in_place:
                self._tracker.revision += 1
            swap.start(undo)
            self._status.swaps.append(swap)
            undo.callback(self._status.swaps.remove, swap)
            leave = undo.pop_all()
        try:
            yield
            with self._state_lock:
                swap.refuse_overwritten()
        finally:
            with self._state_lock:
                leave.close()
                self._warn_of_removed(swap)

    def _warn_of_removed(self, swap: Swap) -> None:
        live, averaged = self._tracker.live, self._tracker.shadows.stacks
        if self._status.swaps or live.model is None or not live.changed():
            return
        if removed := self._status.note_removed(live.model, swap, averaged):
            warnings.warn(
                f"{some(removed)} left the model inside applied(); weights() and state_dict() "
                "still give the averages. To merge or fuse layers, do it on module()",
                stacklevel=7,
            )

    @property
    def _without_model(self) -> bool:
        """Whether the averages must be read on their own, because the model no longer fits them."""
        live = self._tracker.live
        return live.freed or self._status.is_missing_from(live.model)

    def weights(self, name: str | None = None) -> Any:
        """Return a copy of an average, in the averages' precision.

        What is not averaged comes from the live model. Frozen parameters that are not averaged,
        such as the base of a LoRA model, are shared with it and not copied. Under DeepSpeed every
        rank must call this, and gets the whole weights on its host.

        Args:
            name: the average to copy.

        Returns:
            A complete state dict under the unwrapped model's names, or the tree or list that the
            average was built from.
        """
        live = self._tracker.live
        if self._without_model:
            alone = {key: value.clone() for key, value in self._values(name).items()}
            return alone if self._status.removed else live.assemble(alone)
        entries, values = self._entries(), self._values(name)
        tensors = {key: entry.exported(values.get(key)) for key, entry in entries.items()}
        aliases = self._tracker.aliases
        if live.model is None:
            return live.assemble({key: tensors[aliases.get(key, key)] for key in live.entries()})
        if not self._status.swaps:
            found = {identity(entry.tensor): tensors[key] for key, entry in entries.items()}
            saved = plain_state(live.model)
            if all(identity(t) in found for t in saved.values() if isinstance(t, Tensor)):
                return {
                    key: found[identity(value)]
                    if isinstance(value, Tensor)
                    else copy.deepcopy(value)
                    for key, value in saved.items()
                }
        # The model computes some of its state dict from its weights, so let it see the average.
        with self.applied(name):
            return {
                key: tensors.get(aliases.get(key, key), value.detach().clone())
                if isinstance(value, Tensor)
                else copy.deepcopy(value)
                for key, value in plain_state(live.model).items()
            }

    def named_tensors(self) -> list[tuple[str, Tensor]]:
        """Return the live tensors that are averaged.

        Returns:
            Pairs of a name in `state_dict()["averages"]` and the tensor that it is the average of.
            A tied weight comes once for each place that holds it.
        """
        self._entries()
        tracker = self._tracker
        pairs = ((tracker.aliases.get(n, n), e.tensor) for n, e in tracker.live.entries().items())
        return [(name, tensor) for name, tensor in pairs if name in tracker.shadows.stacks]

    def distance(self, name: str | None = None) -> float:
        """Measure how far an average is from the live weights.

        On a sharded model, all ranks must call it.

        Args:
            name: the average to measure.

        Returns:
            `|average - live| / |live|` over the averaged weights, leaving out buffers.
        """
        self._require_raw("distance()")
        entries = self._entries()
        gap = size = 0.0
        for key, value in self._values(name).items():
            if not (entry := entries[key]).buffer:
                wide = torch.promote_types(value.dtype, torch.float32)
                live = converted(entry.local, value.device, wide)
                gap += entry.square_sum(value - live)
                size += entry.square_sum(live)
        return math.sqrt(gap / size) if size else math.sqrt(gap)

    @_atomic
    def copy_to(
        self, target: nn.Module | Iterable[Any] | None = None, name: str | None = None
    ) -> None:
        """Overwrite a model's weights with an average.

        Args:
            target: a module or an iterable of parameters; by default the live model.
            name: the average to copy.

        Raises:
            ValueError: if the target has other names or shapes.
            RuntimeError: if an average is applied to the target.
        """
        tracker = self._tracker
        entries = {} if self._without_model and target is not None else self._entries()
        values = self._values(name)
        with tracker.live.changing():  # what is not averaged is read from it
            self._overwrite_with(target, entries, values)

    def _overwrite_with(
        self, target: Any, entries: dict[str, Entry], values: dict[str, Tensor]
    ) -> None:
        tracker, live = self._tracker, self._tracker.live
        # An engine's module alone does not lead to its master weights.
        own = target is None or (live.engine is not None and target is live.model)
        if own:
            pairs = [(entries[key], value) for key, value in values.items()]
        else:
            pairs = pair_up(target, entries, values, tracker.aliases, live.model)
        destinations = [destination for destination, _ in pairs]
        if Swap.touching(destinations):
            raise RuntimeError("copy_to() while an average is applied; leave applied() first")
        is_module = not own and isinstance(target, nn.Module)
        with ModelLive(target).changing() if is_module else nullcontext():
            for destination, value in pairs:
                destination.write(value if own else part_for(destination, value))
        followed = memory_of(map(Entry, tracker.shadows.live.values()))
        self._status.copied |= not memory_of(destinations).isdisjoint(followed)

    @_atomic
    def store(self) -> None:
        """Keep the live weights for `restore()`. `applied()` does the same more safely."""
        self._require_raw("store()")
        entries, tracker = self._entries(), self._tracker
        with tracker.live.changing():
            self._status.stored = {
                key: entry.local.to(tracker.place(entry).device, copy=True)
                for key, entry in entries.items()
                if entry.buffer or key in tracker.shadows.stacks
            }
        self._status.copied = False

    @_atomic
    def restore(self) -> None:
        """Put back the weights that `store()` kept.

        Raises:
            RuntimeError: if nothing is stored. Each `store()` serves one `restore()`.
        """
        if self._status.stored is None:
            raise RuntimeError("restore() has nothing to put back; call store() first")
        self._require_raw("restore()", restoring=True)
        entries = self._entries()
        with self._tracker.live.changing():
            for key, value in self._status.stored.items():
                entries[key].write(value)
        self._status.stored, self._status.copied = None, False

    def module(self, name: str | None = None) -> nn.Module:
        """Return a separate copy of the model that holds an average.

        Args:
            name: the average to copy.

        Returns:
            A frozen module in eval mode, which later updates leave as it is.

        Raises:
            RuntimeError: if the average was built without a module, or the module is sharded.
        """
        model, _ = self._model_for("module()")
        if self._tracker.live.sharded:
            raise RuntimeError(
                "module() cannot be used on a sharded model; use view(), applied() or weights()"
            )
        copied = frozen_copy(model)
        self.copy_to(copied, name)
        return copied

    def view(self, name: str | None = None) -> nn.Module:
        """Return a module to call that always computes with the current average.

        It runs in eval mode and without gradients, and passes on the model's methods and
        submodules. It reads the average's own memory where it can, and never changes the model.
        On a sharded model every rank must make the same calls.

        Args:
            name: the average to compute with.

        Returns:
            A read-only module, such as a teacher or a target network.

        Raises:
            RuntimeError: if the average was built without a module.

        Example:
            >>> import torch, ema
            >>> model = torch.nn.Linear(1, 1)
            >>> _ = torch.nn.init.zeros_(model.bias)
            >>> avg = ema.StateDictEMA(model, decay=0.75)
            >>> teacher = avg.view()
            >>> _ = torch.nn.init.ones_(model.bias)  # an optimizer step
            >>> avg.update()
            >>> teacher(torch.zeros(1))
            tensor([0.2500])
        """
        self._index(name)
        self._viewed_model()
        return View(self, name)

    @contextmanager
    def _overlaid(self, name: str | None, request: Request) -> Iterator[overlay.Overlay]:
        """Makes the model compute with an average, for one call of a view."""
        with self._state_lock, overlay.suspended():
            tracker, view = self._tracker, self._view_state(name)
            live = tracker.live
            tracker.shadows.wait()
            with torch.inference_mode(False), torch.no_grad():
                if live.sharded:
                    shards.prepare(self._viewed_model())
                if live.changed() or view.generation != live.generation:
                    model, entries = self._model_for("view()")
                    view.memory, view.revision = Memory(model, live, entries), None
                    view.averages = self._averages(name)
                    # A cast inside applied() is undone without a new generation.
                    view.generation = None if live.changed() else live.generation
                if view.revision != tracker.revision:
                    view.load(self._usable(view.averages))
                    view.revision = tracker.revision
            with view.overlaid(self._viewed_model(), request) as overlaid:
                yield overlaid

    def _view_state(self, name: str | None) -> ViewState:
        views, index = self._tracker.views, self._index(name)
        if index not in views:
            views[index] = ViewState()
        return views[index]

    def _viewed_model(self) -> nn.Module:
        model = self._tracker.live.model
        return self._model_for("view()")[0] if model is None else model

    def _model_for(self, action: str) -> tuple[nn.Module, dict[str, Entry]]:
        if self._tracker.live.model is None and not self._tracker.live.freed:
            raise RuntimeError(f"{action} needs the model; create the average from it")
        entries = self._entries()
        return cast(nn.Module, self._tracker.live.model), entries

    @_atomic
    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Self:
        """Move the averages, or change their precision. The model stays as it is.

        Args:
            device: where the averages should live. A dtype may come first, as in `Tensor.to`.
            dtype: float32, float64 or bfloat16.

        Returns:
            This object.
        """
        self._require_raw("to()")
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        tracker = self._tracker
        if dtype is not None:
            tracker.settings = replace(tracker.settings, dtype=dtype)
        if device is not None:
            tracker.device = torch.empty(0, device=device).device
        tracker.live.forget()  # so that views find the new memory
        self._entries()
        return self

    @_atomic
    def state_dict(self) -> dict[str, Any]:
        """Return the averages with their names, step and settings.

        Another thread may call this while training goes on, unless the model is sharded. Under
        DeepSpeed every rank must call it: the first gets a whole state, and each other its share.

        Returns:
            A copy on the CPU, of plain data and tensors, which loads with `weights_only=True`.
        """
        entries = {} if self._without_model else self._entries()
        self._back_up_raw()
        return state.save(self._tracker, self._progress, entries, Swap.raw_buffers())

    @_atomic
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. On an error nothing has changed.

        Our own state restores the names, step and settings, but not `device`. It warns if that
        replaces a setting other than a default; with `keep_settings=True` yours stay. It holds no
        code, so a schedule of your own must have been given to this object under the same name.

        Args:
            state_dict: what `state_dict()` returned, or another EMA library's state.

        Raises:
            ValueError: if the state lacks a tensor, has another shape, or holds no average.
        """
        self._require_raw("load_state_dict()")
        self._commit_load(self._prepare_load(state_dict))

    def _prepare_load(self, state_dict: Mapping[str, Any]) -> state.Commit:
        self._entries()
        own = state.Strategy(self._wants, self.acts, self._default_decay(), self._keep_settings)
        return state.prepare(state_dict, self._tracker, self._progress, own)

    @_atomic
    def _commit_load(self, commit: state.Commit) -> None:
        self._progress, self._status.copied = commit(), False
        self._entries()

    def _entries(self) -> dict[str, Entry]:
        # The model may have been cast; the averages stay with the raw tensors.
        if self._status.swaps:
            return dict(self._status.swaps[0].everything)
        if self._status.removed and self._without_model:
            raise RuntimeError(
                f"{some(sorted(self._status.removed))} left the model inside applied(); "
                "read the averages with weights() or state_dict()"
            )
        return self._tracker.refresh(self._wants)

    def _values(self, name: str | None) -> dict[str, Tensor]:
        """What one average puts in place of live tensors. These are the shadows themselves."""
        return self._usable(self._averages(name))

    def _averages(self, name: str | None) -> dict[str, Tensor]:
        index = self._index(name)
        return {key: stack[index] for key, stack in self._tracker.shadows.stacks.items()}

    def _usable(self, averages: dict[str, Tensor]) -> dict[str, Tensor]:
        self._back_up_raw()
        values = dict(averages)
        # A buffer that held an infinity at some time has no average; the live one stands in.
        for key in non_finite({key: values[key] for key in self._tracker.buffers & values.keys()}):
            del values[key]
        return values | self._progress.loaded

    def _back_up_raw(self) -> None:
        for swap in self._status.swaps:
            swap.back_up_raw()

    def _blend(self, rates: list[float], seed: int) -> None:
        shadows = self._tracker.shadows
        if self._tracker.settings.check_finite and (names := shadows.non_finite()):
            raise FloatingPointError(f"{some(names)} is not finite; the averages are untouched")
        self._tracker.revision += 1
        shadows.update(rates, seed)

    def _decays_at(self, step: int) -> list[float]:
        n = step - self._tracker.settings.start
        decays = []
        for name, schedule in self._progress.schedules.items():
            decay = schedule(n) if n > 0 else 0.0
            if type(decay) is not float or not 0 <= decay <= 1:
                decay = check_decay(decay, f"the decay of {name} at update {n}")
            decays.append(decay)
        return decays

    def _index(self, name: str | None) -> int:
        if name is None:
            return 0
        if name not in self.names:
            raise ValueError(f"no average is named {name!r}; there are {', '.join(self.names)}")
        return self.names.index(name)

    @property
    def _holding(self) -> Holding:
        return self._status.holding(self._tracker.shadows.live.values())

    def _require_raw(self, action: str, restoring: bool = False) -> None:
        if (holding := self._holding) is Holding.APPLIED:
            raise RuntimeError(f"{action} while an average is applied; leave applied() first")
        if holding is Holding.LENT and not restoring:
            raise RuntimeError(f"{action} while the model holds an average; call restore() first")

    def _default_decay(self) -> schedules.Schedule:
        return schedules.DEFAULT_DECAY
