"""Pictures of curves."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from trainer.errors import as_config_error
from trainer.store.metrics import curves, end_of, figures
from trainer.store.run import Run

MARK = "Drawn by ema-trainer"
RAW_STYLE: dict[str, Any] = {"color": "0.45", "linewidth": 1.2}


def draw_run(
    run: Run, metric: str, baselines: Mapping[str, str], results: Mapping[str, Any]
) -> None:
    """`results` are those of the run's summary."""
    rows, selected = run.rows(), results["delivered"]
    last = next(row for row in reversed(rows) if row["split"] == "val")
    shown = panel_metrics(figures(last), metric, baselines)
    trained = next((figures(row) for row in rows if row["split"] == "train"), {})
    losses = [("train", name) for name in trained if name.rpartition("/")[2] == "loss"]
    wanted = [*(("val", name) for name in shown), *losses, ("ema", "distance")]
    found = {key: lines for key in wanted if (lines := curves(rows, *key))}
    gains = _gains(results, metric)
    figure, axes = panels(len(found) + bool(gains))
    styles = {name: {"color": f"C{n}"} for n, name in enumerate(list(found["val", metric])[1:])}
    for panel, ((split, name), lines) in zip(axes, found.items(), strict=False):
        for weights, line in lines.items():
            style = styles.get(weights, RAW_STYLE) | {"marker": "o" if len(line) == 1 else ""}
            steps = [end_of(weights, step, results) for step in line]
            panel.plot(steps, list(line.values()), label=weights, **style)
        if split == "val":
            point = selected["step"], selected["val"].get(name)
            panel.plot(*point, "ko", markersize=9, fillstyle="none", label="selected")
        if split == "val" and (baseline := baselines.get(name)) in last:
            panel.axhline(last[baseline], color="black", linestyle=":", label=baseline)
        title = "distance from raw, relative" if split == "ema" else f"{split} {name}"
        panel.set_title(title, y=1)  # with no y, matplotlib lays the ticks out once more to find it
        panel.set_xlabel("step")
        frame(panel, [list(line.values()) for line in lines.values()])
    if gains:
        _draw_gains(axes[-1], gains, styles)
        axes[-1].set_title(f"test {metric} minus raw's, with 95% intervals", y=1)
    axes[0].legend(frameon=False, fontsize="small")
    save(figure, run.path / "report.png")


def _gains(results: Mapping[str, Any], metric: str) -> dict[tuple[str, str], Mapping[str, float]]:
    """By the weights' name, and by what else their label has to say."""
    gains = {(name, ""): each[metric] for name, each in results.get("minus_raw", {}).items()}
    if verdict := results.get("verdict"):
        name, own = verdict["weights"], verdict["minus_raw"][metric]
        when = "" if own == gains[name, ""] else f" at step {verdict['step']}"
        gains[name, when] = own
        if "best_raw" in results:
            against = f"{when} minus raw at its best step, {results['best_raw']['step']}"
            gains[name, against] = verdict["minus_best_raw"][metric]
    return gains


def _draw_gains(
    panel: Axes, gains: Mapping[tuple[str, str], Mapping[str, float]], styles: Mapping[str, Any]
) -> None:
    panel.axvline(0, **RAW_STYLE)
    for place, ((name, more), gain) in enumerate(gains.items()):
        style = styles.get(name, RAW_STYLE)
        panel.plot([gain["low"], gain["high"]], [-place] * 2, "|-", **style)
        panel.plot(gain["mean"], -place, "o", **style)
        across = panel.get_yaxis_transform()
        panel.text(0.02, 0.2 - place, name + more, transform=across, size=8, parse_math=False)
    panel.set(yticks=[], ylim=(0.4 - len(gains), 0.8))
    panel.locator_params("x", nbins=5)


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
