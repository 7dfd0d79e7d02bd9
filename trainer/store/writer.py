"""Writing a distributed checkpoint with one tensor at a time in the host's memory.

torch's writer keeps the host's copy of every tensor until its file is closed. On CUDA it also pins
them, and the allocator never gives pinned memory back.
"""

from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor


def save(tensors: dict[str, Tensor], folder: Path, **options: Any) -> None:
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # writes each before the next
    planner = _OneAtATime(dedup_save_to_lowest_rank=True)
    dcp.save(tensors, storage_writer=writer, planner=planner, **options)


class _OneAtATime(dcp.DefaultSavePlanner):
    _written: Tensor | None = None

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Tensor:
        if self._written is not None:
            self._written.untyped_storage().resize_(0)
        self._written = object.detach().to("cpu", copy=True)
        return self._written
