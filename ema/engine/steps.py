"""Hearing of an optimizer's real steps."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle


def after_real_step(optimizer: Optimizer, action: Callable[[], None]) -> RemovableHandle:
    """Run `action` once after each step that changes the weights."""

    @torch.compiler.disable
    def hook(stepped: Optimizer, *_: Any) -> None:
        # GradScaler calls a fused optimizer even on overflow and tells it to do nothing.
        overflow = getattr(stepped, "found_inf", None)
        if not (overflow is not None and overflow) and _depth(stepped) <= 1:
            action()

    return optimizer.register_step_post_hook(hook)


def _depth(optimizer: Optimizer) -> int:
    """How many of torch's step wrappers are running: a subclass's `super().step()` runs the hooks
    a second time. The stack is read because a counter would go wrong after an exception."""
    depth, frame = 0, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            depth += frame.f_locals.get("self") is optimizer
    return depth
