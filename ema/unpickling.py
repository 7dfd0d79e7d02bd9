"""Loading a torch file whose objects we do not need, and must not run.

torch's `weights_only` loader does the work. Each class or function that it would refuse is replaced
by a stand-in that only keeps what it is given, and is saved again as the object that it stands for.
"""

import pickle
import struct
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path, PurePath
from types import ModuleType
from typing import IO, Any

import torch

from ema import torch_private

_NUMPY_CODES = {"f2": "e", "f4": "f", "f8": "d", "i4": "i", "i8": "q", "b1": "?"}
_OF_METADATA = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
)
_HARMLESS = {
    *(("torch.distributed.checkpoint.metadata", name) for name in _OF_METADATA),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("torch", "Size"),
    *(("torch", name) for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
}


class _PassesForDict(type):
    """The type of the stand-ins' classes, which compare equal to `dict` and to each other.

    torch sets items only on an object whose type equals `dict`, and the real class may have been a
    subclass of that. torch also calls only what equals an allowed class, and a stand-in for a
    nested class is made after the allowed ones were listed.
    """

    def __eq__(cls, other: object) -> bool:
        return isinstance(other, _PassesForDict) or other is dict

    __hash__ = type.__hash__
    found_by: tuple[Any, ...] = ()  # the arguments of `getattr`, for a nested class or a method


class StandIn(dict[Any, Any], metaclass=_PassesForDict):
    """An object that was not built, as a dict of its attributes, items and elements."""

    arguments: tuple[Any, ...]
    called: bool
    history: list[tuple[bytes, tuple[Any, ...]]]  # what the pickle did to it, by opcode
    __class__ = list  # type: ignore[assignment]  # torch appends only to lists
    __hash__ = object.__hash__  # type: ignore[assignment]  # it may be a key, as an enum is

    def __new__(cls, *arguments: Any) -> "StandIn":
        self = super().__new__(cls)
        self.arguments, self.called, self.history = arguments, False, []
        return self

    def __init__(self, *_: Any) -> None:
        self.called = True

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"

    def __setstate__(self, state: Any) -> None:
        self.history.append((pickle.BUILD, (state,)))
        self.update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.history.append((pickle.SETITEM, (key, value)))
        self.update({key: value})

    def append(self, element: Any) -> None:
        self.history.append((pickle.APPEND, (element,)))
        self.update({len(self): element})

    def extend(self, elements: Iterable[Any]) -> None:
        for element in elements:
            self.append(element)


class _Pickler(torch_private.PythonPickler):
    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        own: Any = self
        if id(value) in own.memo or not isinstance(value, _PassesForDict | StandIn):
            super().save(value, save_persistent_id)  # type: ignore[misc]
        elif isinstance(value, _PassesForDict) and value.found_by:
            own.save_reduce(getattr, value.found_by)
        elif isinstance(value, _PassesForDict):
            module, _, name = value.__name__.rpartition(".")
            own.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        else:
            self._apply(
                pickle.REDUCE if value.called else pickle.NEWOBJ, type(value), value.arguments
            )
            own.memoize(value)
            for opcode, operands in value.history:
                self._apply(opcode, *operands)

    def _apply(self, opcode: bytes, *operands: Any) -> None:
        for operand in operands:
            self.save(operand)
        self.write(opcode)  # type: ignore[attr-defined]


class _MetadataUnpickler(pickle.Unpickler):
    """torch's `weights_only` loader cannot read this pickle's protocol."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePath
        if (module, name) not in _HARMLESS:
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return super().find_class(module, name)


def load_metadata(path: Path) -> Any:
    """The `.metadata` of a distributed checkpoint."""
    with path.open("rb") as file:
        return _MetadataUnpickler(file).load()


def load(path: Path, mapping: Callable[..., Any] | None = None) -> Any:
    """The file's tensors and containers on the CPU, with a `StandIn` for any other object.

    With `mapping`, which is torch's `map_location`, the tensors are mapped and not read.
    """
    stand_ins = [(_stand_in(name), name) for name in _globals(path)]
    with torch.serialization.safe_globals([StandIn, *stand_ins]), path.open("rb") as file:
        if mapping:
            return torch.load(path, map_location=mapping, weights_only=True, mmap=True)
        return torch.load(file, map_location="cpu", weights_only=True)


def save(content: Any, file: IO[bytes]) -> None:
    """`torch.save` for what `load` returned."""
    module: Any = ModuleType("pickle")
    module.Pickler = _Pickler
    torch.save(content, file, pickle_module=module)


def _globals(path: Path) -> list[str]:
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # Before torch 1.6 a file was a row of pickles, of which the fourth has the content.
    with path.open("rb") as file:
        return [name for _ in range(4) for name in torch_private.pickled_globals(file)]


def _stand_in(name: str) -> Callable[..., Any]:
    if name == "builtins.getattr":  # gives a nested class or a method, which is then called
        return _attribute
    kind = _PassesForDict(name, (StandIn,), {})
    return (
        partial(_number, kind) if name.startswith("numpy.") and name.endswith(".scalar") else kind
    )


def _attribute(*arguments: Any) -> Any:
    return _PassesForDict("StandIn", (StandIn,), {"found_by": arguments})


def _number(kind: type, dtype: Any, data: bytes) -> Any:
    """A numpy scalar as Python's, because it may be the step or the decay."""
    code = _NUMPY_CODES.get(dtype.arguments[0]) if isinstance(dtype, StandIn) else None
    return struct.unpack(f"<{code}", data)[0] if code else kind(dtype, data)
