"""Averaging the checkpoints that a run has left, whatever trained it."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from ema.checkpoints import lineage, series
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.finding import Source
from ema.checkpoints.reader import open_checkpoint
from ema.checkpoints.series import Series
from ema.checkpoints.timing import MAX_STEPS, MAY_COUNT_EPOCHS
from ema.checks import is_number
from ema.posthoc import profiles, recorded, weighting
from ema.posthoc.checkpoint_average import CheckpointAverage
from ema.schedules import Decay, as_schedule


def average_checkpoints(
    paths: Source | Iterable[Source],
    schedule: Decay | None = None,
    *,
    steps: Sequence[int] | None = None,
    until: int | Path | None = None,
    last: int | None = None,
    anneal: str | None = None,
    coefficients: Sequence[float] | None = None,
    weights: str | None = None,
    reader: Callable[[Path], LazyCheckpoint] = open_checkpoint,
) -> CheckpointAverage:
    """Average saved checkpoints, without their model and without running their code.

    By default this is the plain mean, which of different runs is their soup. It warns if the result
    is not `reliable`, or if the checkpoints share no starting point.

    Args:
        paths: files, folders or globs of checkpoints, the folder that holds them, or a folder of
            snapshots.
        schedule: a decay for each step, or a schedule: rebuild the average that it would have had,
            with one update at each step. So `ema.HalfLife(n)` counts the checkpoints' steps.
        steps: the checkpoints' steps, in the order of `paths`, in place of those that they tell.
        until: leave out what comes after this step, or after the checkpoint at this path.
        last: use only this many, the newest.
        anneal: "linear", "sqrt" or "cosine": stand in for such a decay of the learning rate.
        coefficients: one for each checkpoint, in the order of `paths`. They are scaled to sum to 1.
        weights: the set to average, such as "state_dict_ema". By default that is the raw weights.
        reader: opens each checkpoint. A program gives its own for a format that only it knows.

    Returns:
        A `CheckpointAverage`, with `weights`, `error`, `coefficients` and `save`.

    Raises:
        ValueError: if a checkpoint is damaged or unlike the others, or a schedule is given and the
            steps cannot be known.

    Example:
        >>> import tempfile, torch, ema
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for step in range(0, 1001, 10):
        ...         torch.save({"bias": torch.tensor([1.0 * step])}, f"{folder}/step-{step}.pt")
        ...     average = ema.average_checkpoints(folder, 0.99)
        ...     average.weights["bias"].round(), average.reliable
        (tensor([901.]), True)
    """
    ways = {"a schedule": schedule, "anneal": anneal, "coefficients": coefficients}
    given = [name for name, way in ways.items() if way is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0]} and {given[1]} each set the coefficients; give one of them")
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if len(listed) == 1 and recorded.is_recording(folder := Path(listed[0]).expanduser()):
        if (steps, last, anneal, coefficients, weights).count(None) < 5:
            raise ValueError(f"{folder} holds snapshots, so only a schedule can choose the average")
        return recorded.RecordedAverage(folder, schedule, until)
    found = series.find(listed, steps, reader)
    if len(found.checkpoints) < 2:
        problem = f"{found.checkpoints[0].path} is the only checkpoint; give two or more"
        raise ValueError("\n".join([problem, *found.notes]))
    kept = found.oldest_first()
    if found.times is None and (until, last, anneal) != (None, None, None):
        raise ArgumentError(f"the order is unknown, as {found.why_no_steps}", "give {}", "steps")
    if until is not None:
        kept = _until(found, kept, until)
    if last is not None:
        if not is_number(last) or last not in range(1, len(kept) + 1):
            problem = f"there are {len(kept)} checkpoints, so the last {last!r} cannot be taken"
            raise ArgumentError(
                problem, f"set {{}} to a whole number from 1 to {len(kept)}", "last"
            )
        kept = kept[-int(last) :]
    used, target = found.only(kept), None
    if coefficients is not None:
        risky = len(kept) > 2 and found.times is not None
        series.check_pairing(found.only(sorted(kept)), coefficients, "coefficients", risky)
        by_place = dict(zip(sorted(kept), weighting.normalised(coefficients), strict=True))
        shares = [by_place[place] for place in kept]
    elif anneal is not None:
        shares = weighting.of_annealing(anneal, used.steps or range(len(kept)))
    elif schedule is not None:
        known = _steps_for_a_schedule(used, found)
        target = profiles.shares(as_schedule(schedule), known[-1])
        shares = weighting.of_profile(target, known)
    else:
        shares = [1 / len(kept)] * len(kept)
    average = CheckpointAverage(used, shares, target, weights)
    _warn_if_unrelated(used.checkpoints)
    return average


def soup(
    ingredients: Sequence[LazyCheckpoint], coefficients: Sequence[float] | None = None
) -> CheckpointAverage:
    """`average_checkpoints` for a program that has opened the results of different runs itself."""
    found = Series(list(ingredients))
    coefficients = coefficients or [1] * len(ingredients)
    series.check_pairing(found, coefficients, "coefficients", risky=False)
    average = CheckpointAverage(found, weighting.normalised(coefficients))
    _warn_if_unrelated(ingredients)
    return average


def _until(found: Series, places: list[int], end: int | Path) -> list[int]:
    if isinstance(end, Path):
        paths = [found.checkpoints[place].path for place in places]
        if end not in paths:
            raise ArgumentError(f"{end} is none of the checkpoints", "give {} one of them", "until")
        return places[: paths.index(end) + 1]
    if (steps := found.steps) is None:
        raise ArgumentError(f"the steps are unknown, as {found.why_no_steps}", "give {}", "steps")
    if end < (first := steps[places[0]]):
        raise ArgumentError(f"the first checkpoint is of step {first}", "raise {}", "until")
    return [place for place in places if steps[place] <= end]


def _warn_if_unrelated(checkpoints: Sequence[LazyCheckpoint]) -> None:
    for one, other in pairwise(checkpoints):
        if lineage.are_unrelated(one, other):
            warnings.warn(
                f"{one.path} and {other.path} seem to share no starting point, since their weights "
                "are unrelated. An average of such models is usually far worse than each; start "
                "the runs from the same weights, and leave out any that diverged",
                stacklevel=3,
            )
            return


def _steps_for_a_schedule(found: Series, as_given: Series) -> list[int]:
    if found.steps is None:
        fix = "give {}, one for each"
        if found.why_no_steps == MAY_COUNT_EPOCHS and as_given.times:
            fix += f" (if those numbers are steps: {' '.join(map(str, as_given.times))})"
        raise ArgumentError(f"a decay needs the steps, but {found.why_no_steps}", fix, "steps")
    if len(found.steps) < 2:
        raise ArgumentError("a decay needs two or more checkpoints", "raise {}", "last")
    if found.steps[-1] > MAX_STEPS:
        problem = f"the last step is {found.steps[-1]:,}, and a decay takes at most {MAX_STEPS:,}"
        raise ArgumentError(problem, "if that counts tokens or seconds, give {}", "steps")
    return found.steps
