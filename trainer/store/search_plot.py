"""The curves of a post-hoc search, as a picture and for TensorBoard."""

import shutil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from trainer.store import plots
from trainer.store.run import Run
from trainer.store.tensorboard import TensorBoard

_NOTE: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "size": 7}


def _families(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    prefixes = {"decay": "posthoc-ema-", "sigma_rel": "posthoc-power-"}
    found = {k: [row for row in rows if row["weights"].startswith(p)] for k, p in prefixes.items()}
    return {family: members for family, members in found.items() if members}


def log(run: Run, rows: list[dict[str, Any]]) -> None:
    """One TensorBoard run for each family, with the averaging length in place of the step."""
    shutil.rmtree(folder := run.path / "posthoc", ignore_errors=True)
    folder.mkdir()
    for family, members in _families(rows).items():
        writer = TensorBoard(folder / family, first_step=0)
        for length, row in {round(r["length"]): r for r in members if r["reliable"]}.items():
            values = row["val"] | {"predicted_error": row["error"]}
            writer.scalars(length, {f"posthoc/{name}": value for name, value in values.items()})


def draw(run: Run, rows: list[dict[str, Any]], metrics: list[str], winner: str) -> None:
    figure, axes = plots.panels(len(metrics), width=6.5)
    figure.set_figheight(figure.get_figheight() * 1.25)
    for panel, name in zip(axes, metrics, strict=True):
        _draw_metric(panel, rows, name, winner)
    axes[0].legend(frameon=False, fontsize="small")
    plots.save(figure, run.path / "posthoc.png")


def _draw_metric(panel: Axes, rows: list[dict[str, Any]], metric: str, winner: str) -> None:
    points = {row["weights"]: (max(row["length"], 0.5), row["val"][metric]) for row in rows}
    panel.axhline(points["raw"][1], label="raw", linestyle="--", **plots.RAW_STYLE)
    for index, (family, members) in enumerate(_families(rows).items()):
        colour, offset = f"C{index}", (0, -13 if index else 6)
        sure = np.array([points[row["weights"]] for row in members if row["reliable"]])
        panel.plot(*sure.reshape(-1, 2).T, "o-", color=colour, label=family)
        for row in members:
            value, point = row["weights"].split("-", 2)[2], points[row["weights"]]
            panel.annotate(value, point, offset, color=colour, **_NOTE)
    if unsure := [points[row["weights"]] for row in rows if not row["reliable"]]:
        panel.plot(*np.array(unsure).T, "x", color="0.3", label="cannot be rebuilt")
    if winner != "raw":
        panel.plot(*points[winner], "ko", markersize=12, fillstyle="none", label="selected")
    panel.set(xscale="log", xlabel="averaging length: mean age in steps", title=f"val {metric}")
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    panel.xaxis.set_major_formatter("{x:,.10g}")
    panel.xaxis.set_minor_formatter("")
    plots.zoom(panel, [y for _, y in points.values()], keep=[points["raw"][1], points[winner][1]])
