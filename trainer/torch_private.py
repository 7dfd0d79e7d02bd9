"""Every private part of torch that the trainer leans on, each with its reason.

`ema` stands alone, and so has such a module of its own.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils import _pytree

# One call for a list of tensors. The public get_total_norm takes three times as long, which a
# small model's step would feel.
foreach_norm, foreach_copy_ = torch._foreach_norm, torch._foreach_copy_

# torch has no public way to walk nested containers.
pytree = _pytree

# The only base that all batch norms share, timm's among them.
BatchNorm = _BatchNorm

# torch 2.9 has no public name for it.
set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What it is a view of, which no public name tells."""
    return tensor._base


def has_float32_state(module: nn.Module) -> bool:
    """Batch, instance and spectral norms compute with their buffers and weights in one type."""
    spectral = isinstance(module, nn.utils.parametrizations._SpectralNorm)
    return spectral or isinstance(module, _NormBase) or "weight_u" in module._buffers


def unsplit_classes(module: nn.Module) -> list[str]:
    """transformers' and diffusers' names for their blocks, which Accelerate shards by too."""
    return list(getattr(module, "_no_split_modules", None) or ())


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own dict: quick enough to read at each step, and it can undo an assignment."""
    return module._buffers


def copy_module_versions(source: Mapping[str, Any], target: Any) -> None:
    """Some modules load differently without the versions that a state dict carries."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata
