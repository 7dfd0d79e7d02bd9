"""Calling a user's score: alike for all weights, and with one result on all ranks."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ema import ranks
from ema.posthoc import intervals


class Part(NamedTuple):
    """One rank's score."""

    value: float
    samples: NDArray[np.float64] | None = None
    """The score of each sample or batch, if those are known."""
    sizes: NDArray[np.float64] | None = None
    """The size of each batch."""


Score = Sequence[Part]


def as_part(result: Any) -> Part:
    """What a user's function returned."""
    try:
        values = torch.as_tensor(result, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError, RuntimeError):
        problem = f"the score is a {type(result).__name__}"
        raise ValueError(
            f"{problem}; return a number, or a tensor with one for each sample"
        ) from None
    if values.ndim == 0:
        return Part(float(values))
    samples = (values.flatten(1).mean(1) if values.ndim > 1 else values).numpy().copy()
    return Part(float(values.mean()), samples)


def gathered(part: Part) -> Score:
    """Every rank must call this."""
    return ranks.gather(part)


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
    if all(np.array_equal(p.samples, s[0].samples) for s in (ours, theirs) for p in s):  # type: ignore[arg-type]
        ours, theirs = ours[:1], theirs[:1]
    return intervals.paired(value(ours) - value(theirs), _samples(ours), _samples(theirs))


def _samples(score: Score) -> intervals.Samples:
    """Nothing unless their mean is the score, as it is not for an AUC that is logged by batch."""
    known = [part.samples for part in score if part.samples is not None]
    if len(known) < len(score):
        return []
    samples = np.concatenate(known)
    if not (sizes := [part.sizes for part in score if part.sizes is not None]):
        return [samples]
    shares = np.concatenate(sizes) / np.concatenate(sizes).mean()
    mean = float((shares * samples).mean())
    if not math.isclose(mean, value(score), rel_tol=0.01, abs_tol=1e-6):
        return []
    return [samples if (shares == 1).all() else shares * (samples - mean)]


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
