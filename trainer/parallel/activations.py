"""Activation checkpointing: the backward pass computes each block again, to save memory."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.errors import UserError
from trainer.parallel import blocks
from trainer.torch_private import buffer_table, pytree


def checkpoint_blocks(model: nn.Module, globs: list[str] | None) -> None:
    """No module is wrapped, so the weights keep their names."""
    # transformers has a way of its own, which also turns its cache off.
    older = getattr(model, "gradient_checkpointing_enable", None)
    own: Any = getattr(model, "activation_checkpointing_enable", older)
    if own and getattr(model, "supports_gradient_checkpointing", False) and globs is None:
        own({"use_reentrant": False})
        return
    if not (found := blocks.find(model, globs, least=0)):
        problem = "train.activation_checkpointing has no blocks to recompute in this model"
        raise UserError(f"{problem}; name them in train.blocks")
    for block in found:
        block.forward = partial(_checkpointed, block, block.forward)


def _checkpointed(block: nn.Module, forward: Any, /, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    # torch replays dropout on the devices of the positional tensors, so it is given all of them.
    tensors = [leaf for leaf in pytree.tree_leaves((inputs, options)) if torch.is_tensor(leaf)]

    def compute(*_: Any) -> Any:
        return forward(*inputs, **options)

    if next(block.buffers(), None) is not None:
        return _with_buffers(block, compute, tensors)
    return checkpoint(compute, *tensors, use_reentrant=False)


@torch.compiler.disable  # torch.compile does not support this context_fn
def _with_buffers(block: nn.Module, compute: Any, tensors: list[Any]) -> Any:
    contexts = nullcontext(), _EarlierBuffers(block)
    return checkpoint(compute, *tensors, use_reentrant=False, context_fn=lambda: contexts)


class _EarlierBuffers(AbstractContextManager[None]):
    """Gives the second pass what the first one saw, or BatchNorm would count its batch twice."""

    def __init__(self, block: nn.Module) -> None:
        self._tables = [table for module in block.modules() if (table := buffer_table(module))]
        self._earlier = list(map(_cloned, self._tables))

    def __enter__(self) -> None:
        self._present = list(map(dict, self._tables))
        self._put(list(map(_cloned, self._earlier)))  # cloned, since retain_graph enters again

    def __exit__(self, *_: object) -> None:
        self._put(self._present)

    def _put(self, contents: list[dict[str, Any]]) -> None:
        for table, content in zip(self._tables, contents, strict=True):
            table.update(content)


def _cloned(table: dict[str, Any]) -> dict[str, Any]:
    return {key: None if value is None else value.clone() for key, value in table.items()}
