"""A model's blocks, such as a transformer's layers: what is sharded or recomputed as one."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial

from torch import nn

from trainer.errors import UserError, suggest
from trainer.torch_private import unsplit_classes

_LARGE = 1 << 20  # parameters; fewer are not worth a collective of their own

_Test = Callable[[str, nn.Module, nn.Module], bool]  # of a module's name, itself and its parent


def find(model: nn.Module, globs: list[str] | None, least: int = _LARGE) -> list[nn.Module]:
    """Those that the globs name, else those that the model declares, else the outermost ones.

    A member of a Sequential needs `least` parameters to be one.
    """
    if globs is not None:
        for glob in globs:
            if not any(_outermost(model, partial(_is_named, [glob]))):
                problem = f"train.blocks has {glob!r}, which matches no module that has weights"
                raise UserError(f"{problem} and is called; {suggest(glob, _likely(model))}")
        return list(_outermost(model, partial(_is_named, globs)))
    classes = {name for module in model.modules() for name in unsplit_classes(module)}
    declared = _outermost(model, lambda _, module, __: type(module).__name__ in classes)
    return list(declared) or list(_outermost(model, partial(_is_block, least)))


def _likely(model: nn.Module) -> list[str]:
    """Globs for the model's children, and for the members of its outermost lists."""
    names = {module: name for name, module in model.named_modules()}
    members = (names[block] for block in _outermost(model, partial(_is_block, 0)))
    children = [name for name, child in model.named_children() if _is_called(child)]
    return [*dict.fromkeys(re.sub(r"\.\d+$", ".*", name) for name in [*members, *children])]


def _outermost(parent: nn.Module, test: _Test, prefix: str = "") -> Iterator[nn.Module]:
    for name, child in parent.named_children():
        if _is_called(child) and test(prefix + name, child, parent):
            yield child
        else:
            yield from _outermost(child, test, f"{prefix}{name}.")


def _is_called(module: nn.Module) -> bool:
    """False for a container, and for a module that has nothing to shard."""
    computes = not isinstance(module, nn.ParameterList | nn.ParameterDict)
    computes &= type(module).forward is not nn.Module.forward
    return computes and next(module.parameters(), None) is not None


def _is_named(globs: list[str], name: str, *_: nn.Module) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _is_block(least: int, name: str, module: nn.Module, parent: nn.Module) -> bool:
    if "expert" in name.lower():  # the data chooses among these, and so differently on each rank
        return False
    if not isinstance(parent, nn.Sequential):
        return isinstance(parent, nn.ModuleList)
    size = sum(parameter.numel() for parameter in module.parameters())
    first = next(layer for layer in module.modules() if next(layer.children(), None) is None)
    if first is module:
        return size >= _LARGE
    if getattr(first, "inplace", False):  # neither FSDP nor a second pass lets it change its input
        return False
    # A class that occurs only once, such as an encoder, contains the blocks.
    return size >= least and Counter(map(type, parent))[type(module)] > 1
