"""Which tensors each strategy tracks, and when it updates."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any, cast

from torch import nn
from torch.optim import Optimizer

from ema import torch_private
from ema.average import Average
from ema.engine.entries import Entry
from ema.engine.live import ListLive, Live, ModelLive, OptimizerLive, TreeLive
from ema.engine.steps import after_real_step, innermost
from ema.registry import register
from ema.schedules import DEFAULT_DECAY, ROLLOUT_DECAY, SYNCED_DECAY, Decays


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
            decay = ROLLOUT_DECAY if sync_every is None else SYNCED_DECAY
        super().__init__(_weakly(model), decay, {"sync_every": sync_every}, **options)

    def _wants(self, entry: Entry) -> bool:
        return entry.trainable


@register("optimizer_state")
class OptimizerEMA(Average):
    """Averages an optimizer's parameters at each of its real steps, and travels in its state dict.

    The optimizer stays the user's own object: this only adds hooks. Nothing goes in
    `optimizer.state`, where Adam would trip over it and loading would cast it.

    Args:
        optimizer: the optimizer to follow, or a wrapper of it such as Accelerate's.
        model: its module, which gives the parameters their names and is needed for `module()`.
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

    def __init__(
        self,
        optimizer: Optimizer | None,
        model: nn.Module | None = None,
        decay: Decays = DEFAULT_DECAY,
        **options: Any,
    ) -> None:
        inner = innermost(optimizer)
        self._wrapper = None if inner is optimizer else optimizer
        if model is not None and not isinstance(model, nn.Module):
            raise ValueError(f"model is {model!r}; pass a module, and the decay as decay=...")
        super().__init__(OptimizerLive(inner, model), decay, **options)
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_hooks": []})
        if state["_hooks"]:  # a pickled optimizer loses its hooks
            self._attach()

    def _attach(self) -> None:
        optimizer = self._live.optimizer
        for hook in torch_private.state_dict_hooks(optimizer):
            if isinstance(getattr(hook, "__self__", None), OptimizerEMA):
                raise ValueError(
                    "this optimizer has an OptimizerEMA already; "
                    "give that one a list of decays, or detach() it"
                )
        self._commit: Callable[[], Any] | None = None
        handles = [
            optimizer.register_step_pre_hook(lambda *_: self._require_raw("optimizer.step()")),
            optimizer.register_state_dict_post_hook(self._add_state),
            optimizer.register_load_state_dict_pre_hook(self._check_state),
            optimizer.register_load_state_dict_post_hook(self._load_state),
        ]
        self._hooks = [handle.remove for handle in handles]
        self._hooks.append(after_real_step(self._wrapper or optimizer, super().update))

    def _add_state(self, _: Optimizer, state: dict[str, Any]) -> None:
        state["ema"] = self.state_dict()

    def _check_state(self, _: Optimizer, state: dict[str, Any]) -> None:
        self._require_raw("optimizer.load_state_dict()")
        self._commit = None
        if "ema" in state:
            self._commit = self._prepare_load(state["ema"])
        elif any("ema" in slots for slots in state["state"].values()):  # as LSGM keeps it
            self._commit = self._prepare_load(state)
            state["state"] = {
                index: {key: value for key, value in slots.items() if key != "ema"}
                for index, slots in state["state"].items()
            }

    def _load_state(self, _: Optimizer) -> None:
        if self._commit is not None:
            commit, self._commit = self._commit, None
            self._commit_load(commit)
            return
        outcome = "they stay as they are" if self.step else "they start from the present weights"
        warnings.warn(f"the optimizer's state holds no averages; {outcome}", stacklevel=4)
        for name in [] if self.step else self.names:
            self.sync(name)
