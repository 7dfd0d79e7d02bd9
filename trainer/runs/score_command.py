"""Running the user's `--score` command, and reading its score and which way is better."""

import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trainer.config.values import direction_of
from trainer.errors import UserError, as_config_error

_NUMBER = r"(?<![\w.@-])[-+]?(?>(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)(?![\w-])"
# Colours, and what torch and numpy print around a number.
_DRESSING = re.compile(
    r"\x1b\[[\d;]*m|(tensor|np\.float\d+|array)\(\[?|, (device|dtype|grad_fn)=[^,)]+"
)
_ABBREVIATIONS = {"acc": "accuracy", "ppl": "perplexity", "fid": "frechet"}
# These say what was measured on, and do not turn a metric around as `neg` or `gain` would.
_NEUTRAL = re.compile(
    r"val|valid(ation)?|eval(uation)?|dev|test|train|mean|avg|average|final|the|on|set|is|top\d*|\d+"
)
_END_OF_A_FIELD = re.compile(r"[:=,;|│\]*{'\"]| - |\d\.\d+")
_HEADING = re.compile(r"(\[[a-z ]+\]|[a-z][a-z ]*:) (?=[a-z])", re.I)
_MOST_NAMES = 12


class ScoreCommand:
    """Unless a `direction` is given, the name of its score decides, where that is certain.

    Attributes:
        name: what it calls its score, which is known after the first call. It may be empty.
    """

    def __init__(self, text: str, direction: str | None, metric: str | None = None) -> None:
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise UserError(f"--score: {str(error).lower()}; check its quotes") from None
        if not any("{}" in word for word in words):
            raise UserError(f"--score is {text!r}; put {{}} where the checkpoint's path goes")
        if shell := [word for word in words if re.fullmatch(r"\||&&|\|\||;|\d?[<>].*", word)]:
            problem = f"--score is not run by a shell, so {shell[0]} cannot work"
            raise UserError(f"{problem}; use a script")
        self._words, self._metric, self.direction = words, metric, direction
        self.name: str | None = None

    def __call__(self, path: Path) -> float:
        words = [word.replace("{}", str(path)) for word in self._words]
        with as_config_error("--score"):
            done = subprocess.run(
                words, capture_output=True, text=True, errors="replace", check=False
            )
        if done.returncode:
            said = (done.stderr or done.stdout).strip().splitlines()[-10:]
            problem = f"--score: {shlex.join(words)} ended with {done.returncode}"
            raise UserError("\n".join([problem, *said]))
        reports = _reports(_DRESSING.sub("", done.stdout))
        if not reports:
            raise UserError("--score printed nothing; print the score to stdout, not to stderr")
        name, score = _score_in(reports, self._metric)
        if self.name not in (None, name):
            problem = f"--score printed {self.name!r} for one candidate, and {name!r} for another"
            raise UserError(f"{problem}; name the score with --metric")
        implied = _certain_direction(name)
        is_confirmed = implied and self.direction in (None, implied)
        # The last of a block of figures is often its speed, and not what the direction is for.
        if name and self._metric is None and not is_confirmed and len(seen := _names(reports)) > 1:
            raise _several(seen)
        self.name, self.direction = name, self.direction or implied
        if self.direction is None:
            problem = f"--score printed {f'a figure named {name!r}' if name else 'a bare number'}"
            raise UserError(f"{problem}; say which way is better, with --direction min or max")
        return score


def _score_in(reports: list[str], metric: str | None) -> tuple[str, float]:
    """The one figure that is printed last, or the last one that is called `metric`."""
    if metric is not None:
        return metric, _named(metric, reports)
    last = reports[-1]
    if len(figures := _in_object(last) or _in_line(last)) == 1:
        return figures.popitem()
    if figures and all(figures):
        raise _several(list(figures))
    raise UserError(
        f"--score printed {last[:200]!r} last; make it print one number there, as in 'loss: 0.3' "
        "or in JSON, or name the figure with --metric"
    )


