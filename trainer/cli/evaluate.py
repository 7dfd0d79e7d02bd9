"""Score a run's saved weights again, on validation and test."""

from pathlib import Path

from trainer import console
from trainer.cli.arguments import WEIGHTS_HELP, run_parser
from trainer.errors import blaming


def main(arguments: list[str]) -> None:
    parser = run_parser("evaluate", __doc__)
    parser.add_argument("--weights", metavar="NAME", help=f"{WEIGHTS_HELP}. Or a file of weights")
    parser.add_argument("--json", action="store_true", help="print JSON, with every digit")
    options = parser.parse_intermixed_args(arguments)

    from trainer.cli.overrides import for_scoring
    from trainer.store.run import to_json
    from trainer.train.initial import read_file
    from trainer.train.weights import Weights

    weights, step = Weights(options.run, for_scoring(options.run, options.overrides)), None
    if Path(name := options.weights or "").is_file():
        task, model = weights.evaluator.task, weights.evaluator.model
        with blaming("--weights"):
            part, found = read_file(Path(name), task, model)
        state = found.weights or found.raw or {}
        if part is not model:  # the other parts are the run's
            state = weights.read("raw")[2] | {f"{weights.part}.{k}": v for k, v in state.items()}
    else:
        name, step, state = weights.read(options.weights)
    metrics = weights.score(state, "val", "test")
    table = console.metrics_table({name if step is None else f"{name} at step {step}": metrics})
    console.say(to_json({"weights": name, "step": step, **metrics}) if options.json else table)
