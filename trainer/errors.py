"""Errors that end a run with one short message and no traceback."""

import difflib
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

PACKAGES = ("ema", "tasks", "trainer")
_SHORTEST_SECRET = 6  # a shorter text would be found in any message
_NOT_THE_USERS = (
    *(f"{Path(__file__).parents[1] / package}{os.sep}" for package in PACKAGES),
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<"),
)
HIDDEN: set[str] = set()
"""The secrets that this process knows, which a library's error may quote."""


def masked(text: str) -> str:
    for secret in sorted(HIDDEN, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


class UserError(Exception):
    """Its message names the cause and the fix."""

    def __str__(self) -> str:
        return masked(super().__str__())


class Diverged(UserError):
    """Training stopped being finite, which a search takes for the worst of results."""


class Interrupted(BaseException):
    """A signal stopped the run, after a checkpoint. Like Ctrl-C, it ends a whole sweep."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@contextmanager
def as_config_error(key: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report a refused argument, a missing file or a missing library as a fault of this setting."""
    kinds = kinds or (ValueError, OSError, ImportError)
    try:
        yield
    except kinds as error:
        raise UserError(f"{key}: {error}{users_line(error)}") from error


def users_line(error: BaseException, others: tuple[str, ...] = _NOT_THE_USERS) -> str:
    """The last line of the user's own code that an error came through, if any, for a message."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(others)]
    return f" (in {own[-1].filename}, line {own[-1].lineno})" if own else ""


def last_line(error: BaseException) -> str:
    """The same for any code but torch's: an installed package may be the user's too."""
    return users_line(error, tuple(f"{path}{os.sep}" for path in sys.modules["torch"].__path__))


def suggest(word: str, known: Iterable[str]) -> str:
    known = list(known)
    near = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {near[0]}?" if near else f"use one of {', '.join(known)}"


def describe(error: BaseException) -> str:
    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
    return masked(f"{kind}{error}")
