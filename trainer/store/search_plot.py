"""A post-hoc search, as a picture and for TensorBoard. The rows are those of posthoc.json."""

import math
import shutil
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import LogLocator

from trainer.store import plots
from trainer.store.metrics import cost
from trainer.store.run import Run
from trainer.store.tensorboard import TensorBoard

Rows = list[dict[str, Any]]

_SELECTED: dict[str, Any] = {"color": "black", "marker": "o", "markersize": 15, "fillstyle": "none"}


def _by_end(rows: Rows) -> dict[int, Rows]:
    """The rebuilt averages, shortest first."""
    found = defaultdict(list)
    for row in sorted((row for row in rows if row["length"] is not None), key=_place):
        found[row["step"]].append(row)
    return found


def _place(row: dict[str, Any]) -> tuple[int, float]:
    return row["step"], max(row["length"], 0.5)


def log(run: Run, rows: Rows, winner: str) -> None:
    """The averages that end with the winner, or else last, with their length for the step."""
    shutil.rmtree(folder := run.path / "posthoc", ignore_errors=True)
    folder.mkdir()
    ends = _by_end(rows)
    end = next(row["step"] for row in rows if row["weights"] == winner)
    families = defaultdict(list)
    for row in ends.get(end) or ends[max(ends)]:
        families["decay" if "-ema-" in row["weights"] else "sigma_rel"].append(row)
    for family, members in families.items():
        writer = TensorBoard(folder / family, first_step=0)
        for length, row in {round(row["length"]): row for row in members}.items():
            values = row["val"] | {"predicted_error": row["error"]}
            writer.scalars(length, {f"posthoc/{name}": value for name, value in values.items()})


def draw(run: Run, rows: Rows, metric: str, direction: str, winner: str) -> None:
    figure, (left, right) = plots.panels(2, width=6.5)
    figure.set_figheight(figure.get_figheight() * 1.25)
    selected = next(row for row in rows if row["weights"] == winner)
    _draw_map(left, rows, metric, direction, selected)
    _draw_lengths(right, rows, metric, selected)
    plots.save(figure, run.path / "posthoc.png")


def _draw_map(panel: Axes, rows: Rows, metric: str, direction: str, selected: Any) -> None:
    """Each candidate at its end and its length. The colours spread over the better ones."""
    averages = [row for members in _by_end(rows).values() for row in members]
    scores = [row["val"][metric] for row in averages]
    ranked = sorted(filter(math.isfinite, scores), key=lambda score: cost(score, direction))
    better = ranked[: math.ceil(0.75 * len(ranked))] or [0]
    colours = "viridis_r" if direction == "min" else "viridis"
    steps, lengths = np.array(list(map(_place, averages))).T
    scale = Normalize(min(better), max(better))
    dots = panel.scatter(steps, lengths, s=70, c=scores, cmap=colours, norm=scale)
    extend = "max" if direction == "min" else "min"
    panel.figure.colorbar(dots, ax=panel, extend=extend, pad=0.02)
    if selected["length"] is not None:
        panel.plot(*_place(selected), **_SELECTED)
    panel.set(yscale="log", title=f"val {metric}: yellow is best", xlim=(0, None))
    panel.set(xlabel="the step at which the average ends", ylabel="length: mean age in steps")
    _plain_ticks(panel.yaxis)


def _draw_lengths(panel: Axes, rows: Rows, metric: str, selected: Any) -> None:
    """A line for each end, beside the weights that the run evaluated."""
    ends, evaluated = _by_end(rows), [row for row in rows if row["length"] is None]
    for row, style in zip(evaluated, ("--", ":", "-."), strict=False):
        panel.axhline(row["val"][metric], label=row["weights"], linestyle=style, **plots.RAW_STYLE)
    for end, members in ends.items():
        points = [(_place(row)[1], row["val"][metric]) for row in members]
        colour = colormaps["turbo"](0.1 + 0.8 * end / max(ends))
        panel.plot(*np.array(points).T, "o-", color=colour, markersize=4, label=f"ends at {end}")
    if selected["length"] is not None:
        panel.plot(_place(selected)[1], selected["val"][metric], **_SELECTED)
    title = f"val {metric}: {selected['weights']} is selected"
    panel.set(xscale="log", xlabel="length: mean age in steps", title=title)
    _plain_ticks(panel.xaxis)
    keep = [row["val"][metric] for row in (*evaluated, selected)]
    plots.zoom(panel, [row["val"][metric] for row in rows], keep)
    panel.legend(frameon=False, fontsize="x-small", ncols=2)


def _plain_ticks(axis: Any) -> None:
    axis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_formatter("")
