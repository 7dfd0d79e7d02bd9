"""Lengths that are given in epochs, such as `train.eval_every=1ep`."""

import re
from typing import Any

_EPOCHS = re.compile(r"(\d*\.?\d+) ?ep(ochs?)?")
# Not every key: elsewhere `10ep` may be the name of a folder.
_LENGTHS = re.compile(
    r"train\.steps|(train|checkpoint|ema)\.(\w+_)?every|ema\.start"
    r"|((phases\..+\.)?(optimizer|lr_schedule)|ema\.(schedule|decay|options))\..+"
)


def is_length(key: str) -> bool:
    # A plateau's patience and cooldown count evaluations.
    return bool(_LENGTHS.fullmatch(key)) and not key.endswith((".patience", ".cooldown"))


def in_steps(settings: Any, steps_per_epoch: int, key: str = "") -> Any:
    """A copy of the settings in which every length is a number of steps.

    >>> in_steps({"train": {"eval_every": "0.5ep", "init_from": "2ep"}}, steps_per_epoch=30)
    {'train': {'eval_every': 15, 'init_from': '2ep'}}
    """
    if isinstance(settings, dict):
        prefix = key and f"{key}."
        return {k: in_steps(v, steps_per_epoch, f"{prefix}{k}") for k, v in settings.items()}
    if isinstance(settings, list):
        return [in_steps(value, steps_per_epoch, key) for value in settings]
    found = isinstance(settings, str) and is_length(key) and _EPOCHS.fullmatch(settings)
    if not found:
        return settings
    count = float(found[1])
    return max(round(count * steps_per_epoch), int(count > 0))
