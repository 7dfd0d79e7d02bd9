"""The arguments that the commands on existing runs share. Light, so that --help is quick."""

import re
from argparse import Action, ArgumentParser, Namespace
from importlib import import_module
from typing import Any

from trainer.errors import UserError

MOVED = "such as task.root=FOLDER, if the data has moved"
WEIGHTS_HELP = (
    "best (on validation at any step, the default), last (the best of the last step), raw or an "
    "average's name (at the last step), best:NAME (the best step of those weights), posthoc, or a "
    "rebuilt average such as posthoc-ema-0.99"
)


def run_parser(name: str, description: str | None, settings: str = MOVED) -> ArgumentParser:
    parser = ArgumentParser(f"python -m trainer {name}", description=description)
    parser.add_argument("run", type=_open_run, help="a run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=settings)
    return parser


def add_numbers(parser: ArgumentParser, flag: str, help: str) -> None:
    """A flag with a list of numbers, which may also be joined by commas, as in a sweep."""
    parser.add_argument(flag, nargs="+", action=_Numbers, default=[], metavar="X", help=help)


class _Numbers(Action):
    def __call__(self, _: Any, options: Namespace, texts: Any, flag: str | None = None) -> None:
        numbers = list(getattr(options, self.dest))
        for text in texts:
            if re.fullmatch(r"0,\d+", text) and flag != "--steps":
                raise UserError(f"write {text} with a decimal point: {text.replace(',', '.')}")
            try:
                numbers += [float(part) for part in text.strip("[]").split(",") if part]
            except ValueError:
                raise UserError(f"{text} is no number; give {flag} numbers only") from None
        setattr(options, self.dest, numbers)


def _open_run(path: str) -> object:
    return import_module("trainer.store.run").Run.open(path)
