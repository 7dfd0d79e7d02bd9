"""Reading and writing a safetensors file: a JSON header, and then each tensor's bytes.

That library writes only tensors that are all in memory at once, and does not tell where one lies.
"""

import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ema.checkpoints import names
from ema.checkpoints.base import LazyCheckpoint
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
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


class SafetensorsFile(LazyCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self.weights, self.metadata = _read_header(path)
        except KeyError as error:
            raise ValueError(f"{path} has an entry or a type that is unknown: {error}") from None
        except (ValueError, TypeError, AttributeError, RuntimeError):
            raise ValueError(cut_short(path)) from None
        self.step = names.step_in(self.metadata)
        self.epoch = names.as_count(self.metadata.get("epoch"))

    def write_like(self, path: Path) -> AbstractContextManager[OutputTensors]:
        likes = {name: tensor.like for name, tensor in self.weights.items()}
        return write(likes, self.metadata, path)


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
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
        header[name] = {"dtype": _CODES[like.dtype], "shape": like.shape}
        header[name]["data_offsets"] = start, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return nullcontext(SafetensorsFile(path).weights)


def _read_header(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, _MAX_HEADER)))
    metadata, size = dict(entries.pop("__metadata__", None) or {}), 8 + length
    tensors: dict[str, LazyTensor] = {}
    for name, entry in entries.items():
        like = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="meta")
        start, end = entry["data_offsets"]
        if start < 0 or end - start != like.nbytes:
            raise ValueError(f"{name} has the wrong size")
        tensors[name] = FileTensor(path, like, 8 + length + start)
        size += like.nbytes
    if size != path.stat().st_size:
        raise ValueError("the file has the wrong size")
    return tensors, metadata
