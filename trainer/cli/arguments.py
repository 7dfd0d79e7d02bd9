"""The arguments that the commands on existing runs share."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from trainer.cli import overrides
from trainer.config import schema
from trainer.errors import UserError
from trainer.store.run import Run

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # as in the saved YAML
MOVED = "such as task.root=FOLDER, if the data has moved"
WEIGHTS_HELP = (
    "raw, an average's name, best (on validation, at any step), posthoc, or a rebuilt average "
    "such as posthoc-ema-0.99; by default the selected weights"
)


def run_parser(name: str, description: str | None, settings: str = MOVED) -> ArgumentParser:
    parser = ArgumentParser(f"python -m trainer {name}", description=description)
    parser.add_argument("run", help="a run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=settings)
    return parser


def changed_config(run: Run, changes: list[str]) -> schema.Config:
    """The run's settings, with `key=value` changes."""
    plain = run.config().plain()
    for change in (overrides.parse(overrides.normalise(change)) for change in changes):
        key, value = change.key_or_group, change.value()
        if change.is_sweep_override():
            raise UserError(f"{key} is {change.get_value_string()}; give one value")
        *parents, last = key.split(".")
        section: Any = plain
        for parent in parents:
            section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        is_value = isinstance(section, dict) and not isinstance(section.get(last), dict)
        if change.is_delete() or not is_value:
            raise UserError(f"{key} cannot change in an existing run; start a new one")
        if key == "task.root":  # as seen from here, and not from where the run began
            value = value and str(Path(str(value)).expanduser().resolve())
        section[last] = _SWITCHES.get(str(value), value)
    return schema.parse(plain)


def for_scoring(run: Run, changes: list[str]) -> schema.Config:
    """A run's settings for this machine, which may lack the device that it was trained on."""
    anywhere = [] if run.config().train.device == "cpu" else ["train.device=auto"]
    return changed_config(run, [*anywhere, *changes])
