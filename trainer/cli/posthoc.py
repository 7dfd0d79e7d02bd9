"""Rebuild other averages from a +ema=posthoc run, and find the best on validation."""

import argparse
import re

from trainer import console
from trainer.cli.arguments import for_scoring, run_parser
from trainer.store.run import Run

_SCHEDULES = {
    "constant": "Constant",
    "warmup": "Warmup",
    "debiased": "Debiased",
    "ramp": "Ramp",
    "inverse_power": "InversePower",
}


def main(arguments: list[str]) -> None:
    parser = run_parser("posthoc", __doc__, "such as task.root=FOLDER, if the data has moved")
    for flag in ("--decay", "--sigma-rel"):
        parser.add_argument(
            flag, nargs="+", action="extend", type=_numbers, default=[], metavar="X"
        )
    parser.add_argument(
        "--schedule", choices=_SCHEDULES, help="for decays; by default the run's own"
    )
    options = parser.parse_intermixed_args(arguments)
    run = Run.open(options.run)
    config = for_scoring(run, options.overrides)
    if options.schedule:
        schedule = {"_target_": f"ema.{_SCHEDULES[options.schedule]}"}
        settings = config.ema.model_copy(update={"schedule": schedule})
        config = config.model_copy(update={"ema": settings})

    from trainer.analysis import search

    decays, widths = (
        [x for part in given for x in part] for given in (options.decay, options.sigma_rel)
    )
    with console.short_warnings():
        search.search(run, config, decays, widths)


def _numbers(text: str) -> list[float]:
    """Values may also be joined by commas, as in a sweep."""
    if re.fullmatch(r"0,\d+", text):
        raise argparse.ArgumentTypeError(
            f"write {text} with a decimal point: {text.replace(',', '.')}"
        )
    try:
        return [float(part) for part in text.strip("[]").split(",") if part]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text} is no number; give values such as 0.99 0.999"
        ) from None
