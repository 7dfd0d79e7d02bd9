"""A safetensors file. That library writes only tensors that are all in memory at once."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ema.checkpoints import names
from ema.checkpoints.lazy import InFile, Room, Saved, Stored, as_count, cut_short

_MAX_HEADER = 100_000_000  # the format's own limit
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


def read(path: Path) -> Saved:
    try:
        tensors, metadata = _header(path)
    except KeyError as error:
        raise ValueError(f"{path} has an entry or a type that we do not know: {error}") from None
    except (ValueError, TypeError, AttributeError, RuntimeError):
        raise ValueError(cut_short(path)) from None
    likes = {name: tensor.like for name, tensor in tensors.items()}
    step, epoch = names.step_in(metadata), as_count(metadata.get("epoch"))
    return Saved(path, tensors, partial(lay_out, likes, metadata), step=step, epoch=epoch)


@contextmanager
def lay_out(likes: Mapping[str, Tensor], metadata: Mapping[str, str], path: Path) -> Iterator[Room]:
    """Write a file with room for tensors like these."""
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
    yield _header(path)[0]


def _header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(min(length, _MAX_HEADER)))
    metadata, size = dict(entries.pop("__metadata__", None) or {}), 8 + length
    tensors: dict[str, Stored] = {}
    for name, entry in entries.items():
        like = torch.empty(entry["shape"], dtype=_TYPES[entry["dtype"]], device="meta")
        start, end = entry["data_offsets"]
        if start < 0 or end - start != like.nbytes:
            raise ValueError
        tensors[name], size = InFile(path, like, 8 + length + start), size + like.nbytes
    if size != path.stat().st_size:
        raise ValueError
    return tensors, metadata
