"""Go on with a run, in its own folder, exactly where its last checkpoint stands."""

from trainer.cli.arguments import changed_config, run_parser
from trainer.errors import UserError
from trainer.store.run import Run


def main(arguments: list[str]) -> None:
    parser = run_parser("resume", __doc__, "such as train.steps=N, to train for longer")
    options = parser.parse_intermixed_args(arguments)
    run = Run.open(options.run)
    before, config = run.config(), changed_config(run, options.overrides)
    ends_with_run = before.lr_schedule.get("steps") == before.train.steps < config.train.steps
    if ends_with_run and not any(o.startswith("lr_schedule.steps=") for o in options.overrides):
        raise UserError(
            f"lr_schedule.steps is {before.train.steps}, and a run of {config.train.steps} steps "
            f"would have had other learning rates; add lr_schedule.steps={before.train.steps} "
            "to go on at the final rate, or start a new run"
        )

    from trainer.train import lifecycle  # imports torch

    with run.as_launched():
        lifecycle.execute(run, config, origin=None)