def _named(metric: str, reports: list[str]) -> float:
    more = r"[,/]\d| ?\([\d.]+\)"  # as in 4,500 or 0,9 or 90/100, or a batch's 0.8 (0.2)
    pattern = re.compile(rf"(?<![\w-]){re.escape(metric)}['\"]?[ :=|│%]+({_NUMBER})({more})?", re.I)
    for report in reversed(reports):
        if metric in (figures := _in_object(report)):
            return figures[metric]
        if not figures and (found := list(pattern.finditer(report))):
            _refuse_other_names(metric, found[-1], reports)
            problem = f"--score printed {report[:200]!r}"
            if len(found) > 1:
                fix = "give --metric the words before it too, as in 'val loss'"
                raise UserError(f"{problem}, which has {metric} more than once; {fix}")
            if found[0][2]:
                raise UserError(f"{problem}; make it print {metric} as a plain number")
            return float(found[0][1])
    known = _names(reports)
    fix = f"use one of {_listed(known)}" if known else f"make it print '{metric}: 0.3' to stdout"
    raise UserError(f"--metric is {metric}, but --score printed no such figure; {fix}")


def _refuse_other_names(metric: str, last: re.Match[str], reports: list[str]) -> None:
    """`test loss` or `Test: loss` stands for `loss` only if no other figure could be meant."""
    figures = [figure for report in reports for figure in last.re.finditer(report)]
    if not _words_before(last):
        if not _heading(last):
            return
        figures = [figure for figure in figures if not _words_before(figure)]
    names = list(dict.fromkeys(_heading(each) + _words_before(each) + metric for each in figures))
    if len(names) > 1:
        fix = "choose one with --metric, by a name that no later one ends in"
        raise UserError(f"--score printed {_listed(names)}; {fix}, or print it last, on its own")


def _heading(figure: re.Match[str]) -> str:
    """What its line is about, as in `Test: loss=0.3` or `[test] loss=0.3`."""
    found = _HEADING.search(figure.string, 0, figure.start() + 1)
    return found[0] if found else ""


def _words_before(figure: re.Match[str]) -> str:
    """The rest of its name, which starts after a separator or after another figure's value."""
    return _END_OF_A_FIELD.split(figure.string[: figure.start()])[-1].lstrip(" 0123456789%")


def _names(reports: list[str]) -> list[str]:
    seen = (name for report in reports for name in _in_object(report) or _in_line(report))
    return list(dict.fromkeys(filter(None, seen)))


def _listed(names: list[str]) -> str:
    """The last ones, since a score comes after any log."""
    return ", ".join(names if len(names) <= _MOST_NAMES else ["...", *names[-_MOST_NAMES:]])


def _several(names: list[str]) -> UserError:
    return UserError(f"--score printed {_listed(names)}; choose one with --metric")


def _reports(printed: str) -> list[str]:
    """The lines, with an object over several lines as one."""
    plain = re.sub(
        r"^{$.*?^}$", lambda whole: " ".join(whole[0].split()), printed, flags=re.M | re.S
    )
    return [" ".join(line.split()) for line in plain.splitlines() if line.strip()]


def _in_object(text: str) -> dict[str, float]:
    """YAML reads both JSON and a dict as Python prints it."""
    if text.startswith("{"):
        with suppress(yaml.YAMLError):
            return dict(_numbers(yaml.load(text, yaml.BaseLoader), ""))
    return {}


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _numbers(inner, f"{key}.{name}" if key else str(name))
    elif value == "null":  # which strict JSON has for a number that is not finite
        yield key, float("nan")
    elif isinstance(value, str) and re.fullmatch(_NUMBER, number := value.rstrip(")"), re.I):
        yield key, float(number)


def _in_line(line: str) -> dict[str, float]:
    """Only a known metric may have words after it, so 'Evaluated 500 samples' has no figure."""
    *pieces, rest = re.split(f"({_NUMBER})", line, flags=re.I)
    names = [re.split(r"[:=,;|\]*]", text.rstrip(" :="))[-1].strip(" %(") for text in pieces[::2]]
    if len(names) == 1 and re.search(r"\w", rest):
        names = [names[0] or rest.strip(" %")]
        if not _certain_direction(names[0]):
            return {}
    figures = dict(zip(names, map(float, pieces[1::2]), strict=True))
    return figures if len(figures) == len(names) else {}


def _certain_direction(name: str) -> str | None:
    words = [word for word in re.findall(r"[^\W_]+", name.lower()) if not _NEUTRAL.fullmatch(word)]
    return direction_of(_ABBREVIATIONS.get(words[0], words[0])) if len(words) == 1 else None
