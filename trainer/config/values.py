"""The kinds of value that a setting takes, each with what to tell a user who gives another."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, ValidationError
from pydantic.functional_validators import WrapValidator
from pydantic.types import StrictBool, StrictFloat, StrictInt
from pydantic_core import ErrorDetails

# As in ema.schedules, whose import would make every refusal wait for torch.
MAX_AVERAGES, MAX_SIGMA_REL = 64, 0.2886
RESERVED_NAMES = ("raw", "best", "selected", "checkpoints", "snapshots", "posthoc")
_BETTER = {
    "min": r"(.*_)?(loss|error|perplexity|mae|frechet)",
    "max": r"(.*_)?(accuracy|return|reward)",
}
_EPOCHS = re.compile(r"(\d*\.?\d+) ?ep(ochs?)?")
# Not every key: elsewhere `10ep` may be the name of a folder.
_LENGTHS = re.compile(
    r"train\.steps|(train|checkpoint|ema)\.(\w+_)?every|ema\.start"
    r"|((phases\..+\.)?(optimizer|lr_schedule)|ema\.(schedule|decay|options))\..+"
)


def direction_of(metric: str) -> str | None:
    """Whether lower or higher is better, where the name tells."""
    return next((way for way, names in _BETTER.items() if re.fullmatch(names, metric)), None)


def texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each string in some settings, with its key."""
    if isinstance(value, dict):
        for name, part in value.items():
            yield from texts(part, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for part in value:
            yield from texts(part, key)
    elif isinstance(value, str):
        yield key, value


def fix_for(problem: ErrorDetails) -> str:
    details = problem.get("ctx", {})
    match problem["type"]:
        case "value_error":
            return str(details["error"])
        case "literal_error":
            return "use one of " + details["expected"].replace(" or", ",").replace("'", "")
        case "too_short" | "too_long":
            return f"give 1 to {MAX_AVERAGES} values"
        case "model_type" | "dict_type":
            return "give keys and values"
        case "list_type":
            return "give a list, in square brackets"
    return problem["msg"]


def _on_error(fix: str | Callable[[Any], str]) -> WrapValidator:
    def explain(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(fix(value) if callable(fix) else fix) from None

    return WrapValidator(explain)


def _decay_fix(value: Any) -> str:
    if isinstance(value, int | float) and 50 <= value < 100:
        return f"use a number from 0 to 1, not a percentage: {value / 100:.12g}"
    if isinstance(value, str) and re.fullmatch(r"0,\d+", value):
        return f"write a decimal point: {value.replace(',', '.')}"
    return "use a number from 0 to 1, such as 0.999"


def _with_target(settings: dict[str, Any]) -> dict[str, Any]:
    if _form(settings) != "target":
        raise ValueError("give it a _target_, the import path of a class or function")
    return settings


def _group(settings: dict[str, Any]) -> dict[str, Any]:
    globs = settings.get("match")
    globs = [globs] if isinstance(globs, str) else globs
    if not (isinstance(globs, list) and globs and all(isinstance(glob, str) for glob in globs)):
        raise ValueError("give each group a match: a glob of names, or a list of them, in quotes")
    if not isinstance(settings.get("frozen", False), bool):
        raise ValueError("set frozen to true or false")
    for name in settings.keys() & {"lr", "weight_decay"}:
        if type(settings[name]) not in (int, float) or not 0 <= settings[name] < math.inf:
            raise ValueError(f"set {name} to a number, 0 or more")
    if settings.get("frozen") and (unused := settings.keys() - {"match", "frozen"}):
        raise ValueError(f"a frozen group has no use for {min(unused)}; drop one of the two")
    return settings | {"match": globs}


def _folder_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w-]*(\.\d+)?", name) or name.lower() in RESERVED_NAMES:
        raise ValueError(f"{name!r} cannot name an average's folder; choose another name")
    return name


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return "target" if isinstance(value.get("_target_"), str) else "named"
    return "list" if isinstance(value, list) else "one"


# `1e4` is a float in YAML, but people write counts that way.
_integral = BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
_as_list = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

Whole = Annotated[StrictInt, _integral, _on_error("use a whole number")]
Count = Annotated[Whole, Field(ge=1, lt=2**63), _on_error("use a whole number, 1 or more")]
Index = Annotated[Whole, Field(ge=0, lt=2**63), _on_error("use a whole number, 0 or more")]
Steps = Annotated[Count, _on_error("use a whole number of steps, 1 or more, or epochs as in 2ep")]
Number = Annotated[StrictInt | StrictFloat, _on_error("use a number, with a decimal point")]
Positive = Annotated[Number, Field(gt=0, lt=math.inf), _on_error("use a number above 0")]
Decay = Annotated[Number, Field(ge=0, le=1), _on_error(_decay_fix)]
_narrow = _on_error(f"use a number between 0 and {MAX_SIGMA_REL}")
SigmaRel = Annotated[Positive, Field(lt=MAX_SIGMA_REL), _narrow]
Flag = Annotated[StrictBool, _on_error("use true or false")]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), _on_error("give a name")]
Texts = Annotated[list[str], _as_list, _on_error("give a string or a list of strings")]
Globs = Annotated[list[Text], _as_list, _on_error("give a glob on names, or a list of them")]
Seconds = Annotated[
    Positive, Field(le=10**7), _on_error("give seconds, from above 0 to 10,000,000")
]
_devices = Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
Device = Annotated[str, _devices, _on_error("use auto, cpu, cuda, cuda:N or mps")]
Target = Annotated[dict[str, Any], AfterValidator(_with_target)]
Group = Annotated[dict[str, Any], AfterValidator(_group)]
_logger = _on_error(
    "give a list such as [mlflow,wandb], in which a logger of yours is its import path"
)
Loggers = Annotated[list[str | Target], _as_list, _logger]

T = TypeVar("T")
_target_or_one = Discriminator(lambda value: "target" if _form(value) == "target" else "one")
_Name = Annotated[str, BeforeValidator(str), AfterValidator(_folder_name)]
_Entry = Annotated[Annotated[Target, Tag("target")] | Annotated[T, Tag("one")], _target_or_one]
_few = Field(min_length=1, max_length=MAX_AVERAGES)
Several = Annotated[
    Annotated[T, Tag("one")]
    | Annotated[Target, Tag("target")]
    | Annotated[list[_Entry[T]], _few, Tag("list")]
    | Annotated[dict[_Name, _Entry[T]], _few, Tag("named")],
    Discriminator(_form),
]
"""One value, a list, or values by name. In place of a value there may be a whole schedule."""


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
