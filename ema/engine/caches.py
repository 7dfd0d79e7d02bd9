"""Dropping what was computed from a model's weights, when other weights take their place."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from ema import torch_private


@contextmanager
def changing_weights(model: nn.Module | None) -> Iterator[None]:
    """Around a write to the weights, or a copy of them that will be written back.

    A module that caches in eval mode, as timm's LeViT does, must drop its cache when it goes back
    to training. So such modules are in training mode for the write, then in their own again.
    """
    every = [] if model is None else model.modules()
    modes = {module: module.training for module in every if hasattr(module, "training")}
    caching = [m for m in modes if not m.training and may_cache(m)]
    trainable = {p: p.requires_grad for module in caching for p in module.parameters()}
    try:
        for module in caching:
            if not module.training:
                set_mode(module, True)
        yield
    finally:
        for module, training in modes.items():
            if module.training != training:
                set_mode(module, training)
                module.training = training
        for parameter, required in trainable.items():  # some train() freeze or unfreeze layers
            if parameter.requires_grad != required:
                parameter.requires_grad_(required)
        torch.clear_autocast_cache()


def may_cache(module: nn.Module) -> bool:
    """It has a `train()` of its own, and weights or layers. A view has neither."""
    return type(module).train is not nn.Module.train and any(torch_private.tables(module))


def set_mode(module: nn.Module, training: bool) -> None:
    with suppress(Exception):  # a frozen teacher may refuse, and then caches for good anyway
        module.train(training)
