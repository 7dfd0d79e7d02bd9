"""Compare runs and sweeps, finished or not: means over seeds, and paired differences from raw."""

import argparse
import csv
import re
from pathlib import Path

from trainer import console
from trainer.errors import UserError

_OUR_TABLE = re.compile(rb'settings,weights,decay,|\[\s*{\s*"settings": .*\s*"weights": ')


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m trainer compare", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="RUN_OR_SWEEP")
    parser.add_argument(
        "--metric", metavar="NAME", help="by default the one that the runs select by"
    )
    better = "whether a lower or a higher metric is better; needed unless its name tells"
    parser.add_argument("--direction", choices=["min", "max"], help=better)
    parser.add_argument("--plot", type=Path, help="by default compare.png in the first folder")
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--force", action="store_true", help="replace files that are not ours")
    options = parser.parse_intermixed_args(arguments)

    from trainer.runs import comparison, comparison_plot, comparison_text
    from trainer.store import outputs, plots
    from trainer.store.run import Run, to_json

    runs: dict[Path, Run] = {}
    for folder in options.folders:
        if not (found := Run.find(folder.expanduser())):
            raise UserError(f"{folder} holds no runs; give a run's or a sweep's folder")
        runs |= {run.path: run for run in found}

    for flag in ("plot", "csv", "json"):
        if path := getattr(options, flag):
            setattr(options, flag, path := path.expanduser())
            outputs.check(path, f"--{flag}", runs.values(), options.force or _is_ours(path))

    tables = comparison.compare(list(runs.values()), options.metric, options.direction)
    for results in tables:
        console.say(f"{comparison_text.table(results)}\n\n{comparison_text.verdict(results)}\n")
    plot = options.plot or options.folders[0].expanduser() / "compare.png"
    for path in filter(None, (plot, options.csv, options.json)):
        path.parent.mkdir(parents=True, exist_ok=True)
    rows = [vars(result) for results in tables for result in results]
    records = [{key: value for key, value in row.items() if key != "curve"} for row in rows]
    if options.csv:
        _write_csv(options.csv, records)
    if options.json:
        options.json.write_text(to_json(records, indent=2) + "\n", encoding="utf-8")
    try:
        plots.save(comparison_plot.figure_of(tables), plot)
        console.say(f"Plot: {plot}")
    except OSError as error:
        if options.plot:
            raise
        console.warn(f"{plot} is not saved ({error.strerror}); choose another with --plot")


def _is_ours(path: Path) -> bool:
    """Whether `compare` wrote it, so that it may be drawn again."""
    from trainer.store.plots import MARK

    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2000)
    return bool(_OUR_TABLE.match(start)) or MARK.encode() in start or path.name == "compare.png"


def _write_csv(path: Path, records: list[dict[str, object]]) -> None:
    def cell(value: object) -> object:
        # A spreadsheet would take +ema=warmup for a formula; the apostrophe marks it as text.
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky else value

    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows({key: cell(value) for key, value in record.items()} for record in records)
