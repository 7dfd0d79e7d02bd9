"""Averaging the checkpoints that a run has left, whatever trained it."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path

from torch import Tensor

from ema.checkpoints import output, series
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.finding import Source
from ema.checkpoints.lazy import OutputTensors
from ema.checkpoints.reader import open_checkpoint
from ema.checkpoints.series import MAX_STEPS, Series
from ema.checks import is_number
from ema.posthoc import blend, movement, profiles, weighting
from ema.schedules import Decay, as_schedule

_NEGLIGIBLE = 1e-12  # checkpoints that together get less are not read

Progress = Callable[[int, int], object]


class CheckpointAverage:
    """What `average_checkpoints` returns. It reads the tensors only when they are needed.

    Example:
        >>> import tempfile, torch, ema
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for step in (100, 200):
        ...         torch.save({"weight": torch.full([2], 1.0 * step)}, f"{folder}/step-{step}.pt")
        ...     average = ema.average_checkpoints(folder)
        ...     average.save(f"{folder}/mean.pt")
        ...     average.steps, torch.load(f"{folder}/mean.pt")
        ([100, 200], {'weight': tensor([150., 150.])})
    """

    paths: list[Path]
    """The checkpoints, oldest first."""
    steps: list[int] | None
    """Their steps, if those are known."""
    coefficients: list[float]
    """How much of each the average takes. They sum to 1."""
    notes: list[str]
    """What else there is to know, in sentences: what was left out, for one."""

    def __init__(self, found: Series, coefficients: list[float], target: Tensor | None) -> None:
        self.paths, self.steps = [saved.path for saved in found.checkpoints], found.steps
        self.coefficients, self._target = coefficients, target
        negligible = sum(total < _NEGLIGIBLE for total in accumulate(map(abs, coefficients)))
        self._first = negligible
        if target is not None:  # predicting its error takes at least three checkpoints
            self._first = max(0, min(negligible, len(self.paths) - 3))
        self._read, self._last = found.checkpoints[self._first :], found.checkpoints[-1]
        blend.check_alike(self._read)
        self.notes = list(dict.fromkeys(found.notes + self._last.notes + blend.notes(self._read)))
        self._error: float | None = None

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The averaged weights, under the names and in the types that the last checkpoint has."""
        tensors = output.in_memory(self._last)
        self._blend(tensors)
        return {name: tensor.load() for name, tensor in tensors.items()}

    @property
    def error(self) -> float:
        """The predicted distance to the true average, over the last checkpoint's distance to it.

        Without a schedule, the coefficients define the average, and this is its rounding alone.
        """
        return self._blend(None) if self._error is None else self._error

    @property
    def reliable(self) -> bool:
        """Whether `error` is at most `ema.posthoc.MAX_ERROR`."""
        return self.error <= movement.MAX_ERROR

    def save(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        """Write the average, a chunk at a time, laid out like the last checkpoint.

        Args:
            path: a new file or folder. If it ends in .safetensors or .pt and the checkpoints are
                of another kind, it gets the weights alone, as one state dict.
            progress: is called with the number of elements that are done, and their total.

        Raises:
            ValueError: if `path` exists, or a tensor is not finite. Nothing is written then.
        """
        output.check_free(path := Path(path).expanduser(), self.paths)
        with output.on_disk(self._last, path) as tensors:
            self._blend(tensors, progress)

    def _blend(self, tensors: OutputTensors | None, progress: Progress | None = None) -> float:
        distances = blend.blend(self._read, self.coefficients[self._first :], tensors, progress)
        if self._error is None:
            rounding = math.sqrt(distances.rounding / distances.to_last) if distances.to_last else 0
            self._error = rounding if self._target is None else self._predict(distances)
            if not self.reliable:
                warnings.warn(self._why_unreliable(rounding), stacklevel=3)
        return self._error

    def _why_unreliable(self, rounding: float) -> str:
        error = f"(predicted error {self.error:.2g})"
        if self._target is None or self.steps is None or rounding > 0.7 * self.error:
            problem = "the checkpoints differ too little for their number type"
            return f"{problem}, so rounding blurs this average {error}; take a longer one"
        advice = "a longer one would come closer"
        if self.steps[0] and (early := 1 - float(self._target[self.steps[0] - 1])) > 0.05:
            advice = f"{early:.0%} of it lies before the first"
        return (
            f"the checkpoints are too few or too far apart for this average {error}; {advice}. "
            "The result is still an average of them, but not the one that was asked for"
        )

    def _predict(self, distances: blend.Distances) -> float:
        assert self.steps is not None and self._target is not None
        points = [movement.Point(step) for step in self.steps[self._first :]]
        sizes = movement.step_sizes(points, distances.between, len(self._target))
        held = weighting.shares(self.coefficients, self.steps)
        return movement.predicted_error(
            sizes, self._target, held, distances.rounding, distances.to_last
        )


def average_checkpoints(
    paths: Source | Iterable[Source],
    schedule: Decay | None = None,
    *,
    steps: Sequence[int] | None = None,
    last: int | None = None,
    anneal: str | None = None,
    coefficients: Sequence[float] | None = None,
    reader: Callable[[Path], LazyCheckpoint] = open_checkpoint,
) -> CheckpointAverage:
    """Average saved checkpoints, without their model and without running their code.

    By default this is the plain mean. It warns if the result is not `reliable`.

    Args:
        paths: files, folders or globs of checkpoints, or the folder that holds them.
        schedule: a decay for each step, or a schedule: rebuild the average that it would have had,
            with one update at each step. So `ema.HalfLife(n)` counts the checkpoints' steps.
        steps: the checkpoints' steps, in the order of `paths`, in place of those that they tell.
        last: use only this many, the newest.
        anneal: "linear", "sqrt" or "cosine": stand in for such a decay of the learning rate.
        coefficients: one for each checkpoint, in the order of `paths`. They are scaled to sum to 1.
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
    found = series.find(paths, steps, reader)
    if len(found.checkpoints) < 2:
        raise ValueError(f"{found.checkpoints[0].path} is the only checkpoint; give two or more")
    kept = found.oldest_first()
    if found.times is None and (last is not None or anneal is not None):
        raise ArgumentError(f"the order is unknown, as {found.why_no_steps}", "give {}", "steps")
    if last is not None:
        if not is_number(last) or last not in range(1, len(kept) + 1):
            problem = f"there are {len(kept)} checkpoints, so the last {last!r} cannot be taken"
            raise ArgumentError(
                problem, f"set {{}} to a whole number from 1 to {len(kept)}", "last"
            )
        kept = kept[-int(last) :]
    if coefficients is not None:
        given_for = found.only(sorted(kept))
        series.check_pairing(given_for, coefficients, "coefficients", risky=len(kept) > 2)
        by_place = dict(zip(sorted(kept), weighting.normalised(coefficients), strict=True))
        return CheckpointAverage(found.only(kept), [by_place[place] for place in kept], None)
    found = found.only(kept)
    if anneal is not None:
        times = found.steps or range(len(kept))
        return CheckpointAverage(found, weighting.of_annealing(anneal, times), None)
    if schedule is None:
        return CheckpointAverage(found, [1 / len(kept)] * len(kept), None)
    known = _steps_for_a_schedule(found)
    target = profiles.shares(as_schedule(schedule), known[-1])
    return CheckpointAverage(found, weighting.of_profile(target, known), target)


def _steps_for_a_schedule(found: Series) -> list[int]:
    if found.steps is None:
        raise ArgumentError(
            f"a decay needs the steps, but {found.why_no_steps}", "give {}, one for each", "steps"
        )
    if len(found.steps) < 2:
        raise ArgumentError("a decay needs two or more checkpoints", "raise {}", "last")
    if found.steps[-1] > MAX_STEPS:
        problem = f"the last step is {found.steps[-1]:,}, and a decay takes at most {MAX_STEPS:,}"
        raise ArgumentError(problem, "if that counts tokens or seconds, give {}", "steps")
    return found.steps
