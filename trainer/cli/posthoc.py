"""Rebuild other averages from a +ema=posthoc run, and find the best on validation."""

import re

from trainer.cli.arguments import run_parser
from trainer.errors import UserError

_SCHEDULES = ("constant", "warmup", "debiased", "ramp", "inverse_power")


def main(arguments: list[str]) -> None:
    parser = run_parser("posthoc", __doc__)
    for flag in ("--decay", "--sigma-rel"):
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="X")
    parser.add_argument("--schedule", choices=_SCHEDULES, help="for decays; else the run's own")
    options = parser.parse_intermixed_args(arguments)

    from trainer.analysis import search
    from trainer.cli.overrides import for_scoring

    decays = [number for text in options.decay for number in _numbers(text)]
    widths = [number for text in options.sigma_rel for number in _numbers(text)]
    config = for_scoring(options.run, options.overrides)
    if options.schedule:
        schedule = {"_target_": f"ema.{options.schedule.title().replace('_', '')}"}
        settings = config.ema.model_copy(update={"schedule": schedule})
        config = config.model_copy(update={"ema": settings})

    search.search(options.run, config, decays, widths)


def _numbers(text: str) -> list[float]:
    """Values may also be joined by commas, as in a sweep."""
    if re.fullmatch(r"0,\d+", text):
        raise UserError(f"write {text} with a decimal point: {text.replace(',', '.')}")
    try:
        return [float(part) for part in text.strip("[]").split(",") if part]
    except ValueError:
        raise UserError(f"{text} is no number; give values such as 0.99 0.999") from None
