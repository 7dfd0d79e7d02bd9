"""Hearing of an optimizer's real steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ema import torch_private


def after_real_step(optimizer: Optimizer, action: Callable[[], None]) -> RemovableHandle:
    """Run `action` once after each step that changes the weights."""

    @torch.compiler.disable
    def hook(stepped: Optimizer, *_: Any) -> None:
        if torch_private.is_real_step(stepped):
            action()

    return optimizer.register_step_post_hook(hook)
