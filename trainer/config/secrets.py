"""Secrets stay in the environment. Settings hold `${oc.env:NAME}` until an object is built."""

import hashlib
import os
import re
import warnings
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from trainer.config.values import texts
from trainer.errors import HIDDEN, UserError

_PREFIX = "EMA_TRAINER_SECRET_"
_REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")
_SECRET_NAME = re.compile(
    r"(token|secret|pass(wd|word|phrase)|credentials?|authorization|(\b|_)auth"
    r"|(api|access|secret|private|account)[_-]?key)$|\b(credentials|secrets)\.",
    re.IGNORECASE,
)
_OF_A_VOCABULARY = re.compile(
    r"(\b|_)(pad|bos|eos|unk|eot|sep|cls|class|mask|special|start|end|stop|image|blank)_token$"
)
_IN_A_URL = re.compile(
    r"https?://[^/@\s]+@|://[^/@\s]*:[^/@\s]+@"
    r"|://\S*[?&][\w-]*(token|key|secret|password|sig|signature)=",
    re.IGNORECASE,
)
_OPEN_SECTIONS = re.compile(r"(task|model|optimizer|lr_schedule|loggers|phases|ema\.options)\.")
# These identify a run, so they are recorded even if they came from the environment.
_PUBLIC_KEYS = re.compile(r"task\.(root|data|env|field|tokenizer)|model\.(model_)?name|.*_target_")
_PLAIN_VALUE = re.compile(r"(?i)[-+\d.e]{0,12}|true|false|null")
_LOOKS_RANDOM = re.compile(r"(?i)(?=.*\d[a-z])[\w+/=-]{12,}")  # unlike `sales_2024`
_WORD_PIECE = re.compile(r".{1,5}|[<\[].*[>\]]")  # such as GO, <s> or [MASK]
_ROUNDS = 100_000  # a checksum is slow and has only 16 bits, so it does not give a value away
_DROPPED = object()


def is_secret_key(key: str) -> bool:
    named = _SECRET_NAME.search(key) and not _OF_A_VOCABULARY.search(key)
    return bool(named) and not key.endswith("_target_")


def concealed(settings: Any, key: str = "") -> Any:
    """A copy in which each secret that is written out has moved to the environment."""
    return _mapped(_conceal, settings, key)


def with_references(resolved: dict[str, Any], as_written: dict[str, Any]) -> dict[str, Any]:
    """Resolved settings, with references again for the secrets that came from the environment."""
    variables = {name for name in _VARIABLE.findall(repr(as_written)) if os.environ.get(name)}
    longest_first = sorted(variables, key=lambda name: -len(os.environ[name]))
    interpolated = {key for key, text in texts(as_written) if "${" in text}

    def refer(key: str, value: Any) -> Any:
        is_interpolated = any(f"{key}.".startswith(f"{each}.") for each in interpolated)
        if not (isinstance(value, str) and is_interpolated and _OPEN_SECTIONS.match(key)):
            return value
        names = {os.environ[name]: name for name in longest_first if _holds_a_secret(name, key)}
        if names:
            value = re.sub("|".join(map(re.escape, names)), lambda m: _refer(names[m[0]]), value)
        return _conceal(key, value)

    return _mapped(refer, resolved)


def revealed(settings: Any, key: str) -> Any:
    """A copy with the secrets themselves, for the object that takes them."""
    return _mapped(_reveal, settings, key)


def checksums(settings: dict[str, Any], salt: str) -> dict[str, str]:
    """Checksums of the variables that may be ordinary settings. A secret may be renewed."""
    pairs = ((key, name) for key, text in texts(settings) for name in _REFERENCE.findall(text))
    return {
        name: hashlib.pbkdf2_hmac("sha256", os.fsencode(value), salt.encode(), _ROUNDS)[:2].hex()
        for key, name in pairs
        if (value := os.environ.get(name)) is not None and not _named_as_a_secret(name, key)
    }


def check_unchanged(settings: dict[str, Any], salt: str, recorded: dict[str, str]) -> None:
    for name, checksum in checksums(settings, salt).items():
        if recorded.get(name, checksum) != checksum:
            raise UserError(
                f"the variable {name} has another value than when the run began; set it back or, "
                'for a renewed secret, remove it from "environment" in the run\'s run.json'
            )


def _conceal(key: str, value: Any) -> Any:
    # A short number under `token` is a vocabulary id.
    is_pin = type(value) is int and ("pass" in key.rpartition(".")[2] or value >= 10**7)
    if not (isinstance(value, str) or is_pin) or (text := str(value)) in ("", "???"):
        return value
    if "${" in text or os.path.exists(text):  # noqa: PTH110 (a Path raises for a long text)
        return value
    if key.endswith("_token") and _WORD_PIECE.fullmatch(text):
        return value
    is_a_key = key.lower().endswith("key") and _LOOKS_RANDOM.fullmatch(text)
    if not (is_secret_key(key) or is_a_key or _IN_A_URL.search(text)):
        return value
    stem = _PREFIX + re.sub(r"\W", "_", key, flags=re.ASCII).upper()
    names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
    return _refer(next(name for name in names if os.environ.setdefault(name, text) == text))


def _holds_a_secret(variable: str, key: str) -> bool:
    """Any value from the environment may be one, unless it is plainly something else."""
    if _named_as_a_secret(variable, key):
        return True
    value = os.environ[variable]
    public = _PUBLIC_KEYS.fullmatch(key) and not _IN_A_URL.search(value)
    return not (public or _PLAIN_VALUE.fullmatch(value) or os.path.exists(value))  # noqa: PTH110


def _named_as_a_secret(variable: str, key: str) -> bool:
    own = variable.startswith(_PREFIX) or variable.upper().endswith("KEY")
    return own or is_secret_key(variable) or is_secret_key(key)


def _refer(variable: str) -> str:
    HIDDEN.add(os.environ[variable])
    return f"${{oc.env:{variable}}}"


def _reveal(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    for variable in _REFERENCE.findall(value):
        if variable in os.environ:
            HIDDEN.add(os.environ[variable])
            continue
        problem = f"{key} is not stored, and the variable {variable} is not set"
        if not is_secret_key(key):
            raise UserError(f"{problem}; set it")
        warnings.warn(f"{problem}, so it is left out; set it, or add {key}=...", stacklevel=1)
        return _DROPPED
    return _REFERENCE.sub(lambda found: os.environ[found[1]], value)


def _mapped(change: Callable[[str, Any], Any], value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        parts = {k: _mapped(change, v, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
        return {name: part for name, part in parts.items() if part is not _DROPPED}
    if isinstance(value, list):
        items = map(partial(_mapped, change, key=key), value)
        return [item for item in items if item is not _DROPPED]
    return change(key, value)
