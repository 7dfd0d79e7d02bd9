"""Which tensors can be averaged. Live averages and sums of checkpoints both ask here.

The others follow the live model, or come from the last checkpoint. A checkpoint has no modules to
inspect, so the rules go by types and by the names that torch gives to these tensors.
"""

import re
from collections.abc import Container

import torch
from torch import Tensor

_COUNTER = re.compile(r"(.*[./])?(num_batches_tracked|n_averaged|num_updates|global_steps?)")
_EXTRA_STATE = re.compile(r"(^|[./])_extra_state($|[./])")
_MASK_OR_INDEX = re.compile(r"(mask|index|indices|idx|_ids)[^.]*$")


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_derived(name: str, names: Container[str]) -> bool:
    """Whether it is a vector of spectral norm, a pruning mask, a quantizer's setting, or a
    module's extra state.

    An average of these means nothing. `names` are those of all the model's tensors.

    >>> names = ["fc.weight_orig", "fc.weight_u", "fc.pos_bias_u"]
    >>> [is_derived(name, names) for name in names]
    [False, True, False]
    """
    if is_extra_state(name):
        return True
    if name.endswith(("._u", "._v")):  # parametrizations.spectral_norm
        return "parametrizations." in name
    if name.endswith(("_u", "_v", "_mask")):  # the older spectral_norm, and pruning
        weight = name.rpartition("_")[0]
        return f"{weight}_orig" in names or f"{weight}_orig_orig" in names  # if it has both
    return _is_of_quantizer(name, names)


def is_extra_state(name: str) -> bool:
    """Whether it is, or lies in, what a module's `get_extra_state` gave."""
    return bool(_EXTRA_STATE.search(name))


def is_counter(name: str, tensor: Tensor) -> bool:
    """Only a file needs this test: casting a whole state dict turns its counters into floats."""
    return tensor.numel() == 1 and bool(_COUNTER.fullmatch(name))


def is_quantized(tensor: Tensor) -> bool:
    """Whether it has 8-bit floats, which in a file mean nothing without their scales."""
    return tensor.is_floating_point() and tensor.element_size() == 1


def may_be_quantized(name: str, tensor: Tensor) -> bool:
    """Whether a tensor that is no plain float may be weights, and not a count, index or mask."""
    if tensor.dtype in (torch.bool, torch.int64) or _MASK_OR_INDEX.search(name):
        return False
    return is_quantized(tensor) or tensor.dim() > 1 or name.endswith("weight")


def _is_of_quantizer(name: str, names: Container[str]) -> bool:
    module = name[: name.rfind(".") + 1]
    if f"{module}learning_enabled" in names:  # it trains its scale and zero point
        return name == f"{module}eps"
    if f"{module}fake_quant_enabled" in names or module.endswith("activation_post_process."):
        return True
    observer = [module + key for key in ("eps", "min_val", "max_val")]
    return name in observer and all(each in names for each in observer)
