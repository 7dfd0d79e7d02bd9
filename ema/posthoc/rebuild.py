"""Rebuilding the average of any schedule from a recording."""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ema.checks import check_count
from ema.posthoc import distances, profiles
from ema.posthoc.movement import MAX_ERROR, predicted_error
from ema.posthoc.snapshots import Recording
from ema.schedules import Decay, as_schedule


@dataclass(frozen=True)
class Rebuilt:
    """An average that `reconstruct` rebuilt, and how far to trust it.

    Example:
        >>> Rebuilt(weights={}, error=0.3, step=100).reliable
        False
    """

    weights: dict[str, Tensor]
    """The model's state dict, less any entry that is no tensor or is in `references`."""
    error: float
    """The predicted distance to the true average, over the raw weights' distance to it."""
    step: int
    """The update at which the schedule would have had this average."""
    mean_age: float = math.nan
    """The averaging length: how many steps old the weights in this average are, on average."""
    references: dict[str, str] = field(default_factory=dict)
    """By name, what a recorder's `refer` gave for the tensors that have not changed."""

    @property
    def reliable(self) -> bool:
        """Whether `error` is at most `MAX_ERROR`, so that the weights stand for their schedule."""
        return self.error <= MAX_ERROR


def reconstruct(
    folder: str | os.PathLike[str],
    schedule: Decay,
    step: int | None = None,
    *,
    resolve: Callable[[str], Tensor] | None = None,
) -> Rebuilt:
    """Rebuild from a recording the average that a schedule would have had.

    It warns if the result is not `reliable`.

    Args:
        folder: where a `Recorder` wrote its snapshots.
        schedule: a decay, a schedule, or any function of the update count.
        step: the update at which to rebuild the average; by default the last snapshot's.
        resolve: gives the tensor of a reference from the recorder's `refer`. It is asked only for
            the first value of a tensor that changed later, such as a layer that was unfrozen.

    Returns:
        A `Rebuilt`, with the weights and their predicted error.

    Raises:
        ValueError: if the folder has no snapshots or a damaged one, or `step` is after the last.

    Example:
        >>> import tempfile, torch, ema
        >>> model = torch.nn.Linear(1, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     recorder = ema.posthoc.Recorder(model, folder, snapshot_every=10)
        ...     for step in range(1, 101):
        ...         _ = torch.nn.init.constant_(model.bias, step)  # an optimizer step
        ...         recorder.update()
        ...     rebuilt = ema.posthoc.reconstruct(folder, 0.9)
        >>> rebuilt.reliable, round(rebuilt.weights["bias"].item()), round(rebuilt.mean_age)
        (True, 91, 9)
    """
    recording = Recording(Path(folder), resolve)
    last = recording.last.step
    step = last if step is None else check_count(step, "step", least=1)
    if step > last:
        raise ValueError(f"step is {step}, but the last snapshot is of step {last}")
    sizes, rounding = distances.measure(recording)
    recording = recording.until(step)
    bases, target = list(recording.bases), profiles.shares(as_schedule(schedule), step)
    sizes = sizes[:, : max(basis.step for basis in bases)]
    noise = sizes.new_tensor([0.0 if b.exponent == profiles.RAW else rounding for b in bases])
    coefficients = profiles.fit(bases, target, sizes[-1], noise)
    weights = recording.combine(coefficients.tolist(), step)
    held, rounding = profiles.combined(bases, coefficients), float(noise @ coefficients**2)
    to_raw = distances.to_raw(recording, weights, step)
    error = predicted_error(sizes, target, held, rounding, to_raw)
    references = {name: to for name, to in recording.raw.references.items() if name not in weights}
    rebuilt = Rebuilt(weights, error, step, profiles.mean_age(target), references)
    if not rebuilt.reliable:
        warnings.warn(
            f"this average cannot be rebuilt at step {step} (predicted error {error:.2g}); "
            "take snapshots more often, or track it live",
            stacklevel=2,
        )
    return rebuilt
