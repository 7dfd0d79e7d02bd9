"""What can go wrong with a checkpoint, and how it is reported."""

import pickle
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

# A damaged file makes torch's loader fail in any of these ways.
_DAMAGE = (
    *(RuntimeError, EOFError, OSError, LookupError, ValueError, TypeError, AttributeError),
    *(struct.error, pickle.UnpicklingError, BadZipFile),
)


class ArgumentError(ValueError):
    """The fix is an argument, which a command line may know under another name.

    Attributes:
        problem: what is wrong.
        fix: what to do, with {} for the argument.
        argument: its name in Python.
    """

    def __init__(self, problem: str, fix: str = "", argument: str = "") -> None:
        self.problem, self.fix, self.argument = problem, fix, argument
        super().__init__(self.message(f"`{argument}`") if fix else problem)

    def message(self, argument: str) -> str:
        return f"{self.problem}; {self.fix.format(argument)}"


class UndecidedError(ValueError):
    """Only the user knows how to read the file.

    Attributes:
        problem: what is unclear.
        choices: for each `format` that would settle it, what that format does.
    """

    def __init__(self, problem: str, choices: Mapping[str, str] | None = None) -> None:
        self.problem, self.choices = problem, dict(choices or {})
        super().__init__(self.message("format={!r}") if choices else problem)

    def message(self, setting: str) -> str:
        """`setting` is how the user sets a format, with {} for its name."""
        ways = (f"{setting.format(name)} {effect}" for name, effect in self.choices.items())
        return f"{self.problem}; {', and '.join(ways)}"


@contextmanager
def prefixed_with(path: object) -> Iterator[None]:
    """Puts a path before an error's message. The error keeps its type and its fields."""
    try:
        yield
    except ValueError as error:
        error.args = (f"{path}: {error}",)
        raise


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Turns the many errors of unpickling a file into one that names it."""
    try:
        yield
    except _DAMAGE as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(f"{path}: {would_run_code(needed[1])}") from None
        raise ValueError(
            f"{path} is damaged, or is neither a safetensors file nor one that torch reads with "
            "weights_only=True; if it is whole and you trust it, save a state dict from it"
        ) from None


def would_run_code(name: str) -> str:
    return (
        f"it holds a pickled {name}, and reading that would run code; "
        "if you trust the file, load it yourself and save a state dict from it"
    )


def cut_short(path: Path) -> str:
    return f"{path} is cut short or damaged; copy it again, or leave its checkpoint out"
