"""Choosing among averages of checkpoints by the user's own evaluation."""

import math
import re
import shlex
import subprocess
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import ema
from trainer import console
from trainer.config.values import direction_of
from trainer.errors import UserError, blaming
from trainer.runs import average
from trainer.runs.average import Arguments
from trainer.store.metrics import select

_MOST_LENGTHS = 6
_NUMBER = re.compile(r"(?<![\w.@-])[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)(?![\w-])", re.I)
_WRAPPER = re.compile(r"tensor\(|np\.float\d+\(")  # of a bare number
_SHORT = {"acc": "accuracy", "ppl": "perplexity", "fid": "frechet"}


def grid(
    found: Arguments, asked: dict[str, Arguments], last: int | None, anneal: str | None
) -> dict[str, Arguments]:
    """The last checkpoint, and either what was asked for or a few lengths."""
    every = ema.average_checkpoints(**found, last=last)
    average.check_own(every.paths)
    candidates, count = average.plain(1, None), len(every.paths)
    if asked:
        return candidates | asked
    if every.steps and not anneal and count > 2:
        span = every.steps[-1] - every.steps[0]
        rates = [float(f"{(count - 1) / (span * n):.2g}") for n in _lengths(1, count / 2)]
        candidates |= average.scheduled({"decay": [round(1 - r, 12) for r in rates]}, last)
    else:
        for length in _lengths(2, count * 0.75):
            candidates |= average.plain(round(length), anneal)
    return candidates | average.plain(last, anneal)


def best(
    found: Arguments,
    candidates: dict[str, Arguments],
    command: list[str],
    output: Path,
    direction: str | None,
) -> str:
    """Each candidate is written beside `output`, scored, and deleted."""
    scores, errors = {}, {}
    output.parent.mkdir(parents=True, exist_ok=True)
    # All are planned first, so that a refusal comes before any score.
    planned = {name: ema.average_checkpoints(**found | own) for name, own in candidates.items()}
    for name, candidate in planned.items():
        with TemporaryDirectory(".partial", ".", output.parent) as aside:
            with warnings.catch_warnings(action="ignore"):  # the table has the error
                average.save(candidate, path := Path(aside, output.name).absolute())
            scores[name], label = _score(command, path)
        errors[name], direction = candidate.error, direction or _direction(label)
        console.say(f"{len(scores)}/{len(candidates)}  {name}: {scores[name]:.6g}")
    if all(map(math.isnan, scores.values())):
        raise UserError("--score printed nan for every candidate; check the command")
    winner = select(scores, str(direction))
    rows = [
        [name, f"{errors[name]:.4f}", f"{score:.6g}", "<- selected" * (name == winner)]
        for name, score in scores.items()
    ]
    better = f"score ({'lower' if direction == 'min' else 'higher'} is better)"
    console.say(f"\n{console.table(['average', 'predicted error', better, ''], rows)}\n")
    return winner


def _lengths(shortest: float, longest: float) -> list[float]:
    """Each is twice the one before, or more if there would be too many."""
    factor = max(2, (longest / shortest) ** (1 / (_MOST_LENGTHS - 1)))
    lengths = (shortest * factor**power for power in range(_MOST_LENGTHS))
    return [length for length in lengths if length < longest + 1e-6]


def _score(command: list[str], path: Path) -> tuple[float, str]:
    """The number on the last line that the command prints, and the rest of that line."""
    words = [word.replace("{}", str(path)) for word in command]
    with blaming("--score"):
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = "\n".join((done.stderr or done.stdout).strip().splitlines()[-10:])
        raise UserError(
            f"--score: {shlex.join(words)} ended with {done.returncode}\n{said}".strip()
        )
    line = done.stdout.strip().rpartition("\n")[2]
    if len(numbers := [match[0] for match in _NUMBER.finditer(line)]) != 1:
        raise UserError(f"--score printed {line[:200]!r} last; make it print one number there")
    return float(numbers[0]), _NUMBER.sub("", line)


def _direction(label: str) -> str:
    words = re.findall(r"[^\W\d]\w*", _WRAPPER.sub("", label.lower()))
    told = {direction_of(_SHORT.get(word, word)) for word in words} - {None}
    if words and len(told) != 1:
        problem = f"--score printed a figure named {' '.join(words)!r}"
        raise UserError(f"{problem}; say which way is better, with --direction min or max")
    return "max" if "max" in told else "min"
