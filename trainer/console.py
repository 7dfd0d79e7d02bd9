"""What the user reads in the terminal. Only rank 0 speaks."""

import math
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from trainer.errors import masked
from trainer.parallel import ranks


def say(message: str) -> None:
    if ranks.IS_MAIN:
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: object, *_: Any, **__: Any) -> None:
    if ranks.IS_MAIN:
        tqdm.write(masked(f"warning: {message}"), file=sys.stderr)


@contextmanager
def short_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = warn
        yield


def number(value: float | None) -> str:
    value = math.nan if value is None else value
    return f"{value:.4f}" if 0.001 <= abs(value) < 10 or value == 0 else f"{value:.4g}"


def size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def counted(count: float, noun: str) -> str:
    """
    >>> counted(1, "epoch"), counted(2.5, "epoch"), counted(1200, "snapshot")
    ('1 epoch', '2.5 epochs', '1200 snapshots')
    """
    return f"1 {noun}" if count == 1 else f"{count:g} {noun}s"


def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first `text_columns` and the last column, which has notes, are aligned to the left."""
    sides = ["left"] * text_columns + ["right"] * (len(header) - text_columns - 1) + ["left"]
    return tabulate(rows, header, "plain", colalign=sides, disable_numparse=True)


def metrics_table(rows: Sequence[Mapping[str, Any]], selected: Any = None) -> str:
    """Each row has the `weights`, their `step`, and their metrics under `val` and `test`."""
    columns = [(split, name) for split in ("val", "test") for name in rows[0][split]]
    cells = [
        [
            row["weights"],
            "" if row["step"] is None else str(row["step"]),
            *(number(row[split].get(name)) for split, name in columns),
            "<- selected" if row is selected else "",
        ]
        for row in rows
    ]
    return table(["weights", "step", *(f"{split} {name}" for split, name in columns), ""], cells)


class ProgressBar(tqdm):
    """A bar on a terminal, and elsewhere a plain line for each note."""

    def __init__(self, total: int, done: int = 0, unit: str = "step", scaled: bool = False) -> None:
        hidden = not (sys.stderr.isatty() and ranks.IS_MAIN)
        super().__init__(
            total=total,
            initial=done,
            unit=unit,
            unit_scale=scaled,
            disable=hidden,
            dynamic_ncols=True,
        )
        self._unit, self._began = unit, time.monotonic()

    def note(self, done: int, text: str) -> None:
        if self.disable:
            say(f"{self._unit} {done}/{self.total}  {time.monotonic() - self._began:.0f}s  {text}")
        else:
            self.set_postfix_str(text, refresh=False)
