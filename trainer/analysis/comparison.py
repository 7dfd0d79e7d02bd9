"""Grouping runs by the settings that differ, and their statistics over seeds."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import stats

from trainer import console
from trainer.config.schema import flatten
from trainer.errors import UserError
from trainer.store.claim import FREE_KEYS
from trainer.store.metrics import Curves, cost, curves
from trainer.store.run import Run

_IGNORED = {"seed", *FREE_KEYS, "train.log_every", "train.eval_every"} - {"task.root"}
# Scores are comparable only between runs that agree on these.
_SAME_DATA = ("task._target_", "task.data", "task.root", "task.env", "task.tokenizer")


@dataclass
class Result:
    """One of the weights of one group of runs."""

    settings: str
    weights: str
    decay: float | None
    metric: str
    direction: str
    step: int
    finished: bool
    seeds: int
    val_mean: float
    val_std: float | None
    test_mean: float | None
    test_std: float | None
    difference: float | None = None
    """The mean over seeds of this minus raw: on test, or on validation while unfinished."""
    margin: float | None = None
    """Half the width of the difference's 95% interval (paired t)."""
    within_noise: bool | None = None
    selected: bool = False
    curve: dict[int, list[float]] = field(default_factory=dict)
    """By step, each seed's validation metric."""


@dataclass
class _Record:
    run: Run
    settings: dict[str, Any]
    origin: dict[str, Any]
    summary: dict[str, Any]
    val: Curves
    test: Curves
    decays: Curves

    @property
    def finished(self) -> bool:
        return self.summary["status"] == "finished"


def compare(runs: list[Run]) -> list[list[Result]]:
    """One table for each task and data set."""
    tasks = defaultdict(list)
    for record in filter(None, map(_read, runs)):
        same = [
            v for k, v in record.settings.items() if k in _SAME_DATA or k.startswith("task.data.")
        ]
        tasks[repr(same)].append(record)
    if not (tables := list(filter(None, map(_table, tasks.values())))):
        raise UserError(
            "none of these runs has an evaluation yet; try again after train.eval_every steps"
        )
    return tables


def verdict(results: list[Result]) -> str:
    best = next(result for result in results if result.selected)
    split, score = ("test", best.test_mean) if best.finished else ("val", best.val_mean)
    name = f"{best.weights} ({best.settings})" if best.settings else best.weights
    text = f"Selected on validation: {name}, with {split} {best.metric} {console.number(score)}."
    if best.difference is None:
        return text
    side = "better" if cost(best.difference, best.direction) < 0 else "worse"
    text += f" That is {console.number(abs(best.difference))} {side} than raw"
    if best.within_noise is None:
        return f"{text}; one seed cannot tell that from noise, so add seed=0,1,2 with -m."
    place = "within" if best.within_noise else "beyond"
    return f"{text}, which is {place} the noise of {best.seeds} seeds."


def _read(run: Run) -> _Record | None:
    try:
        summary, rows = run.summary(), run.rows(note_damage=True)
        settings, origin = flatten(run.config().plain()), run.origin()
    except (UserError, OSError) as error:
        summary, rows = {"error": error}, []
    metric = summary.get("metric", "")
    val, test = curves(rows, "val", metric), {}
    for name, splits in summary["metrics"].items() if summary.get("status") == "finished" else ():
        # From the summary, which is written whole, where the log may have lost its end.
        last = {s: math.nan if m[metric] is None else m[metric] for s, m in splits.items()}
        val.setdefault(name, {})[summary["step"]] = last["val"]
        test[name] = {summary["step"]: last["test"]}
    if not val:
        console.warn(f"{run} is left out: {summary.get('error', 'it has no evaluation yet')}")
        return None
    if summary["status"] == "failed":
        console.warn(f"{run} failed, and counts as unfinished: {summary['error']}")
    return _Record(run, settings, origin, summary, val, test, curves(rows, "ema", "decay"))


def _table(records: list[_Record]) -> list[Result]:
    keys = dict.fromkeys(
        key for record in records for key in record.settings if key not in _IGNORED
    )
    differing = [key for key in keys if len({repr(r.settings.get(key)) for r in records}) > 1]
    groups: dict[Any, dict[int, _Record]] = defaultdict(dict)
    for record in records:
        # Unfinished seeds are compared among themselves, at the last step that all have reached.
        seeds = groups[repr([record.settings.get(key) for key in differing]), record.finished]
        if (twin := seeds.get(record.settings["seed"])) is not None:
            console.warn(f"{twin.run} is left out: {record.run} has the same settings and seed")
        seeds[record.settings["seed"]] = record
    members = [[seeds[seed] for seed in sorted(seeds)] for seeds in groups.values()]
    labels = _labels([group[0] for group in members], differing)
    results = [
        r for label, group in zip(labels, members, strict=True) for r in _results(label, group)
    ]
    candidates = [result for result in results if result.finished] or results
    if candidates:
        min(candidates, key=lambda result: cost(result.val_mean, result.direction)).selected = True
    return results


def _labels(records: list[_Record], differing: list[str]) -> list[str]:
    """The presets that differ, and the settings that differ for any other reason."""
    groups = dict.fromkeys(group for record in records for group in record.origin["choices"])
    presets = [g for g in groups if len({r.origin["choices"].get(g) for r in records}) > 1]
    chosen = [tuple(record.origin["choices"].get(group) for group in presets) for record in records]
    typed = {
        o.lstrip("+~").partition("=")[0] for record in records for o in record.origin["overrides"]
    }

    def own_cause(key: str) -> bool:
        seen = {
            (preset, repr(r.settings.get(key))) for preset, r in zip(chosen, records, strict=True)
        }
        return key in typed or len(seen) > len(set(chosen))

    shown = [key for key in differing if own_cause(key)]
    return [
        " ".join(
            [f"{'+' * (g == 'ema')}{g}={o}" for g, o in zip(presets, options, strict=True) if o]
            + [
                f"{k}={v}".replace(", ", ",")
                for k in shown
                if (v := record.settings.get(k)) is not None
            ]
        )
        for options, record in zip(chosen, records, strict=True)
    ]


def _results(label: str, group: list[_Record]) -> list[Result]:
    first, finished = group[0], group[0].finished
    names = [name for name in first.val if all(name in record.val for record in group)]
    steps = sorted(set.intersection(*(set(record.val[name]) for record in group for name in names)))
    if not steps:
        console.warn(f"{first.run} and its other seeds are left out: they share no evaluated step")
        return []
    step, results = steps[-1], []

    def scores(name: str, on_test: bool) -> Any:
        return np.array([(r.test if on_test else r.val)[name][step] for r in group])

    for name in names:
        nominal = re.fullmatch(r"ema-([\d.]+)(-[a-z_]+)?", name)
        decay = float(nominal[1]) if nominal else first.decays.get(name, {}).get(step)
        test = _mean_and_spread(scores(name, True)) if finished else (None, None)
        task = first.summary["metric"], first.summary["direction"]
        val = _mean_and_spread(scores(name, False))
        result = Result(label, name, decay, *task, step, finished, len(group), *val, *test)
        result.curve = {s: [record.val[name][s] for record in group] for s in steps}
        if name != "raw":
            result.difference, spread = _mean_and_spread(
                scores(name, finished) - scores("raw", finished)
            )
            if spread is not None:
                result.margin = (
                    float(stats.t.ppf(0.975, len(group) - 1)) * spread / math.sqrt(len(group))
                )
                result.within_noise = abs(result.difference) <= result.margin
        results.append(result)
    return results


def _mean_and_spread(values: Any) -> tuple[float, float | None]:
    return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None
