"""An average of checkpoints whose coefficients are chosen: summing it, and how far to trust it."""

import copy
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Self

from torch import Tensor

from ema.checkpoints import output, sets, stamps
from ema.checkpoints.base import Resized
from ema.checkpoints.lazy import OutputTensors
from ema.checkpoints.series import Series
from ema.checks import some
from ema.posthoc import adapters, blend, lora_mean, matching, movement, weighting
from ema.posthoc.blend import Progress

_NEGLIGIBLE = 1e-12  # checkpoints that together get less are not read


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
    """The checkpoints, oldest first, or a soup's ingredients in the order given."""
    steps: list[int] | None
    """Their steps, if those are known."""
    coefficients: list[float]
    """How much of each the average takes. They sum to 1."""
    is_soup: bool
    """Whether the checkpoints are of different runs, or have no order."""
    has_target: bool
    """Whether it stands for a schedule's average, which it may miss."""
    snapshot_steps: Sequence[int] = ()
    """If it is rebuilt from a folder of snapshots, their steps up to its own."""
    notes: list[str]
    """What else there is to know, in sentences. Summing the tensors may add to them."""

    def __init__(
        self,
        found: Series,
        coefficients: list[float],
        target: Tensor | None = None,
        wanted: str | None = None,
    ) -> None:
        """`target` has the shares of the true average, and `wanted` names a set of weights."""
        self.paths, self.steps = [saved.path for saved in found.checkpoints], found.steps
        self.coefficients, self.is_soup = coefficients, found.times is None
        self.has_target = target is not None
        self._found, self._target, self._wanted = found, target, wanted
        first = sum(total < _NEGLIGIBLE for total in accumulate(map(abs, coefficients)))
        end = max(place for place, value in enumerate(coefficients) if value) + 1
        if target is not None:  # predicting its error takes the newest three checkpoints
            first, end = max(0, min(first, len(self.paths) - 3)), len(self.paths)
        self._used = slice(first, end)
        self._read = found.checkpoints[self._used]
        self._last = self._read[-1]
        others = (saved for saved in (*self._read, *found.whole) if saved is not self._last)
        another = next(others, self._last)
        with stamps.unchanged(compared := [*self._read, another]):
            if refusals := [saved.refusal for saved in compared if saved.refusal]:
                raise ValueError(refusals[0])
            self._choice = choice = sets.choose(self._last, another, wanted)
            needed = set(self._sources_of(choice.weights.values()))
            self._matched = matching.match(self._read, needed)
            self._adapters = adapters.Adapters(
                self._read, self._matched, choice.stand_ins, self.is_soup
            )
        notes = [*found.notes, *self._last.notes, *choice.notes, *self._adapters.notes]
        self.notes = list(dict.fromkeys(notes))
        if unmatched := set(self._matched.unmatched) & set(self._sources_of(self._last.keys())):
            listed = some(sorted(unmatched))
            self.notes.append(f"Not in every checkpoint, and so taken from the last: {listed}.")
        if lost := self._matched.not_in_the_last:
            self.notes.append(f"Left out, as the last checkpoint lacks them: {some(lost, 3)}.")
        self._error: float | None = None

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The averaged weights, under the names and in the types that the last checkpoint has."""
        keys = self._choice.weights
        with stamps.unchanged(self._read):
            tensors = output.in_memory(self._last, keys.values(), self._resized())
            self._blend(tensors)
        return {name: tensors[key].load() for name, key in keys.items()}

    @property
    def error(self) -> float:
        """The predicted distance to the true average, over the last checkpoint's distance to it.

        Without a schedule, the coefficients define the average, and this is its rounding alone.
        It never says how well the model works.
        """
        if self._error is None:
            with stamps.unchanged(self._read):
                return self._blend({})
        return self._error

    @property
    def reliable(self) -> bool:
        """Whether `error` is at most `ema.posthoc.MAX_ERROR`."""
        return self.error <= movement.MAX_ERROR

    def of(self, places: Sequence[int]) -> "CheckpointAverage":
        """The plain mean of some of the checkpoints, by their places in `paths`."""
        coefficients = [1 / len(places)] * len(places)
        return CheckpointAverage(self._found.only(sorted(places)), coefficients, None, self._wanted)

    def without_target(self) -> Self:
        """Let its coefficients define it, as for a candidate that is judged by its score alone."""
        self._target, self.has_target = None, False
        return self

    def check(self) -> None:
        """Raises now what `save` would for adapters whose mean does not fit their rank."""
        if not self._adapters.can_grow:
            with stamps.unchanged(self._read):
                self._resized()

    def save(self, path: str | os.PathLike[str], progress: Progress | None = None) -> None:
        """Write the average, a chunk at a time, laid out like the last checkpoint.

        Args:
            path: a new file or folder. If it ends in .safetensors or .pt and the checkpoints are
                of another kind, it gets the weights alone, as one state dict.
            progress: is called with the number of elements that are done, and their total.

        Raises:
            ValueError: if `path` exists, a tensor is not finite, or a checkpoint has changed since
                it was opened. Nothing is written then.
        """
        output.check_free(path := Path(path).expanduser(), self.paths)
        if self._choice.refusal and output.keeps_the_layout(self._last, path):
            raise self._choice.refusal
        with (
            stamps.unchanged(self._read),
            output.on_disk(self._last, self._choice.weights, self._resized(), path) as tensors,
            stamps.unchanged(self._read),  # before the output gets its name
        ):
            self._blend(tensors, progress)

    def _sources_of(self, keys: Iterable[str]) -> list[str]:
        return [self._choice.stand_ins.get(key, key) for key in keys]

    @cached_property
    def _lora(self) -> lora_mean.LoraMean | None:
        if not self._adapters.layers:
            return None
        mean = lora_mean.LoraMean(self._adapters, self.coefficients[self._used])
        self._adapters.check_error(mean.error)
        self.notes += mean.notes(self._adapters.config)
        return mean

    def _resized(self) -> Resized:
        """All LoRA's factors if their rank changes, and else none."""
        factors, keys = self._lora.factors if self._lora else {}, self._last.keys()
        sources = zip(keys, self._sources_of(keys), strict=True)
        likes = {key: factors[source].like for key, source in sources if source in factors}
        changed = any(like.shape != self._last.get(key).like.shape for key, like in likes.items())
        return likes if changed else {}

    def _blend(self, tensors: OutputTensors, progress: Progress | None = None) -> float:
        matched, distances = self._matched, blend.Distances([0.0] * (len(self._read) - 1))
        if self._lora:
            factors = {name: [factor] for name, factor in self._lora.factors.items()}
            matched = matching.Matched(matched.sources | factors, matched.averaged - factors.keys())
            distances = copy.deepcopy(self._lora.distances)
        # A tensor that stands twice is written under its name as a weight, if it has one.
        keys = sorted(tensors, key=self._last.weights.__contains__)
        targets = dict(zip(map(tensors.__getitem__, keys), self._sources_of(keys), strict=True))
        measured = dict.fromkeys(self._sources_of(self._choice.weights.values()))
        blend.blend(matched, self.coefficients[self._used], targets, measured, distances, progress)
        if self._error is None:
            rounding = math.sqrt(distances.rounding / distances.to_last) if distances.to_last else 0
            self._error = rounding if self._target is None else self._predict(distances)
            if not self.reliable:
                warnings.warn(self._why_unreliable(rounding), stacklevel=3)
            if distances.between and not any(distances.between):
                problem = "the weights are the same in all the checkpoints"
                warnings.warn(f"{problem}, so this average is only a copy of them", stacklevel=3)
        return self._error

    def _why_unreliable(self, rounding: float) -> str:
        error = f"(predicted error {self.error:.2g})"
        if self._target is None or self.steps is None or rounding > 0.7 * self.error:
            precision = "number type and LoRA's rank" if self._lora else "number type"
            problem = f"the checkpoints differ too little for their {precision}"
            return f"{problem}, so rounding blurs this average {error}; take a longer one"
        advice = "a longer average would come closer"
        if self.steps[0] and (early := 1 - float(self._target[self.steps[0] - 1])) > 0.05:
            advice = f"{early:.0%} of it lies before the first"
        return (
            f"the checkpoints are too few or too far apart for this average {error}; {advice}. "
            "The result is still an average of them, but not the one that was asked for"
        )

    def _predict(self, distances: blend.Distances) -> float:
        assert self.steps is not None and self._target is not None
        points = [movement.Point(step) for step in self.steps[self._used]]
        sizes = movement.step_sizes(points, distances.between, len(self._target))
        held = weighting.shares(self.coefficients, self.steps)
        return movement.predicted_error(
            sizes, self._target, held, distances.rounding, distances.to_last
        )
