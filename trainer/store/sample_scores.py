"""Each test sample's score at the last step, which `compare` pairs across seeds."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any
from zipfile import BadZipFile

import numpy as np

from trainer import console
from trainer.store.run import SCORES_FILE, Run

BEST_RAW = "best:raw"


def save(run: Run, samples: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
    """`samples` has each group of values, by weights and metric."""
    from ema.files import atomic_write  # here, so that reading a run needs no torch

    arrays: dict[str, Any] = {
        f"{weights}/{metric}/{index}": values
        for weights, metrics in samples.items()
        for metric, groups in metrics.items()
        for index, values in enumerate(groups)
    }
    with atomic_write(run.path / SCORES_FILE) as partial, partial.open("wb") as file:
        np.savez_compressed(file, **arrays)


def load(run: Run, weights: str, metric: str) -> list[Any]:
    """Empty if the task gave no samples, or the run is older."""
    try:
        with np.load(run.path / SCORES_FILE) as arrays:
            keys = (f"{weights}/{metric}/{index}" for index in count())
            return [arrays[key] for key in takewhile(arrays.__contains__, keys)]
    except FileNotFoundError:
        return []
    except (BadZipFile, ValueError, EOFError):
        console.warn(f"{run}/{SCORES_FILE} is damaged, so the noise of its samples is not counted")
        return []
