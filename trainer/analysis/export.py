"""Writing weights to a file that plain PyTorch opens."""

from pathlib import Path
from typing import Any

import torch

from ema.files import save_tensors
from trainer.errors import UserError
from trainer.store.checkpoints import save_file


def write(state: dict[str, Any], path: Path, dtype: str | None, metadata: dict[str, str]) -> None:
    if dtype:
        state = {key: _cast(key, value, dtype) for key, value in state.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".safetensors":
        save_file(state, path)
    elif others := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise UserError(f"{others[0]} is no tensor, which safetensors cannot hold; use a .pt file")
    else:
        save_tensors(path, state, {"format": "pt", **metadata})


def _cast(key: str, value: Any, dtype: str) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    cast = value.to(getattr(torch, dtype))
    if (cast.isinf() & value.isfinite()).any():
        raise UserError(f"{key} overflows in {dtype}; use --dtype bfloat16")
    return cast
