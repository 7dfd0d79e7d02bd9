"""Go on with a run, in its own folder, exactly where its last checkpoint stands."""

import sys

from trainer.cli.arguments import run_parser
from trainer.errors import UserError, masked


def main(arguments: list[str]) -> None:
    parser = run_parser(
        "resume", __doc__, "such as train.steps=N or train.epochs=N, to train for longer"
    )
    options = parser.parse_intermixed_args(arguments)

    from trainer.cli.overrides import changed_config
    from trainer.config.schema import flatten
    from trainer.train import lifecycle

    before, config = options.run.config(), changed_config(options.run, options.overrides)
    sys.argv[:] = map(masked, sys.argv)  # W&B records the command
    with options.run.as_launched():
        config, prepared = lifecycle.count_epochs(options.run, config)
    for key, steps in flatten(before.plain()).items():
        ends_with_run = key.endswith("lr_schedule.steps") and steps == before.train.steps
        confirmed = any(override.startswith(f"{key}=") for override in options.overrides)
        if ends_with_run and steps < config.train.steps and not confirmed:
            raise UserError(
                f"{key} is {steps}, and a run of {config.train.steps} steps would have had other "
                f"learning rates; add {key}={steps} to go on at the final rate, or start a new run"
            )

    with options.run.as_launched():
        lifecycle.execute(options.run, config, origin=None, prepared=prepared)
