"""The commands that work on existing runs. Each module has a `main(arguments)`."""

import argparse
from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from trainer.cli import overrides
from trainer.config import schema as config
from trainer.errors import UserError
from trainer.store.run import Run

WEIGHTS_HELP = (
    "raw, an average's name, best (on validation, at any step), posthoc, or a rebuilt average "
    "such as posthoc-ema-0.99; by default the selected weights"
)


def run_parser(name: str, description: str | None, settings: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m trainer {name}", description=description)
    parser.add_argument("run", help="a run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=settings)
    return parser


def changed_config(run: Run, changes: list[str]) -> config.Config:
    """The run's settings, with `key=value` changes."""
    plain = run.config().plain()
    for change in changes:
        key, _, value = overrides.normalise(change).lstrip("+").partition("=")
        *parents, last = key.split(".")
        section = plain
        for parent in parents:
            section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        if not isinstance(section, dict) or isinstance(section.get(last), dict):
            raise UserError(f"{key} cannot change in an existing run; start a new one")
        if value.startswith("'"):
            section[last] = value[1:-1].replace(r"\'", "'")
            continue
        try:
            parsed: dict = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={value}"]))  # type: ignore[assignment]
        except (OmegaConfBaseException, YAMLError):
            raise UserError(f"cannot read {change!r}; check its brackets and quotes") from None
        section[last] = parsed["value"]
    if any(change.startswith("task.root=") for change in changes):  # as seen from here
        plain["task"]["root"] = str(Path(str(plain["task"]["root"])).expanduser().resolve())
    return config.parse(plain)


def for_scoring(run: Run, changes: list[str]) -> config.Config:
    """A run's settings for this machine, which may lack the device that it was trained on."""
    settings = changed_config(run, changes)
    if settings.train.device == "cpu" or any(c.startswith("train.device=") for c in changes):
        return settings
    return replace(settings, train=replace(settings.train, device="auto"))
