"""splits.npz: what each split of a run's data holds. docs/formats.md describes it."""

from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ema.files import atomic_write
from tasks.history import SPLITS, Record
from trainer.errors import UserError
from trainer.store.run import SPLITS_FILE, Run


def save(run: Run, records: Sequence[Record]) -> None:
    arrays: dict[str, Any] = {}
    for number, record in enumerate(records):
        parts = {**record.samples, "inherited": record.inherited, "split_by": record.split_by}
        parts["given"] = np.array(record.given, str)
        arrays |= {f"{number}/{name}": np.asarray(part) for name, part in parts.items()}
    with atomic_write(run.path / SPLITS_FILE) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def load(run: Run) -> list[Record]:
    """A run of an older format has none until it is resumed."""
    path = run.path / SPLITS_FILE
    if run.older_format and not path.exists():
        return []
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return [
                Record(
                    {split: arrays[f"{number}/{split}"] for split in SPLITS},
                    arrays[f"{number}/inherited"],
                    arrays[f"{number}/split_by"].item(),
                    arrays[f"{number}/given"].tolist(),
                )
                for number in takewhile(lambda n: f"{n}/train" in arrays, count())
            ]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        raise UserError(f"{path} is missing or damaged; restore it from a backup") from None
