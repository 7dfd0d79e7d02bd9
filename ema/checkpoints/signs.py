"""Signs of an average in a file whose layout we do not know."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from ema.unpickling import StandIn

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_AVERAGE = re.compile(r"^ema(?!il)|(?<!sch)(?<!cin)(?<!ed)emas?$|^(swa|shadow|polyak)$|^averag")
_MEAN = re.compile(r"^avg$|^averag")  # also said of losses, and of Adam's moments


def names_an_average(name: object) -> bool:
    """Whether one of the name's words is one for an average.

    >>> [names_an_average(name) for name in ("netG_ema", "EMACallback", "swa.pt", "schema")]
    [True, True, True, False]
    """
    return any(_AVERAGE.search(word.lower()) for word in _WORDS.findall(str(name)))


def names_averaged_weights(name: str, others: Collection[str]) -> bool:
    """The same for a set that is known to be weights, of which more words say so.

    A teacher is its student's average. Beside any other model it may be what that learns from.

    >>> [names_averaged_weights("teacher", others) for others in (["student"], ["model"], [])]
    [True, False, True]
    """
    words = {word.lower() for word in _WORDS.findall(name)}
    if "teacher" in words:
        return not others or any("student" in other.lower() for other in others)
    return names_an_average(name) or ("avg" in words and "exp" not in words)  # which is Adam's


def walk(value: Any, skip: object = None) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """`value` and everything inside it but not inside `skip`, with the keys that lead there."""
    waiting: list[tuple[tuple[Any, ...], Any]] = [((), value)]
    seen = {id(skip)}  # a config's nodes point back at their parents
    while waiting:
        keys, value = waiting.pop()
        yield keys, value
        if isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
            items += enumerate(value.arguments) if isinstance(value, StandIn) else []
            waiting += [((*keys, key), item) for key, item in reversed(items)]


def has_weights(value: Any) -> bool:
    """Whether there is a tensor or a numpy array in it. A single number does not count."""
    return any(
        item.dim() if isinstance(item, Tensor) else is_array(item) for _, item in walk(value)
    )


def is_array(value: Any) -> bool:
    """Whether it stands in for a numpy array."""
    return type(value).__name__.endswith("._reconstruct")


def second_average(saved: Mapping[Any, Any], weights: Any, raw: Any) -> str | None:
    """A key such as `ema_slow`, with tensors of the same names as `weights` and other values."""
    if not isinstance(weights, Mapping):
        return None
    known = {id(t) for _, t in walk([weights, raw]) if isinstance(t, Tensor)}
    for key, value in saved.items():
        alike = isinstance(value, Mapping) and value.keys() == weights.keys()
        if alike and names_an_average(key) and not known >= set(map(id, value.values())):
            return str(key)
    return None


def stray_average(saved: Any, weights: object) -> str | None:
    """Where weights lie under a key or in a class with a name such as `ema`.

    The state dict `weights` is left out: there only a model can tell an average from a buffer.
    """
    for keys, value in walk(saved, skip=weights):
        kind = type(value).__name__.rpartition(".")[2] if isinstance(value, StandIn) else ""
        words = _WORDS.findall(f"{keys[-1]} {kind}") if keys else []
        means = [word for word in words if _MEAN.search(word.lower())]
        sure = any(names_an_average(word) for word in words if word not in means)
        if (sure or (means and not isinstance(value, Tensor))) and has_weights(value):
            return "/".join(map(str, keys))
    return None
