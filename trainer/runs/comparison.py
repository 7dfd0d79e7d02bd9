"""Grouping runs by the settings that differ, and their statistics over seeds."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, compress
from typing import Any

import numpy as np
from scipy import stats

from trainer import console
from trainer.config.schema import flatten
from trainer.config.secrets import is_secret_key
from trainer.errors import UserError
from trainer.store.claim import FREE_KEYS
from trainer.store.metrics import Curves, cost, curves
from trainer.store.run import Run

_IGNORED = {"seed", *FREE_KEYS, "train.log_every", "train.eval_every"} - {"task.root"}
# Scores are comparable only between runs that agree on these.
_SAME_DATA = r"task\.(_target_|data|data\..+|root|env|tokenizer|field)"
_NOTES = ("<- selected", "active", "within noise", "unfinished")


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
    active: bool = False
    """Whether training read this average, so that its decay shaped the run's other weights too."""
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


def compare(runs: list[Run]) -> list[list[Result]]:
    """One table for each task, data set and metric."""
    tasks = defaultdict(list)
    for record in filter(None, map(_read, runs)):
        tasks[_task(record.settings, record.summary)].append(record)
    if not (tables := list(filter(None, map(_compare_alike, tasks.values())))):
        raise UserError("none of these runs has an evaluation yet; wait for train.eval_every steps")
    return tables


def task_of(run: Run) -> str:
    """The same for runs whose scores can be compared."""
    return _task(_settings(run), run.summary())


def _task(settings: dict[str, Any], summary: dict[str, Any]) -> str:
    same = [value for key, value in settings.items() if re.fullmatch(_SAME_DATA, key)]
    return repr([same, summary["metric"], summary["direction"]])


def table(results: list[Result]) -> str:
    def spread(mean: float | None, deviation: float | None, sign: str = "") -> str:
        if mean is None:
            return "-"
        text = (sign if mean >= 0 else "") + console.number(mean)
        return text if deviation is None else f"{text} ± {console.number(deviation)}"

    def cells(r: Result) -> list[str]:
        notes = compress(_NOTES, (r.selected, r.active, r.within_noise, not r.finished))
        scores = spread(r.val_mean, r.val_std), spread(r.test_mean, r.test_std)
        last = spread(r.difference, r.margin, "+"), ", ".join(notes)
        return [r.settings or "-", r.weights, str(r.step), str(r.seeds), *scores, *last]

    metrics = (f"{split} {results[0].metric}" for split in ("val", "test"))
    header = ["settings", "weights", "step", "seeds", *metrics, "minus raw (95%)", ""]
    return console.table(header, list(map(cells, results)), text_columns=2)


def verdict(results: list[Result]) -> str:
    text = _winner(results)
    if any(result.active for result in results):
        text += (
            "\nTraining read the averages marked active: another decay for one needs a new run, "
            "and raw is not what a run without it would give."
        )
    return text


def _winner(results: list[Result]) -> str:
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
        settings, origin = _settings(run), run.origin()
    except (UserError, OSError) as error:
        summary, rows = {"error": error}, []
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
        result.active = name == active
        result.curve = {
            s: [record.val[name][s] for record in group] for s in steps if name in tracked
        }
        result.curve[step] = scores(name, False).tolist()
        if name != "raw":
            paired = scores(name, finished) - scores("raw", finished)
            result.difference, spread = _mean_and_spread(paired)
            if spread is not None:
                quantile = float(stats.t.ppf(0.975, len(group) - 1))
                result.margin = quantile * spread / math.sqrt(len(group))
                result.within_noise = abs(result.difference) <= result.margin
        results.append(result)
    return results


def _mean_and_spread(values: Any) -> tuple[float, float | None]:
    return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None
