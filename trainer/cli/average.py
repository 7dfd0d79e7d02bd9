"""Average the checkpoints of any run, or make a soup of several runs. By default, the mean."""

from __future__ import annotations

import gc
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.cli.arguments import add_numbers
from trainer.errors import UserError

if TYPE_CHECKING:  # the rest is imported when it is needed, so that --help and errors are quick
    from trainer.runs.score_command import ScoreCommand
    from trainer.store.run import Run

_SCHEDULES = ("decay", "sigma_rel", "half_life")
_OF_ONE_RUN = (*_SCHEDULES, "anneal", "last", "until", "steps")


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    from trainer.runs.score_command import ScoreCommand
    from trainer.store import outputs
    from trainer.store.run import Run

    sources = map(Path, options.sources)
    folders = (folder for source in sources for folder in (source, *source.parents))
    around = [Run(folder) for folder in folders if (folder / "run.json").is_file()]
    outputs.check(options.output, "-o", around, replace=None)
    command = None
    if options.score is not None:
        command = ScoreCommand(options.score, options.direction, options.metric)
    _refuse_conflicts(options)

    from trainer.runs import average, run_checkpoints

    gc.freeze()  # or every full collection, and the exit, would walk all that torch has imported
    with average.as_a_command():
        if len(runs := run_checkpoints.runs_in(options.sources)) > 1:
            outputs.check(options.output, "-o", runs, replace=None)
            _of_runs(runs, options, command)
            return
        if (
            runs
            and len(options.sources) == 1
            and Path(options.sources[0]).resolve() == runs[0].path
        ):
            run_checkpoints.refuse_too_few(runs[0])
        _of_checkpoints(options, command)


def _of_checkpoints(options: Namespace, command: ScoreCommand | None) -> None:
    from trainer.runs import average, judges, run_checkpoints, soup

    output, last, anneal = options.output.expanduser(), options.last, options.anneal
    plan = average.plan_for(
        options.sources, steps=options.steps or None, weights=options.weights, until=options.until
    )
    asked = average.scheduled({kind: getattr(options, kind) for kind in _SCHEDULES}, last)
    if not command:
        if options.greedy:
            raise UserError("--greedy needs a score for these sources; add --score 'COMMAND {}'")
        candidates = asked or average.unscheduled(last, anneal, options.coefficients or None)
        ((name, keywords),) = candidates.items()
        average.write(plan(**keywords), name, output)
        return
    every = plan(last=last)
    if options.greedy and len(every.paths) < 2:
        raise UserError(f"--greedy needs two or more ingredients, and {every.paths[0]} is one")
    run_checkpoints.refuse_damage(every.paths)
    with judges.by_command(command, partial(average.save, final=output), output) as judge:
        if options.greedy or (every.is_soup and not asked and not anneal):
            soup.choose(every, judge, output, options.greedy, keep_best=True)
        else:
            grid = (
                [average.last_weights(every) | asked] if asked else average.grid_for(every, anneal)
            )
            average.write_best(plan, grid, judge, output, bool(asked))


def _of_runs(runs: list[Run], options: Namespace, command: ScoreCommand | None) -> None:
    if given := _flags(options, _OF_ONE_RUN):
        problem = f"{given[0]} is for the checkpoints of one run, and these are {len(runs)} runs"
        raise UserError(f"{problem}; drop it, or give one run")

    import ema
    from ema.files import scratch_beside
    from trainer.runs import judges, soup
    from trainer.runs.ingredients import RunIngredients

    with scratch_beside(output := options.output.expanduser()) as scratch:
        ingredients = RunIngredients(runs, options.weights, output, scratch)
        every = ema.posthoc.soup(ingredients.checkpoints, options.coefficients or None)
        if command is None:
            soup.choose(every, ingredients, output, options.greedy, keep_best=False)
            return
        with judges.by_command(command, ingredients.save, output) as judge:
            soup.choose(every, judge, output, options.greedy, keep_best=True)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("python -m trainer average", description=__doc__)
    sources = "files or folders of checkpoints, a glob in quotes, their folder, or several runs"
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=sources)
    output = "a new file or folder like the sources; or NAME.safetensors, for the weights alone"
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help=output)
    parser.add_argument("--last", type=int, metavar="K", help="use only the newest K checkpoints")
    parser.add_argument("--until", type=int, metavar="STEP", help="end the average at this step")
    add_numbers(parser, "--decay", "rebuild the EMA that has this decay at each step")
    add_numbers(parser, "--sigma-rel", "rebuild the power average of this width")
    add_numbers(
        parser, "--half-life", "rebuild the EMA that has this half-life, in steps (not samples)"
    )
    anneal = "stand in for this decay of the learning rate, over a stretch at a constant rate"
    parser.add_argument("--anneal", choices=["linear", "sqrt", "cosine"], help=anneal)
    add_numbers(parser, "--coefficients", "one for each checkpoint, in the order given")
    add_numbers(parser, "--steps", "the checkpoints' steps, in the order given")
    weights = "the set to average where a file has several, or the weights to take from each run"
    parser.add_argument("--weights", metavar="NAME", help=weights)
    greedy = "add each source to a soup, best first, if that improves the score"
    parser.add_argument("--greedy", action="store_true", help=greedy)
    score = "try about 30 averages, and keep the one for which this prints the best number"
    parser.add_argument("--score", metavar="'COMMAND {}'", help=score)
    metric = "the name of the score, where the command prints several figures or JSON"
    parser.add_argument("--metric", metavar="NAME", help=metric)
    better = "whether a lower or a higher score is better; needed unless its name tells"
    parser.add_argument("--direction", choices=["min", "max"], help=better)
    return parser


def _refuse_conflicts(options: Namespace) -> None:
    flags = _flags(options, (*_SCHEDULES, "anneal", "coefficients", "greedy"))
    if len(flags) > 1 and flags != _flags(options, _SCHEDULES):
        raise UserError(f"{flags[0]} and {flags[-1]} each set the coefficients; give one of them")
    if options.score and options.coefficients:
        raise UserError("--score searches for the coefficients; drop it, or --coefficients")
    if not options.score and (given := _flags(options, ("direction", "metric"))):
        raise UserError(f"{given[0]} is for --score; add that, or drop it")
    if not options.score and sum(len(getattr(options, key)) for key in _SCHEDULES) > 1:
        raise UserError(f"{' and '.join(flags)}: give one value, or add --score to choose by")


def _flags(options: Namespace, keys: tuple[str, ...]) -> list[str]:
    """Those that were given."""
    return [f"--{key.replace('_', '-')}" for key in keys if getattr(options, key)]
