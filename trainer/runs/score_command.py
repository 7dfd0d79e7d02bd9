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

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
# A name, if any, and then a number, which torch and numpy print inside their own brackets.
_FIGURE = re.compile(
    rf"(?:(?P<name>[^\W\d][^:=,;|]*?)\s*[:=\s]\s*)?"
    rf"(?:(?:tensor|np\.float\d+|array)\(\[?)?(?P<number>{_NUMBER})\]?\)?\s*%?",
    re.I,
)
_OF_A_TENSOR = re.compile(r", (device|dtype|grad_fn)=[^,)]+")
_ABBREVIATIONS = {"acc": "accuracy", "ppl": "perplexity", "fid": "frechet"}
# These say what was measured on, and do not turn a metric around as `neg` or `gain` would.
_NEUTRAL = re.compile(
    r"val|valid(ation)?|eval(uation)?|dev|test|train|mean|avg|average|final|the|on|set|is|top\d*|\d+"
)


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
        name, score = _score_in(done.stdout.strip().splitlines(), self._metric)
        if self.name not in (None, name):
            problem = f"--score printed {self.name!r} for one candidate, and {name!r} for another"
            raise UserError(f"{problem}; name the score with --metric")
        self.name, self.direction = name, self.direction or _certain_direction(name)
        if self.direction is None:
            problem = f"--score printed {f'a figure named {name!r}' if name else 'a bare number'}"
            raise UserError(f"{problem}; say which way is better, with --direction min or max")
        return score


def _score_in(lines: list[str], metric: str | None) -> tuple[str, float]:
    """The one figure that is printed last, or the last one that is called `metric`."""
    reports = _reports(lines)
    if metric is None:
        if len(figures := next(reports, {})) == 1:
            return figures.popitem()
        if figures and all(figures):
            raise UserError(f"--score printed {', '.join(figures)}; choose one with --metric")
        raise UserError(
            f"--score printed {''.join(lines[-1:])[:200]!r} last; make it print one number there, "
            "as in 'loss: 0.3' or in JSON, or name a figure of an earlier line with --metric"
        )
    seen: list[str] = []
    for figures in reports:
        if metric in figures:
            return metric, figures[metric]
        seen += filter(None, figures)
    known = f"use one of {', '.join(list(dict.fromkeys(seen))[:20])}" if seen else "it prints none"
    raise UserError(f"--metric is {metric}, but --score printed no such figure; {known}")


def _reports(lines: list[str]) -> Iterator[dict[str, float]]:
    """The figures by name, in each line or JSON object, from the last to the first."""
    end = len(lines)
    while end:
        start = end - 1
        if lines[start] == "}":  # an object over several lines
            start = max((i for i in range(end) if lines[i].startswith("{")), default=start)
        text, end = "\n".join(lines[start:end]).strip(), start
        yield _in_object(text) if text.startswith("{") else _in_line(text)


def _in_object(text: str) -> dict[str, float]:
    """YAML reads both JSON and a dict as Python prints it."""
    with suppress(yaml.YAMLError):
        return dict(_numbers(yaml.load(text, yaml.BaseLoader), ""))
    return {}


def _numbers(value: Any, key: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _numbers(inner, f"{key}.{name}" if key else str(name))
    elif value == "null":  # which strict JSON has for a number that is not finite
        yield key, float("nan")
    elif isinstance(value, str) and (figure := _FIGURE.fullmatch(value)) and not figure["name"]:
        yield key, float(figure["number"])


def _in_line(line: str) -> dict[str, float]:
    """Only a known metric may have words after it, so 'Evaluated 500 samples' has no figure."""
    figures: dict[str, float] = {}
    name, rest = "", _OF_A_TENSOR.sub("", line[:2000])
    while figure := _FIGURE.match(rest):
        name, rest = figure["name"] or "", rest[figure.end() :].lstrip(" \t,;|")
        if name in figures or (figures and not name):
            return {}
        figures[name] = float(figure["number"])
    is_remark = _certain_direction(name) and not re.search(r"\d", rest)
    return figures if not rest or is_remark else {}


def _certain_direction(name: str) -> str | None:
    words = [word for word in re.findall(r"[^\W_]+", name.lower()) if not _NEUTRAL.fullmatch(word)]
    return direction_of(_ABBREVIATIONS.get(words[0], words[0])) if len(words) == 1 else None
