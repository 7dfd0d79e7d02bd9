"""Running the user's `--score` command, and reading its score and which way is better."""

import re
import shlex
import subprocess
from pathlib import Path

from trainer.config.values import direction_of
from trainer.errors import UserError, as_config_error

_NUMBER = re.compile(r"(?<![\w.@-])[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)(?![\w-])", re.I)
_WRAPPER = re.compile(r"tensor\(|np\.float\d+\(")  # how torch and numpy print a bare number
_ABBREVIATIONS = {"acc": "accuracy", "ppl": "perplexity", "fid": "frechet"}


class ScoreCommand:
    """Unless a `direction` is given, the name in its first score decides."""

    def __init__(self, text: str, direction: str | None) -> None:
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise UserError(f"--score: {str(error).lower()}; check its quotes") from None
        if not any("{}" in word for word in words):
            raise UserError(f"--score is {text!r}; put {{}} where the checkpoint's path goes")
        if shell := [word for word in words if re.fullmatch(r"\||&&|\|\||;|\d?[<>].*", word)]:
            problem = f"--score is not run by a shell, so {shell[0]} cannot work"
            raise UserError(f"{problem}; use a script")
        self._words, self.direction = words, direction

    def __call__(self, path: Path) -> float:
        """The number on the last line that the command prints for this checkpoint."""
        words = [word.replace("{}", str(path)) for word in self._words]
        with as_config_error("--score"):
            done = subprocess.run(
                words, capture_output=True, text=True, errors="replace", check=False
            )
        if done.returncode:
            said = (done.stderr or done.stdout).strip().splitlines()[-10:]
            problem = f"--score: {shlex.join(words)} ended with {done.returncode}"
            raise UserError("\n".join([problem, *said]))
        line = done.stdout.strip().rpartition("\n")[2]
        if len(numbers := [match[0] for match in _NUMBER.finditer(line)]) != 1:
            raise UserError(f"--score printed {line[:200]!r} last; make it print one number there")
        self.direction = self.direction or _direction(_NUMBER.sub("", line))
        return float(numbers[0])


def _direction(label: str) -> str:
    words = re.findall(r"[^\W\d]\w*", _WRAPPER.sub("", label.lower()))
    told = {direction_of(_ABBREVIATIONS.get(word, word)) for word in words} - {None}
    if words and len(told) != 1:
        problem = f"--score printed a figure named {' '.join(words)!r}"
        raise UserError(f"{problem}; say which way is better, with --direction min or max")
    return "max" if "max" in told else "min"
