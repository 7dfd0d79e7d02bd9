"""Dropping what was computed from a model's weights, when other weights take their place."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def changing_weights(model: nn.Module | None) -> Iterator[None]:
    """Around a write to the weights.

    A module that caches in eval mode, as timm's LeViT does, must drop its cache when it goes back
    to training. So such modules are in training mode for the write, then in their own again.
    """
    modules = [] if model is None else list(model.modules())
    modes = [module.training for module in modules]
    caching = [m for m in modules if not m.training and type(m).train is not nn.Module.train]
    try:
        for module in caching:
            if not module.training:
                module.train()
        yield
    finally:
        for module, training in zip(modules, modes, strict=True) if caching else ():
            if module.training != training:
                module.train(training)
                module.training = training
        torch.clear_autocast_cache()
