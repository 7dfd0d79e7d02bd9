"""The command line as people type it, turned into what Hydra accepts."""

import re
from itertools import accumulate

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from trainer.errors import UserError

MAX_LENGTH, MAX_DEPTH = 10_000, 16

# These groups have a default, so Hydra would refuse the plus that people expect to type.
_GROUP_WITH_PLUS = re.compile(r"\+(ema|experiment|sweep)=")
_FRACTIONS = ("decay", "sigma_rel", "lr")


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
    _refuse_decimal_comma(key, value)
    structured = value.startswith(("[", "{", "'", '"'))
    is_path = not sweeping and key.endswith(("root", "dir", "init_from")) and "," in value
    if not structured and (is_path or not _parses(f"{key}={value}")):
        parts = value.split(",") if sweeping and "/" not in value else [value]
        value = ",".join("'" + part.replace("'", r"\'") + "'" for part in parts)
    if not _parses(f"{key}={value}"):
        raise UserError(f"cannot read {override!r}; check its brackets and quotes")
    return f"{key}={value}"


def _parses(override: str) -> bool:
    try:
        parse(override)
    except HydraException:
        return False
    return True


def _refuse_decimal_comma(key: str, value: str) -> None:
    """Hydra reads 0,999 as the two values 0 and 999."""
    fraction = r"(?<![\d.])0,(?!1(?!\d))\d+(?![\d.e])" if key.endswith(_FRACTIONS) else r"(?!)"
    if re.search(fraction, value) or re.fullmatch(r"\d+,0\d+", value):
        meant = re.sub(r"(?<![\d.])(\d+),(\d+)(?![\d.])", r"\1.\2", value)
        fix = f"write a decimal point ({meant}), and no thousands separator"
        raise UserError(f"{key} is {value}, and a comma separates values; {fix}")
