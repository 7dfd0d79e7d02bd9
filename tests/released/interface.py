"""The public interface as plain data, found through released names and commands alone."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import pkgutil
import re
import sys
from unittest import mock

import yaml

from trainer.__main__ import main

MODULES = (
    *("ema", "ema.compat", "ema.posthoc", "ema.files", "ema.schedules"),
    *("ema.integrations.lightning", "ema.integrations.transformers", "tasks", "tasks.randomness"),
)


def describe():
    groups = re.findall(r"(?m)^  (\w+): (.*)$", printed("--help"))
    choices = [f"{group}={option}" for group, options in groups for option in options.split(", ")]
    configs = {choice: config(choice) for choice in choices}
    targets = {v for c in configs.values() for k, v in c.items() if k.endswith("_target_")}
    paths = [
        f"{module}.{name}"
        for module in MODULES
        for name in getattr(importlib.import_module(module), "__all__", [])
    ]
    ours = sorted(t for t in targets if t.startswith(("ema.", "tasks.", "trainer.")))
    names = {}
    for path in ["trainer.__main__.main", *paths, *ours]:
        names |= members(path)
    default = config("")
    return {
        "names": names,
        "default config": default,
        "options": {
            choice: {k: v for k, v in values.items() if k not in default or default[k] != v}
            for choice, values in configs.items()
        },
        "flags": {
            command: flags(command)
            for command in re.findall(r"(?m)^  (\w+) (?:[A-Z]{3}|\[--)", printed("-h"))
        },
    }


def members(path):
    """The signature of `path` and, for a class, of each public member that we define."""
    found = pkgutil.resolve_name(path)
    described = {path: signature(found)}
    if inspect.isclass(found):
        ours = [c for c in found.__mro__ if c.__module__.startswith(("ema.", "tasks."))]
        for name in sorted({name for c in ours for name in vars(c) if name[0] != "_"}):
            described[f"{path}.{name}"] = signature(getattr(found, name))
        for field in dataclasses.fields(found) if dataclasses.is_dataclass(found) else ():
            described[f"{path}.{field.name}"] = None
    return described


def signature(found):
    """Each parameter as "name, kind, default"; None for what is not called."""
    if not (inspect.isfunction(found) or inspect.isclass(found)):
        return None
    return [
        f"{p.name}, {p.kind.name}, {'required' if p.default is p.empty else repr(p.default)}"
        for p in inspect.signature(found).parameters.values()
    ]


def config(choice):
    settings = yaml.safe_load(printed(*choice.split(), "--cfg", "all"))
    hydra = settings.pop("hydra")
    launching = {name: hydra[name] for name in ("callbacks", "launcher", "sweeper")}
    return flatten(settings | {"hydra": launching})


def flatten(settings, prefix=""):
    flat = {}
    for key, value in settings.items():
        nested = isinstance(value, dict) and value
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def flags(command):
    """Each flag, and each choice that a flag offers."""
    options = printed(command, "--help").partition("options:")[2]
    words = re.findall(r"(?<![\w-])--?[a-z][\w-]*|(?<=[{,])\w+(?=[,}])", options)
    return sorted(set(words))


def printed(*arguments):
    with (
        mock.patch.object(sys, "argv", ["trainer", *arguments]),
        mock.patch.object(sys, "path", list(sys.path)),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        main()
    return output.getvalue()
