"""Undoing what a step that is skipped did to the buffers."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from trainer.torch_private import buffer_table, foreach_copy_


class BufferGuard:
    """A non-finite forward pass would stay in BatchNorm's statistics for good."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = list(filter(None, map(buffer_table, model.modules())))
        self._layout: list[Any] = []
        self._slots: list[tuple[dict[str, Any], str, Tensor]] = []
        self._copies: list[Tensor] = []
        self._by_type: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}

    def save(self) -> None:
        """One call for each type of buffer, into copies that are kept."""
        slots = [
            (table, key, buffer)
            for table in self._tables
            for key, buffer in table.items()
            if buffer is not None and not isinstance(buffer, nn.UninitializedBuffer)
        ]
        layout = [(id(buffer), buffer.shape, buffer.dtype) for _, _, buffer in slots]
        self._slots = slots  # holds the buffers, so that their ids stay theirs
        if layout != self._layout:
            self._allocate(layout)
        with torch.no_grad():
            for copies, buffers in self._by_type.values():
                foreach_copy_(copies, buffers)

    def restore(self) -> None:
        for (table, key, buffer), copy in zip(self._slots, self._copies, strict=True):
            buffer.data, table[key] = copy.clone(), buffer

    def _allocate(self, layout: list[Any]) -> None:
        self._layout, self._by_type = layout, defaultdict(lambda: ([], []))
        self._copies = [torch.empty_like(buffer.data) for _, _, buffer in self._slots]
        for (_, _, buffer), copy in zip(self._slots, self._copies, strict=True):
            copies, buffers = self._by_type[buffer.device, buffer.dtype]
            copies.append(copy)
            buffers.append(buffer)
