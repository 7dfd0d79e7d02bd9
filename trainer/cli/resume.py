"""Go on with a run, in its own folder, exactly where its last checkpoint stands."""

from trainer.cli.arguments import run_parser
from trainer.errors import UserError


def main(arguments: list[str]) -> None:
    parser = run_parser(
        "resume", __doc__, "such as train.steps=N or train.epochs=N, to train for longer"
    )
    options = parser.parse_intermixed_args(arguments)

    from trainer.cli.overrides import changed_config
    from trainer.train import lifecycle

    before, config = options.run.config(), changed_config(options.run, options.overrides)
    with options.run.as_launched():
        config, task = lifecycle.count_epochs(config)
    ends_with_run = before.lr_schedule.get("steps") == before.train.steps < config.train.steps
    if ends_with_run and not any(o.startswith("lr_schedule.steps=") for o in options.overrides):
        raise UserError(
            f"lr_schedule.steps is {before.train.steps}, and a run of {config.train.steps} steps "
            f"would have had other learning rates; add lr_schedule.steps={before.train.steps} "
            "to go on at the final rate, or start a new run"
        )

    with options.run.as_launched():
        lifecycle.execute(options.run, config, origin=None, task=task)
