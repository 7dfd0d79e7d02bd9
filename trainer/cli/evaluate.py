"""Score a run's saved weights again, on validation and test."""

from pathlib import Path

from trainer import console
from trainer.cli.arguments import WEIGHTS_HELP, run_parser


def main(arguments: list[str]) -> None:
    parser = run_parser("evaluate", __doc__)
    weights_help = f"{WEIGHTS_HELP}. Or a file or folder of weights"
    parser.add_argument("--weights", metavar="NAME", help=weights_help)
    parser.add_argument("--json", action="store_true", help="print JSON, with every digit")
    options = parser.parse_intermixed_args(arguments)

    from trainer.cli.overrides import asks_to_recompute, for_scoring
    from trainer.runs import outside
    from trainer.runs.weights import Weights
    from trainer.store import metadata
    from trainer.store.run import to_json

    config = for_scoring(options.run, options.overrides)
    if options.weights and outside.holds_weights(path := Path(options.weights).expanduser()):
        typed = {override.lstrip("+").partition("=")[0] for override in options.overrides}
        weights, state = outside.read(options.run, config, path, typed)
        name, step = options.weights, metadata.read(path).get("step")
    else:
        weights = Weights(options.run, config)
        name, step, state = weights.read(options.weights)
    if asks_to_recompute(options.overrides):
        state = weights.recomputed(state)
    row = {"weights": name, "step": step, **weights.score(state, "val", "test")}
    console.say(to_json(row) if options.json else console.metrics_table([row]))
