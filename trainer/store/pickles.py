"""Reading a run's torch files without running their code."""

import pickle
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from ema import unpickling
from trainer.errors import UserError


def _numpy_globals() -> list[Any]:
    """What builds arrays and scalars of numbers, under the names of NumPy 1 and 2."""
    builders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    cores = ("numpy.core", "numpy._core")
    named = [(each, f"{core}.multiarray.{each.__name__}") for each in builders for core in cores]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"}]


def load(path: Path) -> Any:
    """The file's plain data, with a stand-in for any other object."""
    try:
        with torch.serialization.safe_globals(_numpy_globals()):
            return unpickling.load(path)
    except pickle.UnpicklingError:
        raise _refusal(path) from None


def load_to_resume(path: Path, own_state: Collection[str] | None = None) -> Any:
    """With the objects that the user's own code has saved under these keys, or under any."""
    try:
        content = load(path)
    except UserError:
        if own_state is not None and "task" not in own_state:
            raise
    else:
        parts = content if own_state is None else [content.get(key) for key in own_state]
        if not has_objects(parts):
            return content
    return torch.load(path, map_location="cpu", weights_only=False)


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError):
        raise UserError(f"{path} is missing or damaged") from None


def refuse_objects(content: Any, path: Path) -> None:
    if has_objects(content):
        raise _refusal(path)


def has_objects(value: Any) -> bool:
    if issubclass(type(value), unpickling.StandIn) or callable(value):
        return True
    if isinstance(value, Mapping):
        return any(map(has_objects, (*value.keys(), *value.values())))
    return isinstance(value, list | tuple | set) and any(map(has_objects, value))


def _refusal(path: Path) -> UserError:
    return UserError(
        f"{path} holds a pickled object, and reading that would run code; "
        "a module's get_extra_state must give only tensors, numbers, strings and their containers"
    )


class Reader(dcp.FileSystemReader):
    """torch's own would unpickle whatever `.metadata` holds."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        path = Path(self.path, ".metadata")
        with suppress(pickle.UnpicklingError):
            metadata = unpickling.load_metadata(path)
            # torch unpickles any entry that is no tensor, and we write none.
            entries = metadata.state_dict_metadata.values()
            if all(isinstance(entry, dcp.TensorStorageMetadata) for entry in entries):
                return metadata
        raise UserError(f"{path} is damaged, or would run code; restore it")
