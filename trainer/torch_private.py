"""Every private part of torch that the trainer leans on, each with its reason.

`ema` stands alone, and so has such a module of its own.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree

# One call for a list of tensors. The public get_total_norm takes three times as long, which a
# small model's step would feel.
foreach_norm, foreach_copy_ = torch._foreach_norm, torch._foreach_copy_

# torch has no public way to walk nested containers.
pytree = _pytree

# The only base that all batch norms share, timm's among them.
BatchNorm = _BatchNorm


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The module's own dict: quick enough to read at each step, and it can undo an assignment."""
    return module._buffers


def copy_module_versions(source: Mapping[str, Any], target: Any) -> None:
    """Some modules load differently without the versions that a state dict carries."""
    if hasattr(source, "_metadata"):
        target._metadata = source._metadata
