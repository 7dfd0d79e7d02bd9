"""A comparison as a table and a verdict."""

import math
from itertools import compress

from ema.posthoc import intervals
from trainer import console
from trainer.runs.comparison import Result
from trainer.store.metrics import cost

_NOTES = ("<- selected", "active", "within noise", "unfinished")
_LONGEST_LABEL = 70


def table(results: list[Result]) -> str:
    """Settings that are too long for a row get a number, and are listed below."""
    every = dict.fromkeys(result.settings for result in results)
    long = max(map(len, every)) > _LONGEST_LABEL
    labels = {s: f"[{n}]" if long else s or "-" for n, s in enumerate(every, start=1)}
    metrics = (f"{split} {results[0].metric}" for split in ("val", "test"))
    header = ["settings", "weights", "step", "seeds", *metrics, "minus raw (95%)", ""]
    rows = [[labels[result.settings], *_cells(result)] for result in results]
    lines = [f"Task: {results[0].task}", console.table(header, rows, text_columns=2)]
    if long:
        folders = {result.settings: result.folder for result in results}
        lines += ["", *(f"{labels[s]} {folders[s]}: {s}" for s in every)]
    return "\n".join(lines)


def _cells(r: Result) -> list[str]:
    notes = compress(_NOTES, (r.selected, r.active, r.within_noise, not r.finished))
    scores = _spread(r.val_mean, r.val_std), _spread(r.test_mean, r.test_std)
    difference = "-" if r.difference is None else f"{r.difference:+.3g}"
    if r.low is not None:
        difference += f" ({r.low:+.3g} to {r.high:+.3g})"
    return [r.weights, str(r.step), str(r.seeds), *scores, difference, ", ".join(notes)]


def _spread(mean: float | None, deviation: float | None) -> str:
    if mean is None:
        return "-"
    return console.number(mean) + ("" if deviation is None else f" ± {console.number(deviation)}")


def verdict(results: list[Result]) -> str:
    best = next(result for result in results if result.selected)
    lines = [_winner(best)]
    if best.best_raw_difference is not None:
        ends = (math.nan if end is None else end for end in (best.best_raw_low, best.best_raw_high))
        gain = intervals.Difference(best.best_raw_difference, *ends)
        words = intervals.sentence("It", "raw's best step", best.metric, gain, best.direction)
        lines.append(f"The raw weights were better before the last step. {words}")
    lines.append(f"Its run on {best.task}: {best.folder}")
    if any(result.active for result in results):
        lines.append(
            "Training read the averages marked active: another decay for one needs a new run, "
            "and raw is not what a run without it would give."
        )
    return "\n".join(lines)


def _winner(best: Result) -> str:
    split, score = ("test", best.test_mean) if best.finished else ("val", best.val_mean)
    short = 0 < len(best.settings) <= _LONGEST_LABEL
    name = f"{best.weights} ({best.settings})" if short else best.weights
    text = f"Selected on validation: {name}, with {split} {best.metric} {console.number(score)}."
    if best.difference is None:
        return text
    side = "better" if cost(best.difference, best.direction) < 0 else "worse"
    text += f" That is {console.number(abs(best.difference))} {side} than raw"
    if best.within_noise is None:
        return f"{text}; one seed cannot tell that from noise, so add seed=0,1,2 with -m."
    text += f", which is {'within' if best.within_noise else 'beyond'} the noise of"
    if best.samples is None:
        return f"{text} {best.seeds} seeds. That of the samples is not known."
    if best.seeds == 1:
        return f"{text} {best.samples:,} test samples. Another seed may gain more or less."
    return f"{text} {best.seeds} seeds and {best.samples:,} test samples."
