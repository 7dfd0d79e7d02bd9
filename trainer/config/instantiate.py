"""Hydra's `instantiate`, with the task's facts and with errors that name the setting."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import hydra
from hydra.errors import InstantiationException
from omegaconf import OmegaConf
from pydantic import TypeAdapter, ValidationError

from trainer import hydra_private
from trainer.config import secrets, values
from trainer.errors import (
    PACKAGES,
    UserError,
    as_config_error,
    describe,
    last_line,
    suggest,
    users_line,
)

_as_config = partial(OmegaConf.create, flags={"allow_objects": True})
_HYDRAS_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


def instantiate(
    key: str, settings: dict[str, Any], *arguments: Any, facts: Mapping[str, Any] | None = None
) -> Any:
    """Call the `_target_` of `settings`, first with `arguments` and then with its `_args_`.

    A fact goes to a parameter of its name that the settings leave out or set to `auto`. Lists and
    dicts are plain ones, unless the settings have a `_convert_`.
    """
    settings = secrets.revealed(settings, key)
    unfilled = parameter_names(key, settings)[len(arguments) + len(settings.get("_args_", ())) :]
    facts = {
        name: fact
        for name, fact in (facts or {}).items()
        if settings.get(name, "auto" if name in unfilled else None) == "auto"
    }
    # Facts and arguments stay out of the config, where OmegaConf would convert them.
    node = {"_convert_": "all"} | _checked(key, settings | dict.fromkeys(facts), arguments)
    deferred = node.get("_partial_", False)
    with as_config_error(key), _explaining_errors(key, settings):
        # Given both, Hydra would drop `_args_` for `arguments`.
        further = node.pop("_args_", []) if arguments and not deferred else []
        further = hydra.utils.instantiate(_as_config(further), _convert_=node["_convert_"])
        built = hydra.utils.instantiate(_as_config(node), _partial_=True)
        if arguments or not deferred:
            built = built(*arguments, *further, **facts)
    if isinstance(built, partial):  # a plain one, since a schedule is named after its type
        built, attributes = partial(built.func, *built.args, **built.keywords), vars(built)
        vars(built).update(attributes)
    return built


def parameter_names(key: str, settings: Mapping[str, Any]) -> list[str]:
    return list(_parameters(locate(f"{key}._target_", settings["_target_"])) or ())


def locate(key: str, path: str) -> Any:
    try:
        found = resolve_name(path)  # unlike Hydra, it looks into a module that a function hides
        return hydra_private.locate(path) if inspect.ismodule(found) else found
    except Exception as error:
        try:
            return hydra_private.locate(
                path.replace(":", ".")
            )  # its error says why a submodule failed
        except (ImportError, ValueError) as failure:
            if line := users_line(cause := failure.__cause__ or failure):
                raise UserError(f"{key}: {describe(cause)}{line}") from failure
        top = path.partition(".")[0]
        fix = "check the spelling, install its package, or start from the folder that holds it"
        if top in PACKAGES and any(Path(folder, f"{top}.py").exists() for folder in sys.path):
            fix = f"ema-trainer has a package named {top}, so rename your {top}.py"
        raise UserError(f"{key} is {path}, which cannot be imported ({error}); {fix}") from error


@contextmanager
def _explaining_errors(key: str, settings: Mapping[str, Any]) -> Iterator[None]:
    """Takes a nested target's error out of Hydra's, and says where it came from."""
    try:
        try:
            yield
        except InstantiationException as error:
            raise error.__cause__ or ValueError(" ".join(str(error).split())) from None
    except Exception as error:
        if not (line := users_line(error)) and not isinstance(error, TypeError):
            raise
        line = line or f"{last_line(error)}; check the types of {settings}"
        raise UserError(f"{key}: {describe(error)}{line}") from error


def _checked(key: str, node: Any, arguments: tuple[Any, ...] = (), builds: bool = True) -> Any:
    """A copy for Hydra. If it `builds` this node, each target's settings are checked against it."""
    if isinstance(node, str):
        return hydra_private.literal(node)  # the config is resolved already
    if isinstance(node, list):
        return [_checked(f"{key}[{index}]", item, (), builds) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    deeper = builds and node.get("_recursive_", True)
    node = {name: _checked(f"{key}.{name}", value, (), deeper) for name, value in node.items()}
    return _checked_target(key, node, arguments) if builds and "_target_" in node else node


def _checked_target(key: str, node: dict[str, Any], arguments: tuple[Any, ...]) -> dict[str, Any]:
    found = locate(f"{key}._target_", path := str(node["_target_"]))
    if inspect.isabstract(found):
        lacking = " and ".join(sorted(found.__abstractmethods__))
        raise UserError(f"{key}._target_ is {path}, which lacks {lacking}; write that method")
    # In a partial, or OmegaConf would take a dataclass for a config.
    node["_target_"] = partial(found) if callable(found) else path
    if (parameters := _parameters(found)) is None:
        return node
    target, kinds = path.rpartition(".")[2], {p.kind.name for p in parameters.values()}
    named = [p for p in parameters.values() if not p.kind.name.startswith("VAR")]
    given = [*arguments, *node.get("_args_", ())]
    if len(given) > len(named) and "VAR_POSITIONAL" not in kinds:
        raise UserError(f"{key} is {target}, which takes no value such as {given[-1]!r:.60}")
    unfilled = {p.name: p for p in named[len(given) :]}
    for name, value in node.items():
        if name in unfilled:
            node[name] = _as_declared(f"{key}.{name}", value, unfilled[name].annotation)
        elif name not in _HYDRAS_KEYS and "VAR_KEYWORD" not in kinds:
            fix = suggest(f"{key}.{name}", [f"{key}.{known}" for known in unfilled])
            problem = f"{key}.{name} (set to {value!r}) is no setting of {target}"
            raise UserError(f"{problem}; drop it with '~{key}.{name}', or {fix}")
    missing = [name for name, p in unfilled.items() if p.default is p.empty and name not in node]
    if missing and (arguments or not node.get("_partial_")):
        other = ", or choose a model that suits this task" if key == "model" else ""
        raise UserError(f"{key}: {target} needs {missing[0]}; add +{key}.{missing[0]}=...{other}")
    return node


def _parameters(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(target).parameters
    except (ValueError, TypeError):  # written in C, or not callable, which Hydra reports
        return None


def _as_declared(key: str, value: Any, annotation: Any) -> Any:
    is_union = get_origin(annotation) in (Union, UnionType)
    kinds = [k for k in (get_args(annotation) if is_union else [annotation]) if k is not NoneType]
    kind: Any = Any
    if kinds in ([int], ["int"]) and isinstance(value, float | str):
        kind = values.Whole
    elif kinds == [bool] and isinstance(value, int | float | str):
        kind = values.Flag
    elif float in kinds and str not in kinds and isinstance(value, str):
        kind = values.Number
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{key} is {value!r}; {values.fix_for(error.errors()[0])}") from None
