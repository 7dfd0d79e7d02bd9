"""Cutting tensors into chunks of a size that suits their device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

CHUNK = 1 << 20  # elements that stay in a CPU's cache
DEVICE_CHUNK = 1 << 24  # an accelerator pays for each call


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def chunk_size(device: torch.device) -> int:
    return CHUNK if is_host(device) else DEVICE_CHUNK


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def in_memory_order(*tensors: Tensor) -> list[Tensor]:
    """The tensors, permuted alike so that the first one's strides fall (channels_last, say)."""
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


def is_dense(tensor: Tensor) -> bool:
    return in_memory_order(tensor)[0].is_contiguous()


def chunks(size: int, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Matching views, each of at most `size` elements, that together cover tensors of one shape."""
    views = in_memory_order(*tensors)
    if all(view.is_contiguous() for view in views):
        yield from zip(*(view.view(-1).split(size) for view in views), strict=True)
    elif (slices := size // views[0][0].numel()) > 0:
        yield from zip(*(view.split(slices) for view in views), strict=True)
    else:
        for parts in zip(*views, strict=True):
            yield from chunks(size, *parts)
