"""The picture of a comparison: overlaid curves, and the metric against the decay.

A colour is one curve, in both panels. A family is the settings that differ only in their decay;
where there are several, each has a hue, with a shade for each of its curves.
"""

import re
import textwrap
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainer.runs.comparison import Result
from trainer.store import plots

_HUES = ("Blues", "Oranges", "Greens", "Purples")
_CURVES_IN_A_FAMILY = {1: 9, 2: 5, 3: 4, 4: 3}  # by the number of families

Shown = list[tuple[Result, Any]]  # each with its colour


def figure_of(tables: list[list[Result]]) -> Figure:
    figure = Figure(figsize=(15, 5.8 * len(tables)), layout="constrained")
    rows = figure.subplots(len(tables), 2, squeeze=False)
    for results, (left, right) in zip(tables, rows, strict=True):
        families = defaultdict(list)
        for result in results:
            families[_family(result)].append(result)
        best = sorted(families, key=lambda name: min(map(Result.rank, families[name])))
        chosen = [members for name, members in families.items() if name in best[: len(_HUES)]]
        shown = _colour(chosen)
        _overlay(left, shown, results)
        _against_decay(right, shown, chosen)
        total = len(set(map(_identity, results)))
        count = f"the best {len(shown)} of {total} curves" if len(shown) < total else None
        legend: dict[str, Any] = {"frameon": False, "fontsize": "small", "alignment": "left"}
        labels = [line.get_label() for line in left.lines]
        right.legend(left.lines, labels, title=count, loc=2, bbox_to_anchor=(1, 1), **legend)
    return figure


def _family(result: Result) -> str:
    others = re.sub(r"ema\.(decay|sigma_rel|half_life)=\S+", "", result.settings)
    return " ".join([*others.split(), str(result.finished)])


def _identity(result: Result) -> str:
    """Passive averages leave training alone, so many settings have the very same raw curve."""
    return repr(result.curve if result.weights == "raw" else result)


def _colour(families: list[list[Result]]) -> Shown:
    """The best curves of each family, each average with its raw curve."""
    shown: dict[str, tuple[Result, Any]] = {}
    most = _CURVES_IN_A_FAMILY[len(families)]
    for members, hue in zip(families, _HUES, strict=False):
        raws = {result.settings: result for result in members if result.weights == "raw"}
        picked: dict[str, Result] = {}
        for result in sorted(members, key=Result.rank):
            pair = {_identity(r): r for r in (raws.get(result.settings, result), result)}
            if len(picked | pair) <= most:
                picked |= pair
        curves = [result for identity, result in picked.items() if identity not in shown]
        curves.sort(key=lambda result: (result.weights == "raw", result.decay or 0))
        colours: list[Any] = [*colormaps[hue](np.linspace(1, 0.4, len(curves)))[::-1]]
        if len(families) == 1:
            colours = [*(f"C{n}" for n in (0, 1, 2, 3, 4, 5, 6, 9)[: len(curves) - 1]), "0.35"]
        shown |= {_identity(r): (r, colour) for r, colour in zip(curves, colours, strict=True)}
    return list(shown.values())


def _overlay(panel: Axes, shown: Shown, results: list[Result]) -> None:
    means = []
    for result, colour in shown:
        steps, seeds = list(result.curve), np.array(list(result.curve.values()))
        means.append(seeds.mean(1))
        style = "o" if len(steps) == 1 else "--" if result.weights == "raw" else "-"
        panel.plot(steps, means[-1], style, color=colour, label=_label(result, results))
        panel.fill_between(steps, seeds.min(1), seeds.max(1), color=colour, alpha=0.13, lw=0)
    title = f"{results[0].task.partition(' ')[0]} val {results[0].metric}".strip()
    panel.set(title=f"{title}: mean and range over seeds", xlabel="step")
    plots.frame(panel, means)


def _label(result: Result, results: list[Result]) -> str:
    """A curve that several settings share is named by what they have in common."""
    sharing = [r.settings.split() for r in results if _identity(r) == _identity(result)]
    common = [word for word in result.settings.split() if all(word in s for s in sharing)]
    common = [word for word in common if word != result.weights.replace("ema-", "ema.decay=")]
    words = [result.weights]
    if result.active:
        words.append("(active)")
    words += common
    if not result.finished:
        words.append("(unfinished)")
    label = textwrap.fill(" ".join(words), 52, max_lines=2, subsequent_indent="  ")
    return label.replace("$", r"\$")  # or Matplotlib would read a formula


def _against_decay(panel: Axes, shown: Shown, families: list[list[Result]]) -> None:
    def place(result: Result) -> float:
        return 1 / (1 - result.decay) if result.decay is not None and result.decay < 1 else 0

    # Side by side, so that one family's range does not hide another's.
    shifts = {_family(f[0]): 1.03 ** (n - (len(families) - 1) / 2) for n, f in enumerate(families)}
    for members in families:  # in grey, since a colour is one curve
        # A line joins active averages with each other, and passive ones of the same training.
        trained_by = {r.settings: r.weights for r in members if r.active}
        lines = defaultdict(list)
        for r in filter(place, members):
            point = place(r) * shifts[_family(r)], r.val_mean
            lines[r.active or trained_by.get(r.settings)].append(point)
        for line in lines.values():
            panel.plot(*np.transpose(sorted(line)), ".-", color="0.75", linewidth=1)
    for result, colour in shown:
        seeds = result.curve[result.step]
        if result.weights == "raw":
            panel.axhline(result.val_mean, linestyle="--", color=colour)
            panel.axhspan(min(seeds), max(seeds), color=colour, alpha=0.08, lw=0)
        elif x := place(result) * shifts[_family(result)]:
            panel.vlines(x, min(seeds), max(seeds), color=colour)
            panel.plot(x, result.val_mean, "o", color=colour)
    ticks = {place(r): f"{r.decay:.6g}" for members in families for r in members if place(r)}
    places = sorted(ticks)[:: 1 + len(ticks) // 13]
    panel.set_xlim(min(ticks, default=1) / 2, max(ticks, default=1) * 2)
    panel.set(title=f"last val {families[0][0].metric}", xlabel="decay", xscale="log")
    panel.set_xticks(places, [ticks[x] for x in places], rotation=45 if len(places) > 6 else 0)
    panel.set_xticks([], minor=True)
    plots.frame(panel, [[result.val_mean for result, _ in shown]])
