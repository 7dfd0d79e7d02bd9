"""Calling a `_target_`, with errors that name the setting."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args

from trainer.errors import UserError, blaming, suggest


def instantiate(
    key: str, settings: Any, *arguments: Any, facts: Mapping[str, Any] | None = None
) -> Any:
    """Like Hydra's `instantiate`, on plain data, so that parameter groups stay as they are.

    A fact goes to a parameter of its name that the settings leave out or set to `auto`.
    """
    if isinstance(settings, list):
        return [instantiate(f"{key}[{index}]", item) for index, item in enumerate(settings)]
    if not isinstance(settings, dict):
        return settings
    options = {n: instantiate(f"{key}.{n}", v) for n, v in settings.items() if n != "_target_"}
    if "_target_" not in settings:
        return options
    target = locate(f"{key}._target_", settings["_target_"])
    arguments = (*arguments, *options.pop("_args_", ()))
    options.pop("_convert_", None)
    if options.pop("_partial_", False) and not arguments:
        return partial(target, **options)
    _fit(key, target, arguments, options, facts or {})
    with blaming(key):
        try:
            return target(*arguments, **options)
        except TypeError as error:
            raise UserError(f"{key}: {error}; check the types of {settings}") from error


def locate(key: str, path: str) -> Any:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        top = path.partition(".")[0]
        fix = "check the spelling, install its package, or start from the folder that holds it"
        if top in ("ema", "tasks", "trainer") and any(
            Path(p, f"{top}.py").exists() for p in sys.path
        ):
            fix = f"ema-trainer has a package named {top}, so rename your {top}.py"
        raise UserError(f"{key} is {path}, which cannot be imported ({error}); {fix}") from error


def _fit(
    key: str,
    target: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    facts: Mapping[str, Any],
) -> None:
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except ValueError:  # written in C
        return
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    if len(arguments) > len(named) and all(p.kind != p.VAR_POSITIONAL for p in parameters):
        raise UserError(f"{key} is {target.__name__}, which takes no value such as {arguments[-1]}")
    named = dict(list(named.items())[len(arguments) :])
    for name, fact in facts.items():
        if options.get(name, "auto" if name in named else None) == "auto":
            options[name] = fact
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
    for name, value in options.items():
        if name in named:
            options[name] = _as_declared(f"{key}.{name}", value, named[name])
        elif not takes_any:
            fix = suggest(f"{key}.{name}", [f"{key}.{known}" for known in named])
            raise UserError(
                f"{key}.{name} (set to {value!r}) is no setting of {target.__name__}; {fix}"
            )
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in options:
            other = ", or choose a model that suits this task" if key == "model" else ""
            raise UserError(f"{key}: {target.__name__} needs {name}; add +{key}.{name}=...{other}")


def _as_declared(key: str, value: Any, parameter: inspect.Parameter) -> Any:
    """`1e4` is a float in YAML, but people write counts that way."""
    kinds = set(get_args(parameter.annotation) or [parameter.annotation]) - {type(None)}
    is_count = kinds in ({int}, {"int"})
    if is_count and isinstance(value, float) and value.is_integer():
        return int(value)
    if is_count and isinstance(value, float | str):
        raise UserError(f"{key} is {value!r}; use a whole number")
    if kinds == {bool} and not isinstance(value, bool | None):
        raise UserError(f"{key} is {value!r}; use true or false")
    if float in kinds and str not in kinds and isinstance(value, str):
        raise UserError(f"{key} is {value!r}; use a number, with a decimal point")
    return value
