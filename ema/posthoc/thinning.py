"""Keeping a bounded number of snapshots, evenly spread over a run whose length is not known."""

import errno
import shutil
from collections.abc import Sequence
from pathlib import Path

_SHARE_OF_THE_DISK = 0.5  # the run's checkpoints need room too


def spacing(step: int, every: int, limit: int) -> int:
    """It doubles whenever the snapshots would outgrow `limit`.

    >>> [spacing(step, every=10, limit=5) for step in (50, 51, 100, 101)]
    [10, 20, 20, 40]
    """
    while step > limit * every:
        every *= 2
    return every


def surplus(steps: Sequence[int], limit: int) -> list[int]:
    """Those to delete: each time the one that leaves the smallest gap, and never the newest.

    >>> surplus([10, 20, 30, 40, 60, 80], limit=4)
    [30, 10]
    """
    kept, deleted = [0, *steps], []
    while len(kept) - 1 > limit:
        place = min(reversed(range(1, len(kept) - 1)), key=lambda n: kept[n + 1] - kept[n - 1])
        deleted.append(kept.pop(place))
    return deleted


def fitting(limit: int, folder: Path, snapshot_bytes: int) -> int:
    """The most snapshots that the disk has room for, up to `limit`.

    The first and the newest weights take as much as one, and each is written before one goes.
    """
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    own = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    room = (shutil.disk_usage(existing).free + own) / max(snapshot_bytes, 1)
    if room < 4:
        needed = f"{4 * snapshot_bytes / 1e6:,.1f} MB"
        raise OSError(errno.ENOSPC, f"snapshots need {needed} of disk; free some, or move {folder}")
    return min(limit, max(2, int(room * _SHARE_OF_THE_DISK) - 2))
