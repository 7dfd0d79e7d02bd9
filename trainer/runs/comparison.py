"""Grouping runs by the settings that differ, and their statistics over seeds."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ema.posthoc import intervals
from ema.posthoc.intervals import Samples
from trainer import console
from trainer.config import values
from trainer.config.schema import flatten
from trainer.config.secrets import is_secret_key
from trainer.errors import UserError
from trainer.store import sample_scores
from trainer.store.claim import FREE_KEYS
from trainer.store.metrics import Curves, cost, curves, end_of, figures, select
from trainer.store.run import Run

_IGNORED = {"seed", *FREE_KEYS, "train.log_every", "train.eval_every"} - {"task.root"}
# Scores are comparable only between runs that agree on these.
_SAME_DATA = r"task\.(_target_|data|data\..+|root|env|tokenizer|field)"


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
    """Half the width of the difference's 95% interval, from the noise of seeds and of samples."""
    within_noise: bool | None = None
    selected: bool = False
    active: bool = False
    """Whether training read this average, so that its decay shaped the run's other weights too."""
    low: float | None = None
    high: float | None = None
    """The ends of that interval, which for one seed's accuracy is not symmetric."""
    samples: int | None = None
    """The number of test samples, if the interval counts their noise."""
    best_raw_difference: float | None = None
    best_raw_low: float | None = None
    best_raw_high: float | None = None
    """The same against each seed's raw weights at their best step, if that was not the last."""
    task: str = ""
    folder: str = ""
    """That of the seed with the best validation score."""
    curve: dict[int, list[float]] = field(default_factory=dict)
    """By step, each seed's validation metric."""

    def rank(self) -> tuple[bool, float]:
        return not self.finished, cost(self.val_mean, self.direction)


@dataclass
class _Record:
    run: Run
    settings: dict[str, Any]
    origin: dict[str, Any]
    summary: dict[str, Any]
    val: Curves
    test: Curves
    decays: Curves
    finished: bool


def compare(
    runs: list[Run], metric: str | None = None, direction: str | None = None
) -> list[list[Result]]:
    """One table for each task, data set and metric. By default that is each run's own metric."""
    tasks = defaultdict(list)
    for record in filter(None, (_read(run, metric, direction) for run in runs)):
        tasks[_task(record.settings, record.summary)].append(record)
    if not (tables := list(filter(None, map(_compare_alike, tasks.values())))):
        if metric:
            raise UserError(f"none of these runs has a validation {metric}; change --metric")
        raise UserError("none of these runs has an evaluation yet; wait for train.eval_every steps")
    return tables


def task_of(run: Run) -> str:
    """The same for runs whose scores can be compared."""
    return _task(_settings(run), run.summary())


def _task(settings: dict[str, Any], summary: dict[str, Any]) -> str:
    same = [value for key, value in settings.items() if re.fullmatch(_SAME_DATA, key)]
    return repr([same, summary["metric"], summary["direction"]])


def _read(run: Run, metric: str | None, direction: str | None) -> _Record | None:
    try:
        summary, rows = run.summary(), run.rows(note_damage=True)
        settings, origin = _settings(run), run.origin()
    except (UserError, OSError) as error:
        summary, rows = {"error": error}, []
    known = next((list(figures(row)) for row in rows if row["split"] == "val"), [])
    if metric and known and metric not in known:
        console.warn(f"{run} is left out: it has no {metric}, but {', '.join(known)}")
        return None
    if known and metric not in (None, summary.get("metric")):
        if not (direction := direction or values.direction_of(str(metric))):
            raise UserError(f"is a lower or a higher {metric} better? Add --direction min or max")
        summary = summary | {"metric": metric}
    if direction:
        summary = summary | {"direction": direction}
    metric, done = summary.get("metric", ""), summary.get("status") == "finished"
    val, test = curves(rows, "val", metric), {}
    if done:  # the last scores come from the summary, since the log may have lost its end
        for name, splits in summary["metrics"].items():
            last = {s: math.nan if m[metric] is None else m[metric] for s, m in splits.items()}
            val.setdefault(name, {})[summary["step"]] = last["val"]
            test[name] = {summary["step"]: last["test"]}
    if not val:
        console.warn(f"{run} is left out: {summary.get('error', 'it has no evaluation yet')}")
        return None
    if summary["status"] == "failed":
        console.warn(f"{run} failed, and counts as unfinished: {summary['error']}")
    return _Record(run, settings, origin, summary, val, test, curves(rows, "ema", "decay"), done)


def _settings(run: Run) -> dict[str, Any]:
    """The config, with the values that the run chose itself where those change its result."""
    settings, used = flatten(run.config().plain()), run.read_json("model.json").get("metadata", {})
    settings = {key: value for key, value in settings.items() if not is_secret_key(key)}
    if settings.get("task.mean") is None and any(used.get("mean", ())):
        settings["task.mean"] = used["mean"]  # the weights' own
    if settings.get("task.image_size", ()) is None and "input_size" in used:
        settings["task.image_size"] = used["input_size"][-1]
    if settings["train.patience"] or any(str(v).endswith("OnPlateau") for v in settings.values()):
        settings["eval_every"] = settings["train.eval_every"]
    return settings


def _compare_alike(records: list[_Record]) -> list[Result]:
    keys = dict.fromkeys(key for r in records for key in r.settings if key not in _IGNORED)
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
    if results := list(chain.from_iterable(map(_results, labels, members))):
        min(results, key=Result.rank).selected = True
    return results


