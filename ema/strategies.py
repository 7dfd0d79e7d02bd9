"""Which tensors each strategy tracks, and when it updates."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from ema import state, torch_private
from ema.average import Average
from ema.checkpoints import packed
from ema.engine.entries import Entry
from ema.engine.live import ListLive, Live, ModelLive, OptimizerLive, TreeLive
from ema.engine.optimizer_state import StateHooks
from ema.engine.steps import after_real_step, around, innermost, stepper
from ema.registry import register
from ema.schedules import DEFAULT_DECAY, Constant, Decays, Schedule


@register("state_dict")
class StateDictEMA(Average):
    """Averages a module's parameters and persistent buffers, or any tree of tensors.

    Args:
        model: a module, or nested dicts, lists and tuples of tensors.
        decay: a number, a schedule, any function of n, or a list or `{name: ...}` of these.
        buffers: "average", or "copy" to take buffers such as BatchNorm's statistics from the live
            model.
        **options: see `Average`.

    Example:
        >>> import torch, ema
        >>> tree = {"w": [torch.zeros(1)]}
        >>> avg = ema.StateDictEMA(tree, decay=0.5)
        >>> tree["w"][0] = torch.ones(1)
        >>> avg.update()
        >>> avg.weights()
        {'w': [tensor([0.5000])]}
    """

    def __init__(
        self, model: Any, decay: Decays = DEFAULT_DECAY, *, buffers: str = "average", **options: Any
    ) -> None:
        if buffers not in ("average", "copy"):
            raise ValueError(f"buffers is {buffers!r}; use 'average' or 'copy'")
        live = ModelLive(model) if isinstance(model, nn.Module) else TreeLive(model)
        super().__init__(live, decay, {"buffers": buffers}, **options)

    def _wants(self, entry: Entry) -> bool:
        return not entry.buffer or self._tracker.settings.buffers == "average"


class WithoutFrozen(StateDictEMA):
    """The average of a frozen base is that base."""

    def _wants(self, entry: Entry) -> bool:
        return not entry.frozen and super()._wants(entry)

    def state_dict(self) -> dict[str, Any]:
        state, buffers = super().state_dict(), self._tracker.buffers
        state["copied"] = {n: value for n, value in state["copied"].items() if n in buffers}
        return state


def _weakly(model: nn.Module | Iterable[Any]) -> Live:
    return (
        ModelLive(model, weak=True) if isinstance(model, nn.Module) else ListLive(model, weak=True)
    )


@register("parameter_list")
class ParameterListEMA(Average):
    """Averages the trainable parameters of a module or an iterable, without keeping them alive.

    Args:
        model: a module, or an iterable of parameters or of (name, parameter) pairs.
        decay: a number, a schedule, any function of n, or a list or `{name: ...}` of these.
        **options: see `Average`.

    Example:
        >>> import torch, ema
        >>> weight = torch.nn.Parameter(torch.zeros(1))
        >>> avg = ema.ParameterListEMA([weight], decay=0.5)
        >>> _ = torch.nn.init.ones_(weight)  # an optimizer step
        >>> avg.update()
        >>> avg.weights()
        [tensor([0.5000])]
    """

    trainable_only = True

    def __init__(
        self, model: nn.Module | Iterable[Any], decay: Decays = DEFAULT_DECAY, **options: Any
    ) -> None:
        super().__init__(_weakly(model), decay, **options)

    def _wants(self, entry: Entry) -> bool:
        return entry.trainable


@register("rollout")
class RolloutEMA(Average):
    """A lagging snapshot of a policy: the first average acts, and any others are passive.

    Args:
        model: a module, or an iterable of parameters. Only trainable ones are averaged.
        decay: as for `Average`. The default is 0.9, or with `sync_every` 1, so that the snapshot
            stands still between copies.
        sync_every: set the first average to the live weights at every N-th update.
        **options: see `Average`.

    Example:
        >>> import torch, ema
        >>> weight = torch.nn.Parameter(torch.zeros(1))
        >>> snapshot = ema.RolloutEMA([weight], sync_every=2)
        >>> for value in (1, 2, 3):
        ...     _ = torch.nn.init.constant_(weight, value)  # an optimizer step
        ...     snapshot.update()
        ...     with snapshot.applied():  # collect rollouts here
        ...         weight.item()
        0.0
        2.0
        2.0
    """

    acts = trainable_only = True

    def __init__(
        self,
        model: nn.Module | Iterable[Any],
        decay: Decays | None = None,
        *,
        sync_every: int | None = None,
        **options: Any,
    ) -> None:
        if decay is None:
            decay = _rollout_decay(sync_every)
        super().__init__(_weakly(model), decay, {"sync_every": sync_every}, **options)

    def _wants(self, entry: Entry) -> bool:
        return entry.trainable

    def _default_decay(self) -> Schedule:
        return _rollout_decay(self._tracker.settings.sync_every)


def _rollout_decay(sync_every: int | None) -> Schedule:
    return Constant(0.9 if sync_every is None else 1.0)


@register("optimizer_state")
class OptimizerEMA(Average):
    """Averages an optimizer's parameters at each of its real steps, and travels in its state dict.

    The optimizer stays the user's own object: this only adds hooks. Nothing goes in
    `optimizer.state`, where Adam would trip over it and loading would cast it.

    Args:
        optimizer: the optimizer to follow, or a wrapper of it such as Accelerate's.
        model: its module, which gives the parameters their names and is needed for `module()`.
            Under DeepSpeed it is the engine.
        decay: a number, a schedule, any function of n, or a list or `{name: ...}` of these.
        **options: see `Average`.

    Raises:
        ValueError: if the optimizer has an `OptimizerEMA` already.

    Example:
        >>> import torch, ema
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> avg = ema.OptimizerEMA(optimizer, model, decay=0.9)
        >>> model(torch.ones(2)).sum().backward()
        >>> optimizer.step()
        >>> avg.step, "ema" in optimizer.state_dict()
        (1, True)
    """

    trainable_only = True
    _hooks: list[Callable[[], None]]  # each removes one
    _wrapper: Any = None
    _came_late = False  # whether the optimizer may have been loaded before this could take part

    def __init__(
        self,
        optimizer: Optimizer | None,
        model: nn.Module | None = None,
        decay: Decays = DEFAULT_DECAY,
        **options: Any,
    ) -> None:
        inner = innermost(outer := stepper(optimizer, model))
        self._wrapper = None if inner is outer else outer
        if model is not None and not isinstance(model, nn.Module):
            raise ValueError(f"model is {model!r}; pass a module, and the decay as decay=...")
        super().__init__(OptimizerLive(inner, model), decay, **options)
        # Some optimizers fill their slots at once, with a step of 0.
        slots = (each for each in inner.state.values() if isinstance(each, dict) and each)
        self._came_late = any(each.get("step", 1) for each in slots)
        self._attach()

    @property
    def _live(self) -> OptimizerLive:
        return cast(OptimizerLive, self._tracker.live)

    def _wants(self, entry: Entry) -> bool:
        return id(entry.tensor) in self._live.optimized

    def update(self) -> None:
        """Do nothing, since the optimizer's step has updated: one loop serves all strategies."""
        self._require_raw("update()")

    def detach(self) -> None:
        """Stop following the optimizer. The averages can still be read."""
        for remove in self._hooks:
            remove()
        self._hooks = []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_hooks": bool(self._hooks)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes | {"_hooks": []})
        if attributes["_hooks"]:  # a pickled optimizer loses its hooks
            self._attach()

    def _attach(self) -> None:
        optimizer = self._live.optimizer
        for hook in torch_private.state_dict_hooks(optimizer):
            if isinstance(getattr(hook, "__self__", None), StateHooks):
                raise ValueError(
                    "this optimizer has an OptimizerEMA already; "
                    "give that one a list of decays, or detach() it"
                )
        for group in optimizer.param_groups:  # from a distributed state that was loaded earlier
            group.pop("ema", None)
        guard = optimizer.register_step_pre_hook(self._before_step)
        self._hooks = [
            guard.remove,
            StateHooks(optimizer, self._add_state, self._take_state).remove,
            after_real_step(optimizer if self._wrapper is None else self._wrapper, super().update),
        ]
        if self._live.engine is not None:
            around(self._live.engine, "load_checkpoint", self._load_engine, undo := ExitStack())
            self._hooks.append(undo.close)

    def _load_engine(self, load: Callable[[], Any]) -> Any:
        """An engine may load weights without its optimizer, and else loads them after that."""
        self._require_raw("load_checkpoint()")
        before = self._progress
        path, _ = result = load()
        if path is not None and self._progress is before:
            self._go_on_without_averages()
        return result

    def _before_step(self, *_: Any) -> None:
        self._require_raw("optimizer.step()")
        if self._came_late:
            self._came_late = False
            warnings.warn(
                "the optimizer had a state before its average was created, so the average starts "
                "anew; if that state came with averages, create it before you load the optimizer",
                stacklevel=3,
            )

    def _commit_load(self, commit: state.Commit) -> None:
        super()._commit_load(commit)
        self._came_late = False

    def _add_state(self, saved: dict[str, Any]) -> None:
        purpose = torch_private.state_dict_purpose()
        if purpose == "plain":
            # Under ZeRO each rank saves its optimizer, so nothing needs to be gathered.
            is_zero = self._live.engine is not None and self._live.sharded
            saved["ema"] = self._state_in_place() if is_zero else self.state_dict()
            return
        ours = packed.pack(self._state_in_place())
        first, *others = saved["param_groups"]
        ours = packed.as_template(ours) if purpose == "template" else ours
        saved["param_groups"] = [first | {"ema": ours}, *others]

    def _state_in_place(self) -> dict[str, Any]:
        entries, stacks = self._entries(), self._tracker.shadows.stacks
        self._back_up_raw()
        return state.encode(
            self._tracker, self._progress, stacks, {}, lambda n, v: entries[n].beside_weight(v)
        )

    def _take_state(self, saved: dict[str, Any]) -> Callable[[], None]:
        self._require_raw("optimizer.load_state_dict()")
        ours = _take_averages(saved)
        if ours is None:
            return self._go_on_without_averages if self._live.engine is None else lambda: None
        return partial(self._commit_load, self._prepare_load(ours))

    def _go_on_without_averages(self) -> None:
        self._came_late = False
        outcome = "they stay as they are" if self.step else "they start from the present weights"
        warnings.warn(f"the optimizer's state holds no averages; {outcome}", stacklevel=3)
        for name in [] if self.step else self.names:
            self.sync(name)


def _take_averages(saved: dict[str, Any]) -> Any:
    """Takes them out of a shallow copy of an optimizer's state, wherever they are kept."""
    ours = saved.pop("ema", None)
    groups, slots = saved.get("param_groups", ()), saved.get("state", {})
    if groups and "ema" in groups[0]:
        ours = ours or packed.unpack(groups[0]["ema"])
        saved["param_groups"] = [_without_averages(groups[0]), *groups[1:]]
    if ours is None and any(isinstance(own, dict) and "ema" in own for own in slots.values()):
        ours = dict(saved)  # as LSGM keeps them
        saved["state"] = {index: _without_averages(own) for index, own in slots.items()}
    return ours


def _without_averages(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != "ema"}
