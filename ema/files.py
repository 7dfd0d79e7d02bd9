"""Writing files so that a crash leaves the old version or the new one, never a part."""

import os
import platform
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

__all__ = ["atomic_write", "save_tensors"]

# In a scratch folder. The owner's file names its host, and is written only once the lock is held.
_LOCK, _OWNER, _CONTENT = "lock", "ema-scratch-owner", "content"
_DAY = 24 * 60 * 60


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write a file completely or not at all.

    Args:
        path: the file to create or replace, in a folder that exists.

    Yields:
        A path beside it to write to, which becomes `path` if the `with` ends without an exception,
        and is otherwise deleted. It gets the permissions of any new file in that folder.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "notes.txt")
        ...     with atomic_write(path) as partial:
        ...         _ = partial.write_text("done")
        ...         path.exists()
        ...     path.read_text()
        False
        'done'
    """
    # Ours, because libraries for this hand out an open file, and safetensors needs a path.
    partial = path.with_name(f".{path.name}.partial")
    try:
        mode = _mode_of_new_file(partial)
        yield partial
        _finish(partial, mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_output(path: Path, move: Callable[[Path, Path], object] = os.replace) -> Iterator[Path]:
    """`atomic_write` for a command's output, which may be a folder, and gets its parents made.

    The path that it yields has the same name, in a hidden folder that no other process shares.
    `move` puts the finished output in its place.
    """
    with scratch_beside(path) as scratch:
        partial = scratch / path.name
        mode = _mode_of_new_file(partial)
        yield partial
        for file in filter(Path.is_file, scratch.rglob("*")):
            _finish(file, mode)
        move(partial, path)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """An empty, hidden folder on the same disk as `path`, which is removed afterwards.

    So are the parents that had to be made, if they are still empty. What a killed process left
    there is removed first.
    """
    with ExitStack() as stack:
        for parent in reversed(path.parents):
            if not parent.exists():
                parent.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, parent)
        for other in path.parent.glob(".*.partial"):
            if _is_abandoned(other):
                _remove_scratch(other)
        folder = Path(mkdtemp(".partial", ".", path.parent)).absolute()
        stack.callback(_remove_scratch, folder)
        # Where the file system has no locks, the folder gets no owner, and so is left alone.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(folder / _LOCK, timeout=0))
            (folder / _OWNER).write_text(platform.node())
        (folder / _CONTENT).mkdir()
        yield folder / _CONTENT


def _is_abandoned(folder: Path) -> bool:
    """Whether it is a scratch folder whose process has ended, which frees the lock."""
    try:
        # Some clusters' locks hold only within one host.
        if (folder / _OWNER).read_text() != platform.node() and _changed_within(folder, _DAY):
            return False
        with FileLock(folder / _LOCK, timeout=0):
            return not folder.is_symlink()
    except (OSError, NotImplementedError):  # it is locked, or is not ours
        return False


def _changed_within(folder: Path, seconds: float) -> bool:
    return any(time.time() - path.lstat().st_mtime < seconds for path in folder.rglob("*"))


def _remove_scratch(folder: Path) -> None:
    # The owner's file outlasts the content, in case this process is killed too.
    shutil.rmtree(folder / _CONTENT, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _finish(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != mode:  # safetensors makes its files private
        path.chmod(mode)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _mode_of_new_file(path: Path) -> int:
    """Found by making one, because reading the umask means setting it, for all threads."""
    path.unlink(missing_ok=True)
    path.touch()
    mode = stat.S_IMODE(path.stat().st_mode)
    path.unlink()
    return mode


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    """Write tensors to a safetensors file, completely or not at all.

    That format refuses shared memory, so a tied weight is written under each name.

    Args:
        path: the file to create or replace.
        tensors: the tensors by name, on any device.
        metadata: strings for the file's header.

    Raises:
        OSError: if the file cannot be written.

    Example:
        >>> import pathlib, tempfile, safetensors.torch, torch
        >>> tied = torch.ones(2)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "model.safetensors")
        ...     save_tensors(path, {"embed": tied, "head": tied}, {"step": "100"})
        ...     sorted(safetensors.torch.load_file(path))
        ['embed', 'head']
    """
    separate = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    end = 0  # of the memory so far; views that only lie side by side need no copy
    for name, tensor in sorted(separate.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end:
            separate[name] = tensor.clone()
        end = max(end, tensor.data_ptr() + tensor.nbytes)
    with atomic_write(path) as partial:
        try:
            save_file(separate, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
