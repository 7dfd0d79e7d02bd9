"""Copies that change both a tensor's device and its type.

The cast is done on the host, since a device may lack one of the types, as MPS lacks float64.
"""

import torch
from torch import Tensor


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`tensor.to(device, dtype)`."""
    return tensor.to(dtype).to(device) if tensor.is_cpu else tensor.to(device).to(dtype)


def copy_(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`."""
    if target.device != source.device and target.dtype != source.dtype:
        source = source.to(target.dtype) if source.is_cpu else source.to(target.device)
    return target.copy_(source)


def write(live: Tensor, value: Tensor) -> None:
    """`copy_`, also for an expanded tensor or one made in inference mode."""
    if live.layout != torch.strided:
        return
    for dim in range(live.dim()):
        if live.stride(dim) == 0 and live.size(dim) > 1:
            live, value = live.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
    with torch.inference_mode():
        copy_(live, value)
