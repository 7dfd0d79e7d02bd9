"""The arguments that the commands on existing runs share. Light, so that --help is quick."""

from argparse import ArgumentParser
from importlib import import_module

MOVED = "such as task.root=FOLDER, if the data has moved"
WEIGHTS_HELP = (
    "raw, an average's name, best (on validation, at any step), best:NAME (the best step of those "
    "weights), posthoc, or a rebuilt average such as posthoc-ema-0.99; by default the selected ones"
)


def run_parser(name: str, description: str | None, settings: str = MOVED) -> ArgumentParser:
    parser = ArgumentParser(f"python -m trainer {name}", description=description)
    parser.add_argument("run", type=_open_run, help="a run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help=settings)
    return parser


def _open_run(path: str) -> object:
    return import_module("trainer.store.run").Run.open(path)
