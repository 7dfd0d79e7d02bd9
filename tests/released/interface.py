"""The interface that the docs show, as plain data."""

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

from tests.cli import ROOT
from trainer.__main__ import main

MODULES = (
    *("ema", "ema.compat", "ema.posthoc", "ema.files", "ema.schedules"),
    *("ema.integrations.lightning", "ema.integrations.transformers", "tasks", "tasks.randomness"),
)


def describe():
    """What a release pins."""
    settings = configs()
    shown = words_in_the_docs()
    offered = [
        f"{module}.{name}"
        for module in MODULES
        for name in getattr(importlib.import_module(module), "__all__", [])
    ]
    public = [path for path in offered if path.rpartition(".")[2] in shown]
    members = [f"{path}.{name}" for path in offered for name in own_members(path) & shown]
    # The keys of a config group are the arguments of its target.
    values = [settings["default config"], *settings["options"].values()]
    targets = {v for each in values for k, v in each.items() if k.endswith("_target_")}
    ours = [t for t in targets if t.startswith(("ema.", "tasks.", "trainer."))]
    commands = re.findall(r"(?m)^  (\w+) (?:[A-Z]{3}|\[--)", printed("-h"))
    return settings | {
        "names": {path: signature_at(path) for path in sorted([*public, *members, *ours])},
        "flags": {command: flags(command) for command in commands},
    }


def words_in_the_docs():
    """Those in code, on the pages for users."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text() for page in pages if page.stem != "architecture")
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", text))))


def own_members(path):
    """The public ones that a class adds to its bases, so not a framework's hooks."""
    if not inspect.isclass(found := pkgutil.resolve_name(path)):
        return set()
    names = {*vars(found), *fields(found)}
    return {n for n in names if n[0] != "_" and not any(hasattr(b, n) for b in found.__bases__)}


def fields(owner):
    return [f.name for f in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []


def signature_at(path):
    owner, _, name = path.rpartition(".")
    if name in fields(pkgutil.resolve_name(owner)):
        return None
    return signature(pkgutil.resolve_name(path))


def signature(found):
    """Each parameter as "name, kind, default"; None for what is not called."""
    if not (inspect.isfunction(found) or inspect.isclass(found)):
        return None
    return [
        f"{p.name}, {p.kind.name}, {'required' if p.default is p.empty else repr(p.default)}"
        for p in inspect.signature(found).parameters.values()
    ]


def configs():
    """The default settings, and what each option of a group changes in them."""
    groups = re.findall(r"(?m)^  (\w+): (.*)$", printed("--help"))
    choices = [f"{group}={option}" for group, options in groups for option in options.split(", ")]
    default = config("")
    options = {
        choice: {k: v for k, v in config(choice).items() if k not in default or default[k] != v}
        for choice in choices
    }
    return {"default config": default, "options": options}


def config(choice):
    settings = yaml.safe_load(printed(*choice.split(), "--cfg", "all"))
    hydra = settings.pop("hydra")
    return flatten(settings | {"hydra": {name: hydra[name] for name in ("launcher", "sweeper")}})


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