def _labels(records: list[_Record], differing: list[str]) -> list[str]:
    """The presets that differ, and the settings that differ for any other reason."""
    groups = dict.fromkeys(group for record in records for group in record.origin["choices"])
    presets = [g for g in groups if len({r.origin["choices"].get(g) for r in records}) > 1]
    chosen = [tuple(record.origin["choices"].get(group) for group in presets) for record in records]
    typed = {o.lstrip("+~").partition("=")[0] for r in records for o in r.origin["overrides"]}

    def is_independent(key: str) -> bool:
        """Whether the user set it, or it differs even between runs of the same presets."""
        seen = set(zip(chosen, (repr(r.settings.get(key)) for r in records), strict=True))
        return key in typed or len(seen) > len(set(chosen))

    def label(record: _Record) -> str:
        pairs = [("+ema" if g == "ema" else g, record.origin["choices"].get(g)) for g in presets]
        pairs += [(key, record.settings.get(key)) for key in shown]
        return " ".join(f"{k}={v}".replace(", ", ",") for k, v in pairs if v is not None)

    shown = list(filter(is_independent, differing))
    return list(map(label, records))


def _results(label: str, group: list[_Record]) -> list[Result]:
    first, finished = group[0], group[0].finished
    names = [name for name in first.val if all(name in record.val for record in group)]
    # A search's average exists only at the end of a finished run.
    tracked = [name for name in names if name != "auto" or not first.settings["ema.search"]]
    steps = sorted(set.intersection(*(set(r.val[name]) for r in group for name in tracked)))
    if not steps:
        console.warn(f"{first.run} and its other seeds are left out: they share no evaluated step")
        return []
    ends = [r.summary["step"] if finished else steps[-1] for r in group]  # seeds may stop early
    step, active, results = max(ends), first.run.active_average(), []

    def scores(name: str, on_test: bool) -> Any:
        lines = ((r.test if on_test else r.val)[name] for r in group)
        return np.array([line[end] for line, end in zip(lines, ends, strict=True)])

    for name in names if finished else tracked:
        nominal = re.fullmatch(r"ema-([\d.]+)(-[a-z_]+)?", name)
        decay = float(nominal[1]) if nominal else first.decays.get(name, {}).get(ends[0])
        test = _mean_and_spread(scores(name, True)) if finished else (None, None)
        task = first.summary["metric"], first.summary["direction"]
        val = _mean_and_spread(scores(name, False))
        result = Result(label, name, decay, *task, step, finished, len(group), *val, *test)
        result.active, result.task = name == active, _task_name(first)
        folders = dict(zip((str(record.run) for record in group), scores(name, False), strict=True))
        result.folder = select(folders, result.direction)
        result.curve = {
            s: [record.val[name][s] for record in group] for s in steps if name in tracked
        }
        result.step = max(end_of(name, end, r.summary) for r, end in zip(group, ends, strict=True))
        result.curve[result.step] = scores(name, False).tolist()
        if name != "raw":
            paired = scores(name, finished) - scores("raw", finished)
            _add_difference(result, paired.tolist(), _samples(group, name) if finished else [])
            if finished and any("best_raw" in record.summary for record in group):
                _add_against_best_raw(result, group, scores(name, True))
        results.append(result)
    return results


def _samples(
    group: list[_Record], name: str, at_best: bool = False
) -> list[tuple[Samples, Samples]]:
    """Each seed's scores for these weights and for raw. Empty unless all are of one test set."""

    def pair(record: _Record) -> tuple[Samples, Samples]:
        raw = sample_scores.BEST_RAW if at_best and "best_raw" in record.summary else "raw"
        load = partial(sample_scores.load, record.run, metric=record.summary["metric"])
        return load(name), load(raw)

    pairs = list(map(pair, group))
    sizes = {tuple(map(len, side)) for pair in pairs for side in pair}
    return pairs if len(sizes) == 1 and sizes != {()} else []


def _add_difference(
    result: Result, means: list[float], pairs: list[tuple[Samples, Samples]]
) -> None:
    found = intervals.over_seeds(means, pairs)
    result.difference = found.mean
    if not math.isnan(found.low):
        result.low, result.high, result.margin = found.low, found.high, (found.high - found.low) / 2
        result.within_noise = found.low <= 0 <= found.high
        result.samples = len(pairs[0][0][0]) if pairs else None


def _add_against_best_raw(result: Result, group: list[_Record], scores: Any) -> None:
    """So that the gain of stopping early is not credited to averaging."""
    raws = (r.summary.get("best_raw", r.summary["metrics"]["raw"]) for r in group)
    theirs = np.array([raw["test"][result.metric] for raw in raws], dtype=float)
    pairs = _samples(group, result.weights, at_best=True)
    found = intervals.over_seeds((scores - theirs).tolist(), pairs)
    result.best_raw_difference = found.mean
    if not math.isnan(found.low):
        result.best_raw_low, result.best_raw_high = found.low, found.high


def _task_name(record: _Record) -> str:
    """Its preset, and its data if the user chose that."""
    typed = {override.lstrip("+").partition("=")[0] for override in record.origin["overrides"]}
    data = [
        f"{k}={v}" for k, v in record.settings.items() if re.fullmatch(_SAME_DATA, k) and k in typed
    ]
    return " ".join(
        [record.origin["choices"].get("task") or record.settings["task._target_"], *data]
    )


def _mean_and_spread(scores: Any) -> tuple[float, float | None]:
    return float(scores.mean()), float(scores.std(ddof=1)) if len(scores) > 1 else None
