"""Checking that under FSDP all ranks call the same units, and which parameters they use."""

import zlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from trainer.errors import UserError
from trainer.torch_private import pytree

_CHECKED_CALLS = 100  # in the model's first calls, the ranks compare before each unit

Slot = tuple[nn.Module, str]  # where a parameter is, since FSDP puts other objects there in turn


class Lockstep:
    """The data may choose among a unit's parameters, but not among units.

    The ranks compare through the host, so this never waits for the device.
    """

    def __init__(self, model: nn.Module, units: dict[nn.Module, list[Slot]]) -> None:
        self._slots = [slot for slots in units.values() for slot in slots]
        self._gathered: dict[Slot, Tensor] = {}
        self._used: set[Slot] = set()
        self._calls = self._trace = 0
        # Otherwise each rank would reduce only the gradients that it has, and they would not match.
        fill: Any = getattr(model, "set_reduce_scatter_unused_params", None)
        self._fills = fill is not None
        if fill:
            fill(True)
        uncompiled = torch.compiler.disable
        for number, (unit, slots) in enumerate(units.items()):
            unit.register_forward_pre_hook(
                uncompiled(partial(self._enter, f"forward {number}")), prepend=True
            )
            unit.register_forward_pre_hook(uncompiled(partial(self._watch, slots)))
            unit.register_forward_hook(
                uncompiled(partial(self._await_backward, number)), prepend=True
            )
        model.register_forward_hook(uncompiled(self._leave))

    def settle_gradients(self) -> None:
        """As in one process, a parameter that no rank has used in this step has no gradient."""
        used = [slot in self._used for slot in self._slots]
        by_any, not_by_all = self._compare([*used, *(not each for each in used)]).view(2, -1)
        if not self._fills and (by_any & not_by_all).any():
            problem = f"the ranks use different parameters, which FSDP in torch {torch.__version__}"
            raise UserError(f"{problem} cannot handle; upgrade torch, or use train.parallel=ddp")
        for slot, is_used in zip(self._slots, by_any.tolist(), strict=True):
            if not is_used and slot in self._gathered:
                getattr(*slot).grad = None
        self._used.clear()

    def _enter(self, event: str, *_: Any) -> None:
        self._trace = zlib.crc32(event.encode(), self._trace)
        if self._calls < _CHECKED_CALLS:  # before FSDP gathers the unit, which would hang
            self._compare([])

    def _await_backward(self, number: int, _: nn.Module, __: Any, outputs: Any) -> None:
        """A unit whose output only some ranks use is gathered again by only those."""
        tensors = [t for t in pytree.tree_leaves(outputs) if getattr(t, "requires_grad", False)]
        if tensors and torch.is_grad_enabled():
            register_multi_grad_hook(tensors, partial(self._enter, f"back {number}"), mode="any")

    def _watch(self, slots: list[Slot], *_: Any) -> None:
        for slot in slots:
            parameter = getattr(*slot)
            if parameter.requires_grad and self._gathered.get(slot) is not parameter:
                self._gathered[slot] = parameter
                parameter.register_post_accumulate_grad_hook(partial(self._note, slot))

    def _note(self, slot: Slot, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._used.add(slot)

    def _leave(self, *_: Any) -> None:
        self._enter("end")
        self._calls += 1

    def _compare(self, flags: list[bool]) -> Tensor:
        """For each flag, whether any rank has it set."""
        values = torch.tensor([self._trace, -self._trace, *flags])
        dist.all_reduce(values, dist.ReduceOp.MAX)
        if values[0] != -values[1]:
            raise UserError(
                "the ranks use different blocks of the model, and FSDP would mix their weights; "
                "in train.blocks, name only modules that the loss of every batch depends on"
            )
        return values[2:]
