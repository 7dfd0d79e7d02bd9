"""What the names of a checkpoint's files and entries tell."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from torch import Tensor

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".pkl")
DISTRIBUTED = ".metadata"
STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num")
CALENDAR_WORD = re.compile(
    r"(?<![a-z])(?:[ap]m|jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?"
    r"|aug(?:ust)?|(?:sep|sept|oct|nov|dec)(?:ember|ober)?)(?![a-z])"
)
# Without a day, a year or an hour beside it, `aug` or `dec` is a word like any other.
DATE_IN_WORDS = re.compile(
    rf"(?<![a-z\d])([0-3]?\d[-_. ]?{CALENDAR_WORD.pattern}|\d+[-_. ]?[ap]m(?![a-z]))"
    rf"|{CALENDAR_WORD.pattern}[-_. ]?(\d\d?|20\d\d)(?!\d)"
)

_TRAINING_KEY = re.compile(
    r"(\w+_)?(optim|optimi[sz]ers?)(_\w+|[A-Z]\w*)?|(lr_|param_)?schedulers?(_state\w*)?"
    r"|(amp_|grad_)?scaler(_state\w*)?|dataloader|rng(_states?)?"
)
# Those of transformers, Accelerate, DeepSpeed and lerobot.
_TRAINING_FILE = re.compile(
    r"(optim|optimi[sz]er|scheduler|scaler|sampler|rng_state|dl_state_dict)([-_.].*)?\.(pt|pth|bin)"
    r"|(optimi[sz]er|rng_state)([-_.].*)?\.safetensors|optimizer(_\d+)?|training_state"
    r"|random_states.*\.pkl|custom_checkpoint_.*"
    r"|trainer_state\.json|global_step\d+|latest|zero_to_fp32\.py"
)
_OF_OUR_CALLBACK = re.compile(r"ema(-\d+)?\.pt")
_DATE = re.compile(r"(?<!\d)(20\d\d)[-_.]?(0[1-9]|1[0-2])[-_.]?([0-3]\d)(.*)")
_TIME_OF_DAY = re.compile(r"^[-_+ t]?\d\d([-_:.h]?\d\d){1,2}(?!\d)")
_TWELVE_HOURS = re.compile(r"(?<![a-z])[ap]m(?![a-z])")
_UNITS = {"": 1, "k": 1000, "m": 1_000_000}
_OTHER_FORMATS = re.compile(r".*\.(onnx(_data)?|gguf|h5|msgpack|ot|tflite|npz|nemo)|openvino_.*")


def is_training_key(key: object) -> bool:
    """
    >>> [is_training_key(key) for key in ("optimizer_states", "optimizerG", "model", "optimal")]
    [True, True, False, False]
    """
    return bool(_TRAINING_KEY.fullmatch(str(key)))


def is_training_file(path: Path) -> bool:
    if _OF_OUR_CALLBACK.fullmatch(path.name):
        return path.with_name("trainer_state.json").exists()
    return bool(_TRAINING_FILE.fullmatch(path.name))


def is_index(path: Path) -> bool:
    """Whether it lists shards, as `model.safetensors.index.json` does, with a variant or not."""
    return bool(re.search(r"\.index\..*json$", path.name))


def unversioned(path: Path) -> Path:
    """Without the `-v1` that Lightning adds to a name that is taken."""
    return path.parent / re.sub(r"-v\d+(?=\.\w+$)", "", path.name)


def is_other_format(path: Path) -> bool:
    return bool(_OTHER_FORMATS.fullmatch(path.name))


def step_in(entries: Mapping[Any, Any]) -> int | None:
    counts = (as_count(entries.get(key)) for key in STEP_KEYS)
    return next((count for count in counts if count is not None), None)


def as_count(value: object) -> int | None:
    """A step or an epoch, however a file holds it.

    >>> import torch
    >>> [as_count(value) for value in (5, "5", 5.0, torch.tensor([5]), 0.5, "five", True)]
    [5, 5, 5, 5, None, None, None]
    """
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 <= value < math.inf and value == int(value) else None


def numbers(name: str) -> dict[str, int]:
    """The whole numbers in a name, each under the word before it. A date or a time is none.

    >>> numbers("run2/epoch=3-step=1.5k-loss=0.25.ckpt"), numbers("20260131_0930_7epoch.pth")
    ({'run': 2, 'epoch': 3, 'step': 1500}, {'epoch': 7})
    """
    found: dict[str, int] = {}
    name = _DATE.sub(lambda date: _TIME_OF_DAY.sub("", date[4]), name.lower())
    name = re.sub(r"(?<![a-z\d])(\d+k?)(epoch|step)s?(?![-_=]?\d)", r"\2\1", name)
    for word, digits, unit in re.findall(r"([a-z]*)[-_=. ]?(\d+(?:\.\d+|e-\d+)*)([km]\b)?", name):
        if digits.isdecimal() or (unit and re.fullmatch(r"\d+\.\d+", digits)):
            number = round(Decimal(digits) * _UNITS[unit])
            found[f"{word} {len(found)}" if word in found else word] = number
    return found


def date_in(name: str) -> tuple[int, ...] | None:
    """A key for sorting by the date in a name, and by the time of day after it.

    >>> date_in("CKPT+2026-01-31+09-05-00+01"), date_in("step-500")
    ((2026, 1, 31, 9, 5, 0, 1), None)
    """
    if not (found := _DATE.search(name)) or _TWELVE_HOURS.search(found[4].lower()):
        return None
    return tuple(map(int, [*found.groups()[:3], *re.findall(r"\d+", found[4])]))


def in_numeric_order(path: Path) -> list[Any]:
    """A key for sorting, which puts step-500 before step-1000, and lr3e-4 before lr0.01."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d\d?)?)", str(path))
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)]
