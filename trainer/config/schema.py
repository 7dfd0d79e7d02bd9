"""The settings of a run, and their checks. The defaults are in conf/config.yaml."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass
from typing import Annotated, Any, TypeAlias, get_type_hints

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainer.config.paths import BUILT_IN
from trainer.errors import UserError, suggest

# A check returns the clean value, or raises ValueError with the fix.
Check: TypeAlias = Callable[[Any], Any]
MAX_AVERAGES = 64
RESERVED_NAMES = ("raw", "best", "selected", "checkpoints", "snapshots", "posthoc")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _where(accepts: Callable[[Any], Any], fix: str, clean: Check = lambda value: value) -> Check:
    def check(value: Any) -> Any:
        if not accepts(value):
            raise ValueError(fix)
        return clean(value)

    return check


def _count(least: int) -> Check:
    return _where(
        lambda v: _is_number(v) and least <= v < 2**63 and v == int(v),
        f"use a whole number, {least} or more",
        int,
    )


def _one_of(*options: str) -> Check:
    return _where(lambda value: value in options, f"use one of {', '.join(options)}")


def _optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def _several(check: Check) -> Check:
    """One value, a list, or values by name. An entry may also be a schedule's `_target_`."""

    def one(value: Any) -> Any:
        return value if _has_target(value) else check(value)

    def several(value: Any) -> Any:
        if not isinstance(value, list | dict) or _has_target(value):
            return one(value)
        if not 1 <= len(value) <= MAX_AVERAGES:
            raise ValueError(f"give 1 to {MAX_AVERAGES} values")
        if isinstance(value, list):
            return [one(item) for item in value]
        for name in map(str, value):
            if not re.fullmatch(r"\w[\w-]*(\.\d+)?", name) or name.lower() in RESERVED_NAMES:
                raise ValueError(f"{name!r} cannot name an average's folder; choose another name")
        return {str(name): one(item) for name, item in value.items()}

    return _optional(several)


def _has_target(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("_target_"), str)


def _decay(value: Any) -> float:
    if _is_number(value) and 0 <= value <= 1:
        return value
    if _is_number(value) and 50 <= value < 100:
        raise ValueError(f"use a number from 0 to 1, not a percentage: {value / 100:.12g}")
    if isinstance(value, str) and re.fullmatch(r"0,\d+", value):
        raise ValueError(f"write a decimal point: {value.replace(',', '.')}")
    raise ValueError("use a number from 0 to 1, such as 0.999")


_positive = _where(lambda v: _is_number(v) and 0 < v < math.inf, "use a number above 0")
_sigma_rel = _where(lambda v: _is_number(v) and 0 < v < 0.2886, "use a number between 0 and 0.2886")
_flag = _where(lambda value: isinstance(value, bool), "use true or false")
_text = _where(lambda value: isinstance(value, str | int) and value != "", "give a name", str)
_texts = _where(
    lambda v: isinstance(v, str) or (isinstance(v, list) and all(isinstance(i, str) for i in v)),
    "give a string or a list of strings",
    lambda value: [value] if isinstance(value, str) else value,
)
_mapping = _where(lambda value: isinstance(value, dict), "give keys and values")
_target = _where(_has_target, "give it a _target_, the import path of a class or function")
_device = _where(
    lambda v: re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(v)),
    "use auto, cpu, cuda, cuda:N or mps",
)
Count = Annotated[int, _count(1)]
OptionalCount = Annotated[int | None, _optional(_count(1))]
Target = Annotated[dict[str, Any], _target]


@dataclass(frozen=True)
class Train:
    steps: Count
    batch_size: Count
    accumulate: Count
    eval_every: Count
    log_every: Count
    clip: Annotated[float | None, _optional(_positive)]
    precision: Annotated[str, _one_of("fp32", "bf16", "fp16")]
    compile: Annotated[bool, _flag]
    device: Annotated[str, _device]
    parallel: Annotated[str, _one_of("ddp", "fsdp")]
    max_skips: Count
    init_from: Annotated[str | None, _optional(_text)]
    init_weights: Annotated[str, _one_of("averaged", "raw")]


@dataclass(frozen=True)
class Checkpoint:
    every: Count
    keep: Count


