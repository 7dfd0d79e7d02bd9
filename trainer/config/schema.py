"""The settings of a run, with their defaults. docs/configuration.md explains every key.

A saved run that lacks a key takes its default from here. So the default of a new key must be what
runs did before it existed; if new runs should do something else, set that in conf/.
"""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any, Literal, Self

import pydantic
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from trainer.config import secrets, values
from trainer.config.values import Count, Device, Flag, Index, Positive, Steps, Target, Text, Texts
from trainer.errors import UserError, suggest


class Section(pydantic.BaseModel, extra="forbid", frozen=True):
    def plain(self) -> dict[str, Any]:
        return self.model_dump()


class Train(Section, frozen=True):
    steps: Steps = 3000
    epochs: Positive | None = None  # sets `steps` at the launch
    batch_size: Count = 32  # over all ranks; a step takes `accumulate` batches
    accumulate: Count = 1
    eval_every: Steps = 100
    log_every: Steps = 20
    metric: Text | None = None  # the task's own, if null
    direction: Literal["min", "max"] | None = None
    patience: Count | None = None
    groups: list[values.Group] = []
    clip: Positive | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: Flag = False
    device: Device = "auto"
    parallel: Literal["ddp", "fsdp"] = "ddp"  # under torchrun
    blocks: values.Globs | None = None  # on modules' names; if null, they are found
    build_on_meta: Flag | None = None  # under FSDP; if null, as the model's builder declares
    activation_checkpointing: Flag = False
    tf32: Flag = False  # conf/config.yaml turns it on
    deterministic: Flag = False
    timeout: values.Seconds = 1800  # for a collective
    max_skips: Count = 10
    init_from: Text | None = None
    init_weights: Literal["averaged", "raw", "last"] = "averaged"
    init_format: Text | None = None  # for a file that can be read in several ways

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    def selection(self, metric: str, direction: str) -> tuple[str, str]:
        """The metric that selects weights and its direction, given the task's own."""
        if self.metric in (None, metric):
            return metric, self.direction or direction
        if better := self.direction or values.direction_of(self.metric):
            return self.metric, better
        fix = "use one such as loss or accuracy, or for your own add train.direction=min or max"
        raise UserError(f"train.metric is {self.metric!r}, which is no built-in metric; {fix}")


class Checkpoint(Section, frozen=True):
    every: Steps = 1000
    keep: Count = 2
    best_of_each: Flag = True  # else only the best weights of all are kept


class Ema(Section, frozen=True):
    strategy: Text | None = None
    schedule: Target | None = None  # called with each value of `decay`
    decay: values.Several[values.Decay] | None = None
    sigma_rel: values.Several[values.SigmaRel] | None = None
    half_life: values.Several[Positive] | None = (
        None  # in samples, where ema.HalfLife counts updates
    )
    every: Steps = 1
    start: Index = 0
    dtype: Literal["float32", "float64", "bfloat16"] | None = None
    device: Device | None = None
    include: Texts | None = None
    exclude: Texts | None = None
    check_finite: Flag = False
    swap_in_place: Flag = False
    buffers: Literal["average", "copy", "recompute"] = "average"
    recompute_batches: Count = 50
    sync_every: Steps | None = None
    switch_every: Steps | None = None
    snapshot_every: Steps | None = None
    snapshot_limit: Count | None = None
    snapshot_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    search: Flag = False  # at the end, for the best average that the snapshots can give
    options: dict[str, Any] = {}  # for a strategy of your own

    @pydantic.model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.decay is not None and self.schedule is None and (self.sigma_rel or self.half_life):
            key = "sigma_rel" if self.sigma_rel else "half_life"
            raise UserError(f"ema.decay is {self.decay}, but this preset takes ema.{key}; set that")
        if self.search and not self.snapshot_every:
            raise UserError("ema.search needs snapshots; set ema.snapshot_every, or use +ema=auto")
        if self.snapshot_limit == 1:
            raise UserError("ema.snapshot_limit is 1; use 2 or more")
        named = self.decay, self.sigma_rel, self.half_life
        if self.search and any(isinstance(given, dict) and "auto" in given for given in named):
            raise UserError("ema.search names its average auto; give yours another name")
        if self.snapshot_every and self.switch_every:
            raise UserError(
                "ema.switch_every makes training depend on one decay, so snapshots could not "
                "answer for another; drop it or ema.snapshot_every"
            )
        return self


class Phase(Section, frozen=True):
    """Its settings are laid over the run's, or replace them if they have another `_target_`."""

    steps: Count = 1  # optimizer steps in each of its turns
    clip: Positive | None = None
    optimizer: dict[str, Any] = {}
    lr_schedule: dict[str, Any] = {}


class Recipe(Section, frozen=True):
    """What a task or model asks of AdamW, so that `optimizer=sgd` does not inherit it."""

    lr: Any = 3e-3
    weight_decay: Any = 0.01


