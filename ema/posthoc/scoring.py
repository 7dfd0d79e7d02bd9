"""Calling a user's score: alike for all weights, and with one result on all ranks."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ema.posthoc import intervals


class Part(NamedTuple):
    """One rank's score."""

    value: float
    samples: NDArray[np.float64] | None = None
    """The score of each sample or batch, if those are known."""
    sizes: NDArray[np.float64] | None = None
    """The size of each batch."""


Score = Sequence[Part]
"""Every rank's part."""


def as_part(result: Any, direction: str) -> Part:
    """What a user's function returned."""
    fix = "return one number, or a tensor with one for each sample"
    unfit = ValueError(f"the score is a {type(result).__name__}; {fix}")
    if isinstance(result, tuple):  # such as a loss and an accuracy
        raise unfit
    try:
        values = torch.as_tensor(result, dtype=None if hasattr(result, "dtype") else torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise unfit from None
    if values.dtype == torch.bool and direction == "min":
        fix = "pass direction='max' if true is a right answer, or else return it as floats"
        raise ValueError(f"the score is true or false, and would be minimised; {fix}")
    values = values.detach().cpu().double()
    if values.ndim == 0:
        return Part(float(values))
    samples = (values.flatten(1).mean(1) if values.ndim > 1 else values).numpy().copy()
    return Part(float(values.mean()), samples)


def value(score: Score) -> float:
    """The mean over the ranks, each by its number of samples."""
    counts = [1 if part.samples is None else len(part.samples) for part in score]
    if not sum(counts):
        raise ValueError("the score has no samples; check that its data is not used up")
    if len({part.value for part in score}) == 1:
        return score[0].value
    return sum(n * part.value for n, part in zip(counts, score, strict=True) if n) / sum(counts)


def difference(ours: Score, theirs: Score) -> intervals.Difference:
    """Ranks that all scored the same samples count once, and others count as shards."""
    mean = value(ours) - value(theirs)
    if any(part.samples is None for part in (*ours, *theirs)):
        return intervals.Difference(mean)
    own, other = ([np.asarray(part.samples) for part in score] for score in (ours, theirs))
    alike = all(np.array_equal(each, side[0]) for side in (own, other) for each in side)
    counted = 1 if alike else len(ours)
    a, b = np.concatenate(own[:counted]), np.concatenate(other[:counted])
    if ours[0].sizes is None or len(a) != len(b):
        return intervals.paired(mean, [a], [b])
    sizes = np.concatenate([np.asarray(part.sizes) for part in ours[:counted]])
    of_batches = float(np.average(a - b, weights=sizes))
    if np.ptp(sizes):  # each batch's influence on that mean
        a, b = sizes / sizes.mean() * (a - b - of_batches), np.zeros_like(b)
    found = intervals.paired(mean, [a], [b])
    # The batches tell nothing of a metric that is not their mean, such as an AUC.
    adds_up = abs(of_batches - mean) <= 0.1 * (found.high - found.low) + 1e-6
    return found if adds_up else intervals.Difference(mean)


@contextmanager
def evaluation_weights(optimizers: Iterable[Any]) -> Iterator[None]:
    """Schedule-Free trains at other weights than its result, which would flatter an average.

    Such an optimizer stays in eval mode. Inside, a score's own calls cannot move the weights.
    """
    with ExitStack() as undo:
        for optimizer in optimizers:
            if all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval")):
                optimizer.eval()
                for mode in ("train", "eval"):
                    vars(optimizer)[mode] = lambda: None
                    undo.callback(vars(optimizer).pop, mode)
        yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. The modes and the global random states come back."""
    modes = {module: module.training for module in model.modules()}
    restore_random_state = random_state(next(model.parameters()).device)
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        restore_random_state()
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def random_state(device: torch.device) -> Callable[[], None]:
    """A function that puts the global generators back to where they are now."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    accelerator = backend.get_rng_state(device) if backend else None

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if backend:
            backend.set_rng_state(accelerator, device)

    return restore
