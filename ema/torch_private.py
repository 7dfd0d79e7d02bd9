"""Every private part of torch that `ema` leans on, each with its reason.

When a new torch breaks the library, look here first.
"""

import inspect
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from operator import attrgetter, itemgetter
from types import FrameType
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils import _python_dispatch, _pytree

# One call for a whole list of tensors, as in torch's own optimizers.
foreach_copy_, foreach_lerp_ = torch._foreach_copy_, torch._foreach_lerp_

# torch has no public way to walk nested containers, and libraries register theirs here.
pytree = _pytree

# torch documents these for extensions, but has given them no public names.
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_torch_function = torch._C.DisableTorchFunctionSubclass

# `torch.compiler.disable` imports the compiler at once, which would double our import time.
never_compiled = torch._disable_dynamo
frame_not_compiled = torch._disable_dynamo(recursive=False)  # but what it calls is

# Python's, not torch's. The public, compiled one insists on importing each class that it names.
PythonPickler = pickle._Pickler

# Autograd's count of writes to a tensor, the only trace that an in-place change leaves.
version = attrgetter("_version")

# The attributes under which torch.compile and activation checkpointing keep the real module.
WRAPPED_MODULE = ("_orig_mod", "_checkpoint_wrapped_module")

_HOOK_TABLES = itemgetter(
    *(name for name in vars(nn.Module()) if "_hooks" in name), "_non_persistent_buffers_set"
)
_VERSION_OFFSETS = cycle(range(1 << 20, 1 << 31, 1 << 20))  # the counts have 32 bits


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The module's own dicts of parameters, buffers and children.

    Watching them is far quicker than `parameters()`, and writing them undoes an assignment.
    """
    return module._parameters, module._buffers, module._modules


def set_tables(module: nn.Module, parameters: Any, buffers: Any, children: Any) -> None:
    """Give it other tables for a while, so that its own stay as they are."""
    vars(module).update(_parameters=parameters, _buffers=buffers, _modules=children)


def hook_tables(module: nn.Module) -> tuple[Any, ...]:
    """Hooks can be registered but not listed. This also has the names of unsaved buffers."""
    return _HOOK_TABLES(vars(module))


def written_arguments(operator: Any, given: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    """The arguments that an operator writes to, which only its schema tells."""
    declared = operator._schema.arguments if hasattr(operator, "_schema") else []
    return [
        given[index] if index < len(given) else named.get(argument.name)
        for index, argument in enumerate(declared)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """The public way, `state_dict()`, runs hooks that may rename or copy."""
    return buffer not in module._non_persistent_buffers_set


def local_shard(dtensor: Any) -> Tensor:
    """`to_local()` goes through autograd, which an update has no use for."""
    return dtensor._local_tensor


def with_local_shard(dtensor: Any, shard: Tensor) -> Tensor:
    """`from_local` would move the shard to the mesh's device, and so undo an offload."""
    return type(dtensor)(shard, dtensor._spec, requires_grad=False)


def is_fsdp1(tensor: Tensor) -> bool:
    """Given only a parameter, these marks are all that tells of FSDP1."""
    return hasattr(tensor, "_is_flat_param") or hasattr(tensor, "_fsdp_flattened")


def is_in_fsdp_forward(unit: Any) -> bool:
    """FSDP2 would then not let go of the weights that it has gathered."""
    return unit._get_fsdp_state()._training_state.name == "FORWARD"


def finish_fsdp_prefetch(unit: Any) -> None:
    """`reshard()` leaves a gather that no call has used, and the next call would take it."""
    state = unit._get_fsdp_state()
    several = hasattr(state, "_fsdp_param_groups")  # torch 2.9 has at most one
    for group in state._fsdp_param_groups if several else filter(None, [state._fsdp_param_group]):
        group.wait_for_unshard()


def start_fsdp(unit: Any) -> None:
    """FSDP2 takes the first unit that is called for the root, and adds its hooks only then."""
    if unit._get_fsdp_state()._is_root is None:
        inside = (each for each in unit.modules() if hasattr(each, "_get_fsdp_state"))
        if all(each._get_fsdp_state()._is_root is None for each in inside):
            unit._get_fsdp_state()._lazy_init()


def shift_versions(tensors: tuple[Tensor, ...]) -> None:
    """Gives the tensors counts that they have at no other time.

    One more would not do: the next optimizer step, or the next swap, would reach the same count.
    """
    offset = next(_VERSION_OFFSETS)
    shifted = tuple(version(tensor) ^ offset for tensor in tensors)
    torch._C._autograd._unsafe_set_version_counter(tensors, shifted)


@contextmanager
def unique_versions(tensors: Iterable[Tensor]) -> Iterator[None]:
    """`shift_versions` for the length of a `with`."""
    listed = tuple(tensors)
    before = tuple(map(version, listed))
    shift_versions(listed)
    try:
        yield
    finally:
        torch._C._autograd._unsafe_set_version_counter(listed, before)


@contextmanager
def empty_parametrization_cache() -> Iterator[None]:
    """`parametrize.cached()` has no way to forget what it computed from other weights."""
    outer, parametrize._cache = parametrize._cache, {}
    try:
        yield
    finally:
        parametrize._cache = outer


def state_dict_hooks(optimizer: Optimizer) -> list[Any]:
    """Hooks can be registered but not listed."""
    return list(optimizer._optimizer_state_dict_post_hooks.values())


def is_real_step(optimizer: Optimizer, outer: Optimizer) -> bool:
    """For a step hook of `outer`, or of an optimizer in it: whether this ends a training step.

    GradScaler calls a fused optimizer even on overflow, and sets `found_inf` to tell it to do
    nothing. A subclass's `super().step()` runs the hooks a second time; that is seen on the stack,
    because a counter would go wrong after an exception. So is the step with which the distributed
    state dicts make an optimizer create its slots.
    """
    if (overflow := getattr(optimizer, "found_inf", None)) is not None and overflow:
        return False
    depth = 0
    for frame in _callers():
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            stepping = frame.f_locals.get("self")
            depth += stepping is optimizer or stepping is outer
        elif _is_distributed(frame, "_init_optim_state"):
            return False
    return depth <= 1


def state_dict_purpose() -> Literal["plain", "distributed", "template"]:
    """For a state dict hook: who is asking, which only the stack tells.

    `get_optimizer_state_dict` drops all but the slots and the groups. `set_optimizer_state_dict`
    asks for a template, and keeps whatever the saved state lacks. When they flatten a state they
    repeat a group for each parameter, and cannot read back additions, so that counts as plain.
    """
    purpose: Literal["plain", "distributed"] = "plain"
    for frame in _callers():
        if _is_distributed(frame, "_get_optim_state_dict"):
            if frame.f_locals["info"].flatten_optimizer_state_dict:
                return "plain"
            purpose = "distributed"
        elif _is_distributed(frame, "_load_optim_state_dict"):
            return "template"
    return purpose


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _is_distributed(frame: FrameType, function: str) -> bool:
    return (
        frame.f_code.co_name == function
        and frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
    )


def pickled_globals(file: Any) -> set[str]:
    """The classes and functions in a file's next pickle. The public way reads only zip files."""
    return torch._weights_only_unpickler.get_globals_in_pkl(file)


def has_hooks(optimizer: Any) -> bool:
    """Whether `Optimizer.__init__` has run, which wrappers that subclass it leave out."""
    return isinstance(optimizer, Optimizer) and "_optimizer_state_dict_post_hooks" in vars(
        optimizer
    )
