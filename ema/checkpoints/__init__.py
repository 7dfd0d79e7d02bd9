"""Reading and writing checkpoints, whatever saved them.

`ema.read_checkpoint` and `ema.average_checkpoints` are the documented ways in. The names here are
for a program that gives `average_checkpoints` a reader of its own, or words its errors itself.
"""

from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.distributed import DistributedFolder
from ema.checkpoints.errors import ArgumentError, UndecidedError
from ema.checkpoints.memory import MemoryCheckpoint
from ema.checkpoints.reader import open_checkpoint

__all__ = [
    "ArgumentError",
    "DistributedFolder",
    "LazyCheckpoint",
    "MemoryCheckpoint",
    "UndecidedError",
    "open_checkpoint",
]