class Config(Section, frozen=True):
    seed: Index = 0
    imports: Texts = []  # modules to import first, such as one that registers a strategy
    loggers: values.Loggers = []
    task: Target
    model: Target
    optimizer: Target
    lr_schedule: Target
    phases: dict[str, Phase] = {}
    train: Train = Train()
    checkpoint: Checkpoint = Checkpoint()
    ema: Ema = Ema()
    recipe: Recipe = pydantic.Field(Recipe(), exclude=True)  # saved as the optimizer's settings

    @property
    def pretrained(self) -> bool:
        """If the model has published weights, in timm's, torchvision's or transformers' way."""
        asked = self.model.get("pretrained") or self.model.get("weights")
        return bool(asked) or self.model["_target_"].endswith("from_pretrained")


class InEpochs(Config, frozen=True):
    """Settings whose lengths in epochs are placeholders until `in_steps` gets an epoch's size."""

    as_written: dict[str, Any] = pydantic.Field(exclude=True)

    def in_steps(self, steps_per_epoch: int) -> Config:
        return parse(values.in_steps(self.as_written, steps_per_epoch))


_KEYS = Config.model_fields
DEFAULTS = Config.model_construct().plain() | {"recipe": Recipe().plain()}
ConfigStore.instance().store("ema_trainer_defaults", DEFAULTS)  # conf/config.yaml starts from it


def from_hydra(composed: DictConfig, choices: Mapping[str, Any]) -> Config:
    """Check a composed config. `choices` has the option that was chosen from each group."""
    settings = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    try:
        if (count := OmegaConf.select(settings, "train.epochs")) is not None:
            settings.train.steps = in_epochs(count)  # first, as other settings may refer to it
        plain: Any = OmegaConf.to_container(settings, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no value; set {error.full_key}=...") from None
    except (OmegaConfBaseException, RecursionError) as error:
        key = getattr(error, "full_key", "a setting")
        raise UserError(f"{key}: {str(error).splitlines()[0]}") from None
    for group in ("experiment", "sweep", "task", "model"):
        keys = plain[group] if isinstance(plain.get(group), dict) else None
        if keys is not None and "_target_" not in keys and (group in keys or group not in _KEYS):
            raise UserError(f"the {group} file needs the first line: # @package _global_")
    for key, value in flatten(plain).items():
        if count and value == in_epochs(count) and not values.is_length(key):
            problem = f"{key} refers to train.steps, which with train.epochs is not yet known"
            raise UserError(f"{problem}; give a number of steps for one of them")
    as_written: Any = OmegaConf.to_container(settings)
    config = parse(secrets.with_references(plain, as_written))
    no_preset = choices.get("ema") in (None, "none")
    if no_preset or config.ema.strategy is None:
        fix = "ema.strategy is null; name one, or use ema=none"
        if no_preset:
            fix = "no EMA preset is chosen; add +ema=warmup"
        for key, value in config.ema.plain().items():
            if value != DEFAULTS["ema"][key]:
                raise UserError(f"ema.{key} is {value!r}, but {fix}")
    return config


def in_epochs(count: Any) -> str:
    """The value of `train.steps` for this `train.epochs`."""
    if type(count) not in (int, float) or not 1e-6 <= count < 1e9:
        raise UserError(f"train.epochs is {count!r}; use a number above 0")
    return f"{count:f}ep"


def parse(plain: Any) -> Config:
    try:
        config = Config.model_validate(counted := values.in_steps(plain, steps_per_epoch=1000))
        return config if counted == plain else InEpochs(**dict(config), as_written=plain)
    except pydantic.ValidationError as error:
        raise _explained(error, plain) from None


def _explained(error: pydantic.ValidationError, plain: Any) -> UserError:
    # A misspelt key comes first, since it may be why another is missing.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    # Only the first parts of the location name the setting. The rest point into its value.
    path = [str(part) for part in problem["loc"]]
    if path[:1] == ["phases"]:
        path = path[:3]
    elif path and isinstance(DEFAULTS.get(path[0]), dict):
        path = path[:2]
    else:
        path = path[:1]
    key, value = ".".join(path) or "the config", problem["input"]
    if problem["type"] == "missing":
        return UserError(f"{key} is missing; set it (a config of your own starts from `config`)")
    if problem["type"] == "extra_forbidden":
        known = Phase.model_fields if path[2:] else DEFAULTS[path[0]] if path[1:] else _KEYS
        fix = suggest(key, [".".join([*path[:-1], name]) for name in known])
        return UserError(f"{key} (set to {value!r:.60}) is no setting; {fix}")
    whole = reduce(getitem, path, plain) if path[1:] else value
    return UserError(f"{key} is {whole!r:.80}; {values.fix_for(problem)}")


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
