"""Average the checkpoints of any run. By default this is their plain mean."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from trainer.cli.arguments import add_numbers
from trainer.errors import UserError

_SCHEDULES = ("decay", "sigma_rel", "half_life")


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    from trainer.runs.score_command import ScoreCommand
    from trainer.store import outputs
    from trainer.store.run import Run

    sources = map(Path, options.sources)
    folders = (folder for source in sources for folder in (source, *source.parents))
    runs = [Run(folder) for folder in folders if (folder / "run.json").is_file()]
    outputs.check(options.output, "-o", runs, replace=None)
    command = None if options.score is None else ScoreCommand(options.score, options.direction)
    _refuse_conflicts(options)

    from trainer.runs import average

    output, last, anneal = options.output.expanduser(), options.last, options.anneal
    with average.as_a_command():
        plan = average.plan_for(options.sources, options.steps or None)
        candidates = average.scheduled({kind: getattr(options, kind) for kind in _SCHEDULES}, last)
        if command:
            candidates = average.to_score(plan, candidates, last, anneal)
            name = average.best(plan, candidates, command, output)
        else:
            candidates = candidates or average.unscheduled(
                last, anneal, options.coefficients or None
            )
            name = next(iter(candidates))
        average.write(plan, name, candidates[name], output)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("python -m trainer average", description=__doc__)
    sources = "files or folders of checkpoints, a glob in quotes, or the folder that holds them"
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=sources)
    output = "a new file or folder like the sources; or the weights alone, in .safetensors or .pt"
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help=output)
    parser.add_argument("--last", type=int, metavar="K", help="use only the newest K checkpoints")
    add_numbers(parser, "--decay", "rebuild the EMA that has this decay at each step")
    add_numbers(parser, "--sigma-rel", "rebuild the power average of this width")
    add_numbers(
        parser, "--half-life", "rebuild the EMA that has this half-life, in steps (not samples)"
    )
    anneal = "stand in for this decay of the learning rate, over a stretch at a constant rate"
    parser.add_argument("--anneal", choices=["linear", "sqrt", "cosine"], help=anneal)
    add_numbers(parser, "--coefficients", "one for each checkpoint, in the order given")
    add_numbers(parser, "--steps", "the checkpoints' steps, in the order given")
    score = "try several lengths, and keep the one for which this prints the best number"
    parser.add_argument("--score", metavar="'COMMAND {}'", help=score)
    better = "whether a lower or a higher score is better; for a bare number, min by default"
    parser.add_argument("--direction", choices=["min", "max"], help=better)
    return parser


def _refuse_conflicts(options: Namespace) -> None:
    given = [key for key in (*_SCHEDULES, "anneal", "coefficients") if getattr(options, key)]
    flags = [f"--{key.replace('_', '-')}" for key in given]
    if len(given) > 1 and given[-1] not in _SCHEDULES:
        raise UserError(f"{flags[0]} and {flags[-1]} each set the coefficients; give one of them")
    if options.score and options.coefficients:
        raise UserError("--score searches for the coefficients; drop it, or --coefficients")
    if not options.score and options.direction:
        raise UserError("--direction is for --score; add that, or drop it")
    if not options.score and sum(len(getattr(options, key)) for key in _SCHEDULES) > 1:
        raise UserError(f"{' and '.join(flags)}: give one value, or add --score to choose by")
