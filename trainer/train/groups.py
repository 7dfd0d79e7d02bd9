"""`train.groups`: parameters that are frozen, or have optimizer settings of their own, by name."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from trainer.errors import UserError
from trainer.parallel.runtime import batch_norms


@dataclass
class Group:
    globs: list[str]
    names: list[str]
    """Names, because sharding replaces the parameters themselves."""
    frozen: bool | None
    options: dict[str, Any]


def find(model: nn.Module, settings: list[dict[str, Any]]) -> list[Group]:
    """A parameter belongs to the first group that matches any of its names."""
    free: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        free[parameter].append(name)
    known, groups = [name for names in free.values() for name in names], []
    for entry in settings:
        options = dict(entry)
        globs, frozen = options.pop("match"), options.pop("frozen", None)
        for glob in globs:
            if not _matches(known, [glob]):
                raise UserError(
                    f"train.groups has {glob!r}, which matches nothing; {_hint(glob, known)}"
                )
        taken = {p: free.pop(p)[0] for p in list(free) if _matches(free[p], globs)}
        if not taken:
            problem = (
                f"train.groups has {_label(globs)}, whose parameters are all in earlier groups"
            )
            raise UserError(f"{problem}; the first match wins, so move it up")
        if frozen is None and not any(parameter.requires_grad for parameter in taken):
            problem = f"train.groups has {_label(globs)}, whose parameters are all frozen"
            raise UserError(f"{problem}; add frozen: false to train them")
        groups.append(Group(globs, list(taken.values()), frozen, options))
    return groups


def freeze(model: nn.Module, groups: list[Group]) -> None:
    parameters = dict(model.named_parameters())
    for group in groups:
        if group.frozen is not None:
            for name in group.names:
                parameters[name].requires_grad_(not group.frozen)
    trained = any(parameter.requires_grad for parameter in parameters.values())
    if not trained and any(group.frozen for group in groups):
        raise UserError("train.groups freezes the whole model; leave some parameters to train")


def set_modes(model: nn.Module, groups: list[Group], older_format: bool) -> None:
    """Training mode, except for frozen parts that came in eval mode, and for frozen BatchNorms.

    An older run keeps the modes of a model that was built in training mode, and counts a BatchNorm
    as frozen only if both its weight and its bias are.
    """
    as_built = {module: module.training for module in model.modules()}
    if not (older_format and model.training):
        model.train()
    if not older_format:
        for part in _frozen_parts(model):
            for module in part.modules():
                module.training = as_built[module]

    parameters = dict(model.named_parameters())
    frozen = {parameters[name] for group in groups if group.frozen for name in group.names}
    names = {module: name for name, module in model.named_modules()}
    for norm in batch_norms(model):
        if older_format:
            is_frozen = norm.affine and {norm.weight, norm.bias} <= frozen
        elif norm.affine:
            is_frozen = norm.weight in frozen
        else:
            matching = (g for g in groups if _matches([f"{names[norm]}.weight"], g.globs))
            is_frozen = next((bool(group.frozen) for group in matching), False)
        if is_frozen:
            norm.eval()


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have parameters, and train none."""
    trained = [parameter.requires_grad for parameter in module.parameters()]
    if trained and not any(trained):
        yield module
    else:
        for child in module.children():
            yield from _frozen_parts(child)


def for_optimizer(model: nn.Module, part: nn.Module, groups: list[Group]) -> list[Any]:
    """What torch's optimizers take. The parameters with the optimizer's own settings come first."""
    own = set(part.parameters())
    rest = {name: p for name, p in model.named_parameters() if p.requires_grad and p in own}
    special = [
        {"params": [rest.pop(name) for name in group.names if name in rest], **group.options}
        for group in groups
        if group.options and rest.keys() & group.names
    ]
    if not special:
        return list(rest.values())
    return [{"params": list(rest.values())}, *special] if rest else special


def describe(groups: list[Group]) -> Iterator[str]:
    for group in groups:
        settings = [f"{name} {value}" for name, value in group.options.items()]
        listed = "frozen" if group.frozen else ", ".join(settings) or "trained"
        yield f"Group {_label(group.globs)}: {len(group.names)} tensors, {listed}"


def _matches(names: list[str], globs: list[str]) -> bool:
    return any(fnmatchcase(name, glob) for name in names for glob in globs)


def _label(globs: list[str]) -> str:
    return ", ".join(map(repr, globs))


def _hint(glob: str, names: list[str]) -> str:
    for wider in (f"{glob}.*", f"*{glob}", f"*{glob}*"):
        if _matches(names, [wider]):
            return f"did you mean {wider!r}?"
    starts = list(dict.fromkeys(name.partition(".")[0] for name in names))
    return f"the names start with {', '.join(starts[:12])}, as in {names[0]} and {names[-1]}"
