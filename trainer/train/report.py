"""What a finished run prints."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ema.posthoc import intervals
from trainer import console
from trainer.config.schema import Train
from trainer.store.metrics import end_of
from trainer.store.run import Run
from trainer.store.tensorboard import VALIDATION_CURVES
from trainer.train import gains
from trainer.train.state import AUTO, RAW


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
    if summary.get("minus_raw"):
        console.say(f"{_differences(summary['minus_raw'])}\n")
    if (best := summary["best"]) and (run.path / "checkpoints" / best["file"]).exists():
        score = f"val {summary['metric']} {console.number(best['value'])}"
        step = end_of(best["weights"], best["step"], summary)
        console.say(f"export gives {best['weights']} at step {step}, the best, with {score}")
    if winner := summary.get(AUTO):
        console.say(f"auto is {winner}, the best of the candidates in {run}/posthoc.png")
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
    if "verdict" in summary:
        console.say("\n".join(["", *_verdict(summary)]))


def _differences(minus_raw: dict[str, gains.Differences]) -> str:
    metrics = list(next(iter(minus_raw.values())))
    rows = [
        [name, *(str(gains.from_json(each[metric])) for metric in metrics), ""]
        for name, each in minus_raw.items()
    ]
    return console.table(["minus raw (95%)", *(f"test {name}" for name in metrics), ""], rows)


def _verdict(summary: dict[str, Any]) -> Iterator[str]:
    """The last sentence is the fairest: against raw's own best step, where that is an earlier."""
    verdict, metric = summary["verdict"], summary["metric"]
    ours, rivals = verdict["weights"], {"minus_raw": RAW}
    if verdict["step"] != summary["step"]:
        ours += f" at step {verdict['step']}"
    if best := summary.get("best_raw"):
        rivals = {
            "minus_raw": "raw's last step",
            "minus_best_raw": f"raw's best step ({best['step']})",
        }
    if summary["delivered"]["weights"] == RAW:
        yield "No average beat the raw weights on validation."
    for key, theirs in rivals.items():
        difference = gains.from_json(verdict[key][metric])
        yield intervals.sentence(ours, theirs, metric, difference, summary["direction"])


def _table(summary: dict[str, Any]) -> str:
    """The last step's weights, and the best ones if they are earlier."""
    metrics, step = summary["metrics"], summary["step"]
    rows = [{"weights": n, "step": end_of(n, step, summary), **m} for n, m in metrics.items()]
    best = summary.get("delivered") or summary["best"] or {}  # older runs did not score it on test
    same = (r for r in rows if (r["weights"], r["step"]) == (best.get("weights"), best.get("step")))
    if not (selected := next(same, None)) and "test" in best:
        rows.append(selected := best)
    if (raw := summary.get("best_raw")) and raw != selected:
        rows.append(raw)
    return console.metrics_table(rows, selected)
