"""Go on with a run, in its own folder, exactly where its last checkpoint stands."""

import sys

from trainer.cli.arguments import run_parser
from trainer.errors import masked


def main(arguments: list[str]) -> None:
    parser = run_parser(
        "resume", __doc__, "such as train.steps=N or train.epochs=N, to train for longer"
    )
    options = parser.parse_intermixed_args(arguments)

    from trainer.cli.overrides import changed_config
    from trainer.train import extension, lifecycle

    before, config = options.run.config(), changed_config(options.run, options.overrides)
    sys.argv[:] = map(masked, sys.argv)  # W&B records the command
    with options.run.as_launched():
        config, prepared = lifecycle.count_epochs(options.run, config)
        typed = {override.partition("=")[0] for override in options.overrides}
        extension.check(before, config.train.steps, typed)
        lifecycle.execute(options.run, config, origin=None, prepared=prepared)
