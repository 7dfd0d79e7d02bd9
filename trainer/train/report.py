"""What a finished run prints."""

import shlex
from pathlib import Path
from typing import Any

from trainer import console
from trainer.config.schema import Train
from trainer.store.run import Run
from trainer.store.tensorboard import VALIDATION_CURVES
from trainer.train.state import AUTO


def finished_already(run: Run, summary: dict[str, Any], steps: int) -> None:
    message = f"{run} has finished already"
    if summary["step"] >= steps:  # else it stopped early, and `show` says how to go on
        message += f"; to go on: {run.command('resume')} train.steps=N"
    console.say(message)


def show(
    run: Run, summary: dict[str, Any], settings: Train, searched: bool, sweep: Path | None
) -> None:
    """The final scores, and where to look next. `searched` is `ema.search`."""
    console.say(f"\n{_table(summary)}\n")
    if (best := summary["best"]) and (run.path / "checkpoints" / best["file"]).exists():
        score = f"val {summary['metric']} {console.number(best['value'])}"
        console.say(
            f"export gives {best['weights']} at step {best['step']}, the best, with {score}"
        )
    if winner := summary.get(AUTO):
        console.say(f"auto is {winner}, the best of the averages in {run}/posthoc.png")
    if summary["step"] < settings.steps:
        waited = f"train.patience={settings.patience} evaluations without a new best"
        console.say(f"Stopped early at step {summary['step']}, after {waited}")
        console.say(f"To go on: {run.command('resume')} train.patience=N")
    if summary["skipped"]:
        console.say(f"Steps skipped for a non-finite loss or gradient: {summary['skipped']}")
    logs = "outputs" if Path(str(run)).parts[:1] == ("outputs",) else str(run)
    # From a sweep's own folder, TensorBoard names each run by what varies.
    console.say(f"Run:     {run}\nCurves:  tensorboard --logdir {shlex.quote(str(sweep or logs))}")
    console.say(f"         then open {VALIDATION_CURVES}")
    for picture in sorted((run.path / summary["selected"]).glob("*.png")):
        console.say(f"Picture: {run}/{summary['selected']}/{picture.name}, of the last step")
    if (run.path / "snapshots").exists() and not searched:
        console.say(f"Decays:  {run.command('posthoc')}")


def _table(summary: dict[str, Any]) -> str:
    """The last step's weights, and the best ones if they are earlier."""
    metrics, step = summary["metrics"], summary["step"]
    rows = [{"weights": name, "step": step, **scores} for name, scores in metrics.items()]
    best = summary.get("delivered") or summary["best"] or {}  # older runs did not score it on test
    same = (row for row in rows if best.get("step") == step and row["weights"] == best["weights"])
    if not (selected := next(same, None)) and "test" in best:
        rows.append(selected := best)
    return console.metrics_table(rows, selected)