@dataclass(frozen=True)
class Ema:
    strategy: Annotated[str | None, _optional(_text)]
    schedule: Annotated[dict[str, Any] | None, _optional(_target)]
    decay: Annotated[Any, _several(_decay)]
    sigma_rel: Annotated[Any, _several(_sigma_rel)]
    half_life: Annotated[Any, _several(_positive)]
    every: Count
    start: Annotated[int, _count(0)]
    dtype: Annotated[str | None, _optional(_one_of("float32", "float64", "bfloat16"))]
    device: Annotated[str | None, _optional(_device)]
    include: Annotated[list[str] | None, _optional(_texts)]
    exclude: Annotated[list[str] | None, _optional(_texts)]
    check_finite: Annotated[bool, _flag]
    buffers: Annotated[str, _one_of("average", "copy", "recompute")]
    recompute_batches: Count
    sync_every: OptionalCount
    switch_every: OptionalCount
    snapshot_every: OptionalCount
    snapshot_dtype: Annotated[str, _one_of("float32", "float16", "bfloat16")]
    options: Annotated[dict[str, Any], _mapping]

    def __post_init__(self) -> None:
        if self.decay is not None and self.schedule is None and (self.sigma_rel or self.half_life):
            key = "sigma_rel" if self.sigma_rel else "half_life"
            raise UserError(f"ema.decay is {self.decay}, but this preset takes ema.{key}; set that")
        if self.snapshot_every and self.switch_every:
            raise UserError(
                "ema.switch_every makes training depend on one decay, so snapshots could not "
                "answer for another; drop it or ema.snapshot_every"
            )


@dataclass(frozen=True)
class Config:
    seed: Annotated[int, _count(0)]
    imports: Annotated[list[str], _texts]
    task: Target
    model: Target
    optimizer: Target
    lr_schedule: Target
    train: Train
    checkpoint: Checkpoint
    ema: Ema

    def plain(self) -> dict[str, Any]:
        return asdict(self)


def from_hydra(composed: DictConfig, choices: Mapping[str, Any]) -> Config:
    """Check a composed config. `choices` has the option that was chosen from each group."""
    settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    try:
        plain: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no value; set {error.full_key}=...") from None
    except (OmegaConfBaseException, RecursionError) as error:
        key = getattr(error, "full_key", "a setting")
        raise UserError(f"{key}: {str(error).splitlines()[0]}") from None
    if misplaced := plain.keys() & {"experiment", "sweep"}:
        raise UserError(f"the {misplaced.pop()} file needs the first line: # @package _global_")
    _refuse_unknown(plain.pop("recipe", {}), ["lr", "weight_decay"], "recipe.")
    config = parse(plain)
    if choices.get("ema") in (None, "none") or config.ema.strategy is None:
        _refuse_ema_settings(plain["ema"])
    return config


def parse(plain: Any, kind: Any = Config, prefix: str = "") -> Any:
    if not isinstance(plain, dict):
        raise UserError(f"{prefix[:-1] or 'the config'} is {plain!r}; give keys and values")
    _refuse_unknown(plain, [field.name for field in fields(kind)], prefix)
    values = {}
    for name, hint in get_type_hints(kind, include_extras=True).items():
        if name not in plain:
            raise UserError(
                f"{prefix}{name} is missing; set it, and keep `config` in your defaults"
            )
        if is_dataclass(hint):
            values[name] = parse(plain[name], hint, f"{prefix}{name}.")
            continue
        try:
            values[name] = hint.__metadata__[0](plain[name])
        except ValueError as fix:
            raise UserError(f"{prefix}{name} is {plain[name]!r:.80}; {fix}") from None
    return kind(**values)


def _refuse_unknown(plain: Mapping[str, Any], known: list[str], prefix: str) -> None:
    for key in plain:
        if key not in known:
            fix = suggest(f"{prefix}{key}", [prefix + name for name in known])
            raise UserError(f"{prefix}{key} (set to {plain[key]!r:.60}) is no setting; {fix}")


def _refuse_ema_settings(settings: Mapping[str, Any]) -> None:
    for key, default in defaults()["ema"].items():
        if settings[key] != default:
            raise UserError(
                f"ema.{key} is {settings[key]!r}, but no EMA preset is chosen; add +ema=warmup"
            )


def defaults() -> Any:
    return OmegaConf.to_container(OmegaConf.load(BUILT_IN / "config.yaml"))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
