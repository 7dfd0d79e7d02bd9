"""A model's names as they would be without DDP, torch.compile or checkpointing wrappers."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ema import deepspeed_private, sharding, torch_private

_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _wraps(module: nn.Module, key: str) -> bool:
    if key == "module":
        return isinstance(module, _REPLICATORS) or deepspeed_private.is_engine(module)
    return key in torch_private.WRAPPED_MODULE


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DDP, DataParallel, DeepSpeed and torch.compile wrappers."""
    for key, child in model.named_children():
        if _wraps(model, key):
            return unwrap(child)
    return model


def walk(module: nn.Module, path: str = "", name: str = "") -> Iterator[tuple[str, str, nn.Module]]:
    """Each module with its real prefix, and its prefix as it would be without wrappers."""
    yield path, name, module
    _, _, children = torch_private.tables(module)
    for key, child in children.items():
        if child is not None:
            yield from walk(
                child, f"{path}{key}.", name if _wraps(module, key) else f"{name}{key}."
            )


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in torch_private.WRAPPED_MODULE)


def plain_state(model: nn.Module) -> dict[str, Any]:
    """The model's state dict, of its own tensor objects, under the unwrapped names."""
    sharding.reshard(model)
    prefixes = {path: name for path, name, _ in walk(model)}
    state = {}
    for key, value in model.state_dict(keep_vars=True).items():
        path = key[: key.rfind(".") + 1]
        state[prefixes.get(path, path) + key[len(path) :]] = value
    return state


def unwrapped_state_dict(source: nn.Module | Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's state dict, or a saved one, under the names that averages use.

    These are the names without the prefixes of torch.compile, activation checkpointing and DDP. A
    saved state keeps DDP's `module.`, which could as well be the name of a submodule.

    Args:
        source: a module, wrapped or not, or a state dict.

    Returns:
        A dict whose tensors share their memory with `source`.

    Example:
        >>> import torch, ema
        >>> list(ema.unwrapped_state_dict(torch.nn.DataParallel(torch.nn.Linear(2, 1))))
        ['weight', 'bias']
        >>> list(ema.unwrapped_state_dict({"_orig_mod.weight": torch.ones(1)}))
        ['weight']
    """
    if isinstance(source, nn.Module):
        return {
            k: v.detach() if isinstance(v, Tensor) else v for k, v in plain_state(source).items()
        }
    return {clean_name(name): value for name, value in source.items()}
