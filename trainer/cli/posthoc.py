"""Rebuild other averages from a +ema=posthoc run, and find the best on validation."""

from trainer.cli.arguments import add_numbers, run_parser

_SCHEDULES = ("constant", "warmup", "debiased", "ramp", "inverse_power")


def main(arguments: list[str]) -> None:
    parser = run_parser("posthoc", __doc__)
    add_numbers(parser, "--decay", "the decays to try, in place of a search")
    add_numbers(parser, "--sigma-rel", "the widths of power averages to try")
    parser.add_argument("--schedule", choices=_SCHEDULES, help="for decays; else the run's own")
    options = parser.parse_intermixed_args(arguments)
    if options.schedule and not options.decay:
        parser.error("--schedule is for decays; add them, as in --decay 0.99 0.999")

    from trainer.cli.overrides import for_scoring
    from trainer.runs import search

    config = for_scoring(options.run, options.overrides)
    if options.schedule:
        schedule = {"_target_": f"ema.{options.schedule.title().replace('_', '')}"}
        settings = config.ema.model_copy(update={"schedule": schedule})
        config = config.model_copy(update={"ema": settings})

    search.posthoc(options.run, config, options.decay, options.sigma_rel)
