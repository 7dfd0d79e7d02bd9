"""Compare runs and sweeps, finished or not: means over seeds, and paired differences from raw."""

import argparse
import csv
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from trainer import console
from trainer.errors import UserError
from trainer.store.run import Run, to_json

if TYPE_CHECKING:
    from trainer.analysis.comparison import Result


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m trainer compare", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_OR_SWEEP")
    parser.add_argument("--plot", type=Path, help="by default compare.png in the first folder")
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--json", type=Path)
    options = parser.parse_intermixed_args(arguments)
    runs: dict[Path, Run] = {}
    for folder in options.folders:
        if not (found := Run.find(folder.expanduser())):
            raise UserError(f"{folder} holds no runs; give a run's or a sweep's folder")
        runs |= {run.path: run for run in found}

    from trainer.analysis import comparison, comparison_plot

    tables = comparison.compare(list(runs.values()))
    for results in tables:
        console.say(f"{_table(results)}\n\n{comparison.verdict(results)}\n")
    plot = options.plot or options.folders[0].expanduser() / "compare.png"
    for path in filter(None, (plot, options.csv, options.json)):
        path.parent.mkdir(parents=True, exist_ok=True)
    records = [_record(result) for results in tables for result in results]
    if options.csv:
        _write_csv(options.csv, records)
    if options.json:
        options.json.write_text(to_json(records, indent=2) + "\n", encoding="utf-8")
    try:
        comparison_plot.draw(tables, plot)
        console.say(f"Plot: {plot}")
    except OSError as error:
        if options.plot:
            raise
        console.warn(f"{plot} is not saved ({error.strerror}); choose another with --plot")


def _table(results: list["Result"]) -> str:
    def spread(mean: float | None, deviation: float | None, sign: str = "") -> str:
        if mean is None:
            return "-"
        text = sign * (mean >= 0) + console.number(mean)
        return text if deviation is None else f"{text} ± {console.number(deviation)}"

    def notes(r: "Result") -> str:
        marks = {
            "<- selected": r.selected,
            "within noise": r.within_noise,
            "unfinished": not r.finished,
        }
        return ", ".join(mark for mark, holds in marks.items() if holds)

    metric = results[0].metric
    header = [
        "settings",
        "weights",
        "step",
        "seeds",
        f"val {metric}",
        f"test {metric}",
        "minus raw (95%)",
        "",
    ]
    rows = [
        [
            *(r.settings or "-", r.weights, str(r.step), str(r.seeds)),
            *(spread(r.val_mean, r.val_std), spread(r.test_mean, r.test_std)),
            *(spread(r.difference, r.margin, "+"), notes(r)),
        ]
        for r in results
    ]
    return console.table(header, rows, text_columns=2)


def _record(result: "Result") -> dict[str, object]:
    return {key: value for key, value in asdict(result).items() if key != "curve"}


def _write_csv(path: Path, records: list[dict[str, object]]) -> None:
    def cell(value: object) -> object:
        # A spreadsheet would take +ema=warmup for a formula; the apostrophe marks it as text.
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky else value

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in record.items()} for record in records)
