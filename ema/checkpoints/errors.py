"""What can go wrong with a checkpoint, and how it is reported."""

import pickle
import pickletools
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from zipfile import BadZipFile, ZipFile, is_zipfile

# A damaged file makes torch's loader fail in any of these ways.
_DAMAGE = (
    *(RuntimeError, EOFError, OSError, LookupError, ValueError, TypeError, AttributeError),
    *(struct.error, pickle.UnpicklingError, BadZipFile),
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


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
        return f"{self.problem}; {self.fix.replace('{}', argument)}"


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
        if cause := _placeholder(path) or _other_pickler(path, error):
            raise ValueError(cause) from None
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
    damage = f"{path} is cut short or damaged; copy it again, or leave its checkpoint out"
    return _placeholder(path) or damage


def _placeholder(path: Path) -> str | None:
    """The message for a file that only stands where the weights should be."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
        if not start:
            return f"{path} is damaged, as it is empty; copy it again, or leave its checkpoint out"
        if start == _LFS_POINTER:
            return f"{path} is a Git LFS pointer, not the weights; fetch them with `git lfs pull`"
    return None


def _other_pickler(path: Path, error: Exception) -> str | None:
    """The message for a whole pickle that torch's `weights_only` loader does not understand."""
    if not re.search("Unsupported operand|dill", str(error)):
        return None
    try:
        with _open_pickle(path) as file:
            operations = [(op.name, str(value)[:20]) for op, value, _ in pickletools.genops(file)]
    except _DAMAGE:
        return None
    if any(value.startswith("dill._dill") for _, value in operations):
        how, argument = "dill", ", pickle_module=dill"
    elif operations[0][0] == "PROTO" and operations[0][1] != "2":
        how, argument = f"pickle protocol {operations[0][1]}", ""
    else:
        return None
    load = f"torch.load({str(path)!r}, weights_only=False{argument})"
    return (
        f"{path} was saved with {how}, which torch cannot read without running its code; if you "
        f"trust it, load it with {load}, and save its state dict with plain torch.save"
    )


@contextmanager
def _open_pickle(path: Path) -> Iterator[IO[bytes]]:
    if not is_zipfile(path):
        with path.open("rb") as file:
            yield file
        return
    with ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        with archive.open(pickles[0]) as record:
            yield record
