"""The command line as people type it, turned into what Hydra accepts, or applied to a saved run."""

import json
import os
import re
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from trainer.config import schema, secrets
from trainer.errors import UserError
from trainer.store.run import Run

MAX_LENGTH, MAX_DEPTH = 10_000, 16

# These groups have a default, so Hydra would refuse the plus that people expect to type.
_GROUP_WITH_PLUS = re.compile(r"\+(ema|experiment|sweep)=")
# These need no plus. The task files omit them, or a user's `task._target_` would be passed them.
_OPTIONAL = re.compile(
    r"task\.((transform|reward)(\.\w+)*|mixup|cutmix|label_smoothing|max_length)|phases\..+"
)
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}  # as in the saved YAML
_FRACTIONS = ("decay", "sigma_rel", "lr")


@cache  # a launch asks about each override several times, and Hydra's parser is slow
def parse(override: str) -> Override:
    return OverridesParser.create().parse_override(override)


def normalise(override: str, sweeping: bool = False) -> str:
    """
    >>> normalise("+ema=warmup"), normalise("task.root=Fotos (März)")
    ('ema=warmup', "task.root='Fotos (März)'")
    """
    key, equals, value = override.partition("=")
    # Counted first, because Hydra's parser would exhaust the stack on a deep value.
    depth = max(accumulate(((c in "[{(") - (c in "]})") for c in value), initial=0))
    if len(override) > MAX_LENGTH or depth > MAX_DEPTH:
        limits = f"{MAX_LENGTH} characters and {MAX_DEPTH} levels"
        raise UserError(f"{key[:40]} is too big; keep an override within {limits}")
    if not equals:
        if key.startswith("~"):
            return override
        raise UserError(f"{override!r} is no command and no key=value setting; see --help")
    if _GROUP_WITH_PLUS.match(override):
        key = key[1:]
    if _OPTIONAL.fullmatch(key):
        key = f"++{key}"
    _refuse_decimal_comma(key, value)
    structured = value.startswith(("[", "{", "'", '"'))
    is_path = not sweeping and key.endswith(("root", "dir", "init_from")) and "," in value
    if not structured and (is_path or not _parses(f"{key}={value}")):
        parts = value.split(",") if sweeping and "/" not in value else [value]
        value = ",".join("'" + part.replace("'", r"\'") + "'" for part in parts)
    if not _parses(f"{key}={value}"):
        raise UserError(f"cannot read {override!r}; check its brackets and quotes")
    return f"{key}={_without_secrets(parse(f'{key}={value}')) or value}"


def _without_secrets(override: Override) -> str | None:
    """The value with references in place of its secrets, if it has any."""
    is_choice = override.is_choice_sweep()
    written = list(override.sweep_iterator()) if is_choice else [override.value()]
    plain = [each.text if isinstance(each, QuotedString) else each for each in written]
    safe = secrets.concealed(plain, override.key_or_group)
    return None if safe == plain else ",".join(map(_as_typed, safe))


def _as_typed(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_typed(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return json.dumps(value)


def _parses(override: str) -> bool:
    try:
        parse(override)
    except HydraException:
        return False
    return True


def _refuse_decimal_comma(key: str, value: str) -> None:
    """Hydra reads 0,999 as the two values 0 and 999."""
    fraction = key.endswith(_FRACTIONS) and re.search(
        r"(?<![\d.])0,(?!1(?!\d))\d+(?![\d.e])", value
    )
    if fraction or re.fullmatch(r"\d+,0\d+", value):
        meant = re.sub(r"(?<![\d.])(\d+),(\d+)(?![\d.])", r"\1.\2", value)
        fix = f"write a decimal point ({meant}), and no thousands separator"
        raise UserError(f"{key} is {value}, and a comma separates values; {fix}")


def changed_config(run: Run, changes: list[str]) -> schema.Config:
    """The run's settings, with `key=value` changes."""
    plain = secrets.concealed(run.config().plain())  # an older run has stored its secrets
    for change in (parse(normalise(change)) for change in changes):
        key, value = change.key_or_group, change.value()
        if change.is_sweep_override():
            raise UserError(f"{key} is {change.get_value_string()}; give one value")
        *parents, last = key.split(".")
        section: Any = plain
        for parent in parents:
            section = section.setdefault(parent, {}) if isinstance(section, dict) else None
        is_value = isinstance(section, dict) and not isinstance(section.get(last), dict)
        if change.is_delete() or not is_value:
            raise UserError(f"{key} cannot change in an existing run; start a new one")
        if key == "task.root":  # as seen from here, and not from where the run began
            value = value and str(Path(str(value)).expanduser().resolve())
        if (
            key in ("model.name", "task.tokenizer")
            and (folder := Path(str(value)).expanduser()).is_dir()
        ):
            # An adapter's export names its base by this, so a relative path stays one.
            relative = os.path.relpath(folder.resolve(), run.launch_folder())
            value = str(folder) if folder.is_absolute() else relative
        if key == "model.name" and plain["task"].get("tokenizer", ()) == section.get("name"):
            plain["task"]["tokenizer"] = value  # as at the launch
        if key == "train.steps":
            section["epochs"] = None
        if key == "train.epochs" and value is not None:
            section["steps"] = schema.in_epochs(value)
        section[last] = _SWITCHES.get(str(value), value)
    return schema.parse(plain)


def asks_to_recompute(changes: list[str]) -> bool:
    """Whether this command asks for fresh statistics, which then apply to any weights."""
    return "ema.buffers=recompute" in (change.lstrip("+") for change in changes)


def for_scoring(run: Run, changes: list[str]) -> schema.Config:
    """A run's settings for this machine, which may lack the device that it was trained on."""
    anywhere = [] if run.config().train.device == "cpu" else ["train.device=auto"]
    return changed_config(run, [*anywhere, *changes])
