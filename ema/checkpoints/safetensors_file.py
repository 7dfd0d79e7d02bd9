"""Reading and writing a safetensors file: a JSON header, and then each tensor's bytes.

That library writes only tensors that are all in memory at once, and does not tell where one lies.
"""

import json
import math
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ema.checkpoints import lora, names
from ema.checkpoints.base import LazyCheckpoint, Resized
from ema.checkpoints.errors import cut_short
from ema.checkpoints.lazy import FileTensor, LazyTensor, OutputTensors

_MAX_HEADER = 100_000_000  # the format's own limit
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_SIX_BITS = ("F6_E2M3", "F6_E3M2")  # torch has no such types, so these are read as bytes


class SafetensorsFile(LazyCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.weights, self.metadata, end = read_header(path)
        if end != path.stat().st_size:
            raise ValueError(cut_short(path))
        self.step = names.step_in(self.metadata)
        self.epoch = names.as_count(self.metadata.get("epoch"))

    def write_like(self, path: Path, resized: Resized) -> AbstractContextManager[OutputTensors]:
        if resized:
            likes = {name: resized.get(name, tensor.like) for name, tensor in self.weights.items()}
            return write(likes, lora.updated_header(self.metadata, resized), path)
        with self.path.open("rb") as file:
            length = file.read(8)
            path.write_bytes(length + file.read(int.from_bytes(length, "little")))
        os.truncate(path, self.path.stat().st_size)
        return nullcontext(SafetensorsFile(path).weights)


def is_safetensors(path: Path, offset: int = 0) -> bool:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(9)[8:] == b"{"


def write(
    likes: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path
) -> AbstractContextManager[OutputTensors]:
    """Makes a file with space for tensors like these."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in sorted(likes, key=lambda name: -likes[name].element_size()):  # keeps each aligned
        like = likes[name]
        if like.dtype not in _CODES:
            raise ValueError(f"{name} is {like.dtype}, which safetensors cannot hold; write a .pt")
        start, end = end, end + like.nbytes
        shape = list(like.shape)
        if like.dtype == torch.float4_e2m1fn_x2:
            shape[-1] *= 2
        header[name] = {"dtype": _CODES[like.dtype], "shape": shape}
        header[name]["data_offsets"] = start, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return nullcontext(SafetensorsFile(path).weights)


def read_header(path: Path, offset: int = 0) -> tuple[dict[str, LazyTensor], dict[str, str], int]:
    """The tensors, the metadata, and where the data ends. The header starts at `offset`."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(min(length, _MAX_HEADER)))
        metadata, data = dict(entries.pop("__metadata__", None) or {}), offset + 8 + length
        tensors = {name: _tensor(path, data, entry) for name, entry in entries.items()}
    except KeyError as error:
        raise ValueError(f"{path} has an entry or a type that is unknown: {error}") from None
    except (ValueError, TypeError, AttributeError, RuntimeError):
        raise ValueError(cut_short(path)) from None
    return tensors, metadata, data + sum(tensor.like.nbytes for tensor in tensors.values())


def _tensor(path: Path, data: int, entry: Any) -> LazyTensor:
    code, shape = entry["dtype"], entry["shape"]
    if code == "F4" or code in _SIX_BITS:  # the header counts numbers, and torch counts bytes
        *outer, last = shape
        bits = last * (4 if code == "F4" else 6)
        shape = [*outer, bits // 8] if bits % 8 == 0 else [1, math.prod(outer) * bits // 8]
    dtype = torch.uint8 if code in _SIX_BITS else _TYPES[code]
    like = torch.empty(shape, dtype=dtype, device="meta")
    start, end = entry["data_offsets"]
    if start < 0 or end - start != like.nbytes:
        raise ValueError("a tensor has the wrong size")
    return FileTensor(path, like, data + start)
