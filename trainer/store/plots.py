"""Pictures of curves."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from trainer.errors import as_config_error
from trainer.store.metrics import curves, figures
from trainer.store.run import Run

MARK = "Drawn by ema-trainer"
RAW_STYLE: dict[str, Any] = {"color": "0.45", "linewidth": 1.2}


def draw_run(
    run: Run, metric: str, baselines: Mapping[str, str], selected: Mapping[str, Any]
) -> None:
    rows = run.rows()
    last = next(row for row in reversed(rows) if row["split"] == "val")
    shown = panel_metrics(figures(last), metric, baselines)
    trained = next((figures(row) for row in rows if row["split"] == "train"), {})
    losses = [("train", name) for name in trained if name.rpartition("/")[2] == "loss"]
    wanted = [*(("val", name) for name in shown), *losses, ("ema", "distance")]
    found = {key: lines for key in wanted if (lines := curves(rows, *key))}
    figure, axes = panels(len(found))
    styles = {name: {"color": f"C{n}"} for n, name in enumerate(list(found["val", metric])[1:])}
    for panel, ((split, name), lines) in zip(axes, found.items(), strict=False):
        for weights, line in lines.items():
            style = styles.get(weights, RAW_STYLE) | {"marker": "o" if len(line) == 1 else ""}
            panel.plot(list(line), list(line.values()), label=weights, **style)
        if split == "val":
            point = selected["step"], selected["val"].get(name)
            panel.plot(*point, "ko", markersize=9, fillstyle="none", label="selected")
        if split == "val" and (baseline := baselines.get(name)) in last:
            panel.axhline(last[baseline], color="black", linestyle=":", label=baseline)
        title = "distance from raw, relative" if split == "ema" else f"{split} {name}"
        panel.set_title(title, y=1)  # with no y, matplotlib lays the ticks out once more to find it
        panel.set_xlabel("step")
        frame(panel, [list(line.values()) for line in lines.values()])
    axes[0].legend(frameon=False, fontsize="small")
    save(figure, run.path / "report.png")


def panel_metrics(metrics: Iterable[str], first: str, baselines: Mapping[str, str]) -> list[str]:
    """A baseline is a line across another metric's panel, and gets none of its own."""
    return sorted((m for m in metrics if m not in baselines.values()), key=lambda m: m != first)


def zoom(panel: Axes, values: Sequence[float], keep: Sequence[float]) -> None:
    """Let far outliers run off the panel, so that they do not flatten the rest."""
    if finite := sorted(filter(math.isfinite, values)):
        low, high = finite[len(finite) // 4], finite[-1 - len(finite) // 4]
        reach = 6 * (high - low)
        near = [v for v in finite if low - reach <= v <= high + reach or v in keep]
        if margin := 0.12 * (near[-1] - near[0]):
            panel.set_ylim(near[0] - margin, near[-1] + margin)


def panels(count: int, width: float = 5.0) -> tuple[Figure, list[Axes]]:
    columns = count if count <= 3 else math.ceil(count / 2)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(width * columns, 3.5 * rows))
    # Fixed margins: a layout engine draws everything twice, which is 3% of the default run.
    left, top = 0.13 / columns, 1 - 0.1 / rows
    figure.subplots_adjust(left, 0.15 / rows, 1 - left / 4, top, wspace=0.17, hspace=0.33)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def frame(panel: Axes, lines: Sequence[Sequence[float]]) -> None:
    """A log scale for values that span a wide range, so that late differences can be seen."""
    values = [value for line in lines for value in line if math.isfinite(value)]
    if values and min(values) > 0 and max(values) > 4 * min(values):
        panel.set_yscale("log")
        wide = max(values) > 100 * min(values)
        panel.yaxis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 3, 5, 7)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("")


def save(figure: Figure, path: Path) -> None:
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.title.set_parse_math(False)
    with as_config_error(str(path), ValueError):
        marked = path.suffix.lower() in (".png", ".svg")  # whose metadata comes first
        figure.savefig(path, dpi=110, metadata={"Title": MARK} if marked else None)
