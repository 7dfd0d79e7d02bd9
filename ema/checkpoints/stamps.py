"""Noticing that a checkpoint changes while it is read, as those of a run in progress may."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ema.checkpoints.base import LazyCheckpoint, Stamp


def opened(reader: Callable[[Path], LazyCheckpoint], path: Path) -> LazyCheckpoint:
    """With the stamps that the files of its tensors had before their headers were read."""
    before = {file: _stamp(file) for file in _files(path)}
    checkpoint = reader(path)
    if not checkpoint.stamps:  # the reader may have opened it earlier
        holders = {checkpoint.get(name).path for name in checkpoint.keys()}  # noqa: SIM118
        files = (file for holder in holders for file in _files(holder))
        checkpoint.stamps = {file: stamp for file in files if (stamp := before.get(file))}
    return checkpoint


@contextmanager
def unchanged(checkpoints: Iterable[LazyCheckpoint]) -> Iterator[None]:
    """A change also explains whatever else went wrong inside the `with`."""
    try:
        yield
    finally:
        for checkpoint in checkpoints:
            for file, stamp in checkpoint.stamps.items():
                if _stamp(file) != stamp:
                    raise ValueError(
                        f"{file} was changed or removed while it was read; try again when its run "
                        "has ended, or on a copy"
                    )


def _files(path: Path) -> list[Path]:
    return list(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _stamp(file: Path) -> Stamp | None:
    with suppress(OSError):
        status = file.stat()
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns)
    return None
