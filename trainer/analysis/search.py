"""Scoring a grid of rebuilt averages."""

import shutil
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import ema
from ema.schedules import Schedule, encode
from trainer import console
from trainer.analysis.weights import Weights
from trainer.config.schema import Config
from trainer.errors import UserError, blaming
from trainer.store import plots
from trainer.store.loggers import EventWriter
from trainer.store.metrics import select
from trainer.store.run import Run
from trainer.train.averaging import decay_schedule

_WIDTHS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
_DECAYS = tuple(round(1 - rate / 10**power, 9) for power in range(1, 8) for rate in (1, 0.3))


def search(run: Run, config: Config, decays: list[float], widths: list[float]) -> None:
    weights = Weights(run, config)
    raw = weights.rebuild(ema.Constant(0))
    step, task = raw.step, weights.evaluator.task
    if not decays and not widths:
        decays, widths = [d for d in _DECAYS if 1 / (1 - d) <= step], list(_WIDTHS)
    with blaming("--decay"):
        grid = {f"posthoc-ema-{d:.12g}": ema.Constant(d) for d in sorted(decays)}
    schedules: dict[str, Schedule] = {
        n: decay_schedule(config.ema, c.decay) for n, c in grid.items()
    }
    with blaming("--sigma-rel"):
        schedules |= {f"posthoc-power-{width:.12g}": ema.Power(width) for width in sorted(widths)}

    rows: list[dict[str, Any]] = [
        _row("raw", ema.Constant(0), raw) | weights.score(raw.weights, "val")
    ]
    progress = console.ProgressBar(len(schedules), unit="average")
    for done, (name, schedule) in enumerate(schedules.items(), start=1):
        rebuilt = weights.rebuild(schedule, step)
        rows.append(
            _row(name, schedule, rebuilt) | weights.score(weights.finished(rebuilt.weights), "val")
        )
        progress.reach(done)
        progress.note(f"{name}: val {task.metric} {console.number(rows[-1]['val'][task.metric])}")
    progress.close()

    eligible = {row["weights"]: row["val"][task.metric] for row in rows if row["reliable"]}
    if not eligible:
        raise UserError("none of these averages can be rebuilt; give longer ones")
    winner = select(eligible, task.direction)
    state = raw.weights
    if winner in schedules:
        state = weights.finished(weights.rebuild(schedules[winner], step).weights)
    test = weights.score(state, "test")["test"]
    results = {"version": 1, "step": step, "metric": task.metric, "selected": winner, "test": test}
    run.write_json("posthoc.json", results | {"results": rows})
    _log(run, rows)
    metrics = plots.panel_metrics(rows[0]["val"], task.metric, task.metric_baselines)
    _draw(run, rows, metrics, winner)
    _print(run, rows, winner, test, step)


def _row(name: str, schedule: Schedule, rebuilt: ema.posthoc.Rebuilt) -> dict[str, Any]:
    return {
        "weights": name,
        "schedule": encode(schedule),
        "length": rebuilt.mean_age,
        "error": rebuilt.error,
        "reliable": rebuilt.reliable,
    }


def _families(rows: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    prefixes = {"decay": "posthoc-ema-", "sigma_rel": "posthoc-power-"}
    found = {k: [row for row in rows if row["weights"].startswith(p)] for k, p in prefixes.items()}
    return {family: members for family, members in found.items() if members}


def _log(run: Run, rows: list[dict[str, Any]]) -> None:
    """One TensorBoard run for each family, with the averaging length in place of the step."""
    shutil.rmtree(folder := run.path / "posthoc", ignore_errors=True)
    folder.mkdir()
    for family, members in _families(rows).items():
        writer = EventWriter(folder / family, first_step=0)
        for length, row in {round(r["length"]): r for r in members if r["reliable"]}.items():
            writer.scalars(length, "posthoc", row["val"] | {"predicted_error": row["error"]})
        writer.file.close()


def _draw(run: Run, rows: list[dict[str, Any]], metrics: list[str], winner: str) -> None:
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
            panel.annotate(
                value, point, offset, textcoords="offset points", ha="center", size=7, color=colour
            )
    if unsure := [points[row["weights"]] for row in rows if not row["reliable"]]:
        panel.plot(*np.array(unsure).T, "x", color="0.3", label="cannot be rebuilt")
    if winner != "raw":
        panel.plot(*points[winner], "ko", markersize=12, fillstyle="none", label="selected")
    panel.set(xscale="log", xlabel="averaging length: mean age in steps", title=f"val {metric}")
    plots.zoom(panel, [y for _, y in points.values()], keep=[points["raw"][1], points[winner][1]])


def _print(
    run: Run, rows: list[dict[str, Any]], winner: str, test: dict[str, float], step: int
) -> None:
    def note(row: dict[str, Any]) -> str:
        return (
            "<- selected" * (row["weights"] == winner) if row["reliable"] else "cannot be rebuilt"
        )

    header = ["weights", "length", "predicted error", *(f"val {name}" for name in test), ""]
    lines = [
        [
            r["weights"],
            f"{r['length']:,.0f}",
            f"{r['error']:.4f}",
            *map(console.number, r["val"].values()),
            note(r),
        ]
        for r in rows
    ]
    scores = ", ".join(f"{name} {console.number(value)}" for name, value in test.items())
    console.say(f"\n{console.table(header, lines)}\n\n{winner} at step {step} on test: {scores}")
    console.say(f"Plot:    {run}/posthoc.png")
    console.say(f"Export:  {run.command('export')} --weights {winner} -o model.safetensors")
