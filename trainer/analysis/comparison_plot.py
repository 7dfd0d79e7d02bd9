"""The picture of a comparison: overlaid curves, and the metric against the decay."""

import re
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes

from trainer.analysis.comparison import Result
from trainer.store import plots


def draw(tables: list[list[Result]], path: Path) -> None:
    figure, axes = plots.panels(2 * len(tables), width=6.5, columns=2)
    figure.set_figheight(4.5 * len(tables))
    for results, left, right in zip(tables, axes[::2], axes[1::2], strict=True):
        # Passive averages leave training alone, so many groups have the very same raw curve.
        raws = {repr(r.curve): r for r in reversed(results) if r.weights == "raw"}
        averages = [result for result in results if result.weights != "raw"]
        _overlay(left, list(raws.values())[::-1], averages)
        _against_decay(right, list(raws.values()), averages)
    plots.save(figure, path)


def _overlay(panel: Axes, raws: list[Result], averages: list[Result]) -> None:
    for index, r in enumerate(raws + averages):
        alone = len(raws) == 1 and index == 0
        style = plots.RAW_STYLE if alone else {"linestyle": "--" if r.weights == "raw" else "-"}
        label = "raw" if alone else f"{r.weights}  {r.settings}"
        panel.plot(
            list(r.curve),
            list(r.curve.values()),
            label=label,
            marker="o" * (len(r.curve) == 1),
            **style,
        )
    panel.set(title=f"val {raws[0].metric}, mean over seeds", xlabel="step")
    plots.frame(panel, [list(result.curve.values()) for result in raws + averages])
    panel.legend(frameon=False, fontsize="x-small")


def _against_decay(panel: Axes, raws: list[Result], averages: list[Result]) -> None:
    lines: dict[str, dict[float, Result]] = defaultdict(dict)
    for result in averages:
        if result.decay is not None and result.decay < 1:
            others = re.sub(r"ema\.(decay|sigma_rel|half_life)=\S+", "", result.settings).strip()
            lines[others + " (unfinished)" * (not result.finished)][result.decay] = result
    panel.set_xscale("log")
    for label, line in lines.items():
        decays = sorted(line)
        means, spreads = [line[d].val_mean for d in decays], [line[d].val_std or 0 for d in decays]
        panel.errorbar(
            [1 / (1 - d) for d in decays],
            means,
            spreads,
            marker="o",
            capsize=3,
            label=label or "EMA",
        )
    for index, raw in enumerate(raws):
        panel.axhline(
            raw.val_mean, linestyle="--", label=None if index else "raw", **plots.RAW_STYLE
        )
    decays = sorted({decay for line in lines.values() for decay in line})
    panel.set(title=f"last val {raws[0].metric}", xlabel="decay")
    panel.set_xticks(
        [1 / (1 - d) for d in decays], [f"{d:.6g}" for d in decays], rotation=45 * (len(decays) > 6)
    )
    panel.set_xticks([], minor=True)
    if decays:
        panel.set_xlim(0.5 / (1 - decays[0]), 2 / (1 - decays[-1]))
    plots.frame(panel, [[result.val_mean for result in raws + averages]])
    panel.legend(frameon=False, fontsize="x-small")
