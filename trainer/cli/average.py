"""Average the checkpoints of any run. By default this is their plain mean."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from trainer.cli.arguments import add_numbers
from trainer.errors import UserError

_SCHEDULES = ("decay", "sigma_rel", "half_life")


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    output = options.output.expanduser()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"-o is {options.output}, which exists; remove it, or choose another name")
    from trainer.store import outputs
    from trainer.store.run import Run

    folders = (
        folder for source in map(Path, options.sources) for folder in (source, *source.parents)
    )
    runs = [Run(folder) for folder in folders if (folder / "run.json").is_file()]
    outputs.check(options.output, "-o", runs, replace=False)
    command = None if options.score is None else _command(options.score)
    _refuse_conflicts(options)

    from trainer.runs import average, average_search

    found = {"paths": options.sources, "steps": options.steps or None}
    asked = {kind: getattr(options, kind) for kind in _SCHEDULES}
    with average.as_a_command():
        candidates = average.scheduled(asked, options.last)
        if command:
            candidates = average_search.grid(found, candidates, options.last, options.anneal)
            name = average_search.best(found, candidates, command, output, options.direction)
        else:
            candidates = candidates or average.plain(
                options.last, options.anneal, options.coefficients or None
            )
            name = next(iter(candidates))
        average.write(name, found | candidates[name], output)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("python -m trainer average", description=__doc__)
    sources = "files or folders of checkpoints, a glob in quotes, or the folder that holds them"
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=sources)
    output = "a new file or folder like the sources; or the weights alone, in .safetensors or .pt"
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help=output)
    parser.add_argument("--last", type=int, metavar="K", help="use only the newest K checkpoints")
    add_numbers(parser, "--decay", "rebuild the EMA that has this decay at each step")
    add_numbers(parser, "--sigma-rel", "rebuild the power average of this width")
    add_numbers(parser, "--half-life", "rebuild the EMA that has this half-life, in steps")
    anneal = "stand in for this decay of the learning rate, over a stretch at a constant rate"
    parser.add_argument("--anneal", choices=["linear", "sqrt", "cosine"], help=anneal)
    add_numbers(parser, "--coefficients", "one for each checkpoint, in the order given")
    add_numbers(parser, "--steps", "the checkpoints' steps, in the order given")
    score = "try several lengths, and keep the one for which this prints the best number"
    parser.add_argument("--score", metavar="'COMMAND {}'", help=score)
    better = "whether a lower or a higher score is better; for a bare number, min by default"
    parser.add_argument("--direction", choices=["min", "max"], help=better)
    return parser


def _command(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"--score: {str(error).lower()}; check its quotes") from None
    if not any("{}" in word for word in words):
        raise UserError(f"--score is {text!r}; put {{}} where the checkpoint's path goes")
    if shell := [word for word in words if re.fullmatch(r"\||&&|\|\||;|\d?[<>].*", word)]:
        raise UserError(f"--score is not run by a shell, so {shell[0]} cannot work; use a script")
    return words


def _refuse_conflicts(options: Namespace) -> None:
    given = [key for key in (*_SCHEDULES, "anneal", "coefficients") if getattr(options, key)]
    flags = [f"--{key.replace('_', '-')}" for key in given]
    if given[1:] and given[-1] not in _SCHEDULES:
        raise UserError(f"{flags[0]} and {flags[-1]} each set the coefficients; give one of them")
    if options.score and options.coefficients:
        raise UserError("--score searches for the coefficients; drop it, or --coefficients")
    if not options.score and options.direction:
        raise UserError("--direction is for --score; add that, or drop it")
    if not options.score and sum(len(getattr(options, key)) for key in _SCHEDULES) > 1:
        raise UserError(f"{' and '.join(flags)}: give one value, or add --score to choose by")
