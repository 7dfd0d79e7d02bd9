"""Where other projects keep their averages: one recogniser for each layout.

To add a layout, write its function and list it in `_LAYOUTS`, at the end of this file.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ema import fragments
from ema.checkpoints import names, packed, signs
from ema.checkpoints.errors import UndecidedError, would_run_code
from ema.checks import is_number, some
from ema.engine.naming import clean_name
from ema.schedules import Constant, InversePower, Ramp, Schedule, Warmup
from ema.unpickling import StandIn

OWN_FORMAT, OWN_VERSION = "ema", 1
WITH_FRAGMENTS = 2  # the version of a state that may have only a rank's part of each tensor
OWN_KEYS = ("step", "settings", "schedules", "pending", "averages", "copied")
PLAIN = "plain"
RAW_ALONE = {PLAIN: "reads the raw weights alone"}

_RAW_KEYS = ("state_dict", "model", "model_state_dict")
_LIT_EMA = "model_ema."


@dataclass
class DetectedLayout:
    """A file's average and raw weights, under its own names. A list is in parameter order."""

    format: str
    weights: Mapping[str, Any] | list[Tensor | None] | None
    raw: Mapping[str, Any] | list[Tensor | None] | None = None
    step: Any = None
    decay: Any = None
    schedule: Schedule | None = None  # only if the file tells how its average continues
    start: int = 0
    partial: bool = False  # `weights` has only the tensors that were averaged
    where: str = "the top level"  # the average's place in the file, for a message
    submodules: Collection[str] = ("",)  # prefixes of the file's modules that the model may be
    optional: Collection[str] = ()  # names that the model need not have
    adapter_config: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.step = int(self.step) if is_number(self.step) else None
        self.decay = float(self.decay) if is_number(self.decay) else None


def unplaced(where: str) -> UndecidedError:
    return UndecidedError(f"{where} seems to hold an average, in an unknown layout", RAW_ALONE)


def is_own(saved: Any) -> bool:
    if not isinstance(saved, Mapping) or str(saved.get("format")) != OWN_FORMAT:
        return False
    if saved.get("version") not in (OWN_VERSION, WITH_FRAGMENTS):
        raise ValueError(f"the state has version {saved.get('version')}; upgrade ema-trainer")
    return True


def recognise(saved: Any, format: str | None = None) -> DetectedLayout:
    """The one way to read `saved`, or the way that `format` names."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"unknown layout: found a {type(saved).__name__}, not a dict")
    saved = _with_state_dicts(saved)
    if format == PLAIN:
        if (
            raw := as_state_dict(saved) or _raw(saved) or as_state_dict(saved.get("params"))
        ) is None:
            raise _unknown(saved)
        return DetectedLayout(PLAIN, None, raw, optional=set(filter(signs.names_an_average, raw)))
    if found := readings(saved):
        chosen = choose(found if format else _without_unlikely(found, saved), format)
        if not format and (second := signs.second_average(saved, chosen.weights, chosen.raw)):
            problem = f"{second} holds a second average; to read that, save it under the key ema"
            raise UndecidedError(problem, {chosen.format: f"takes {chosen.where}"})
        return chosen
    # These have such common keys that they count only where nothing else looks like an average.
    if (last := _by_names(saved) or _openfold(saved) or _rt_detr(saved) or _plain(saved)) is None:
        raise _unknown(saved)
    others = (
        {key: v for key, v in saved.items() if key != last.where} if last.where in saved else saved
    )
    if stray := signs.stray_average(others, last.weights or last.raw):
        if isinstance(pickled := saved.get(stray), StandIn):
            raise UndecidedError(would_run_code(type(pickled).__name__), RAW_ALONE)
        raise unplaced(stray)
    return choose([last], format)


def readings(saved: Any) -> list[DetectedLayout]:
    """Every layout with an average that `saved` could have."""
    if not isinstance(saved, Mapping):
        return []
    found = [reading for recogniser in _LAYOUTS if (reading := recogniser(saved))]
    return found + list(_nested(saved))


def choose(found: list[DetectedLayout], format: str | None) -> DetectedLayout:
    choices = {each.format: f"takes {each.where}" for each in found}
    if format is None and len(choices) > 1:
        places = " or in ".join(each.where for each in found)
        raise UndecidedError(f"the average could be in {places}", choices)
    if format is not None and format not in choices:
        raise ValueError(f"it has the format {' or '.join(choices)}, not {format}")
    return next(each for each in found if format in (None, each.format))


def _without_unlikely(
    found: list[DetectedLayout], saved: Mapping[str, Any]
) -> list[DetectedLayout]:
    """mmengine's `ema_state_dict` has the raw weights, and everybody else's has the average."""
    if all(each.format != "mmengine" for each in found):
        return found
    inner = saved["ema_state_dict"]
    wrapped = "steps" in inner and all(n == "steps" or n.startswith("module.") for n in inner)
    mmengine = wrapped or ("meta" in saved and "message_hub" in saved)
    if mmengine == ("pytorch-lightning_version" in saved):
        return found
    return [each for each in found if each.format != ("ema_state_dict" if mmengine else "mmengine")]


def _unknown(saved: Mapping[str, Any]) -> ValueError:
    for value in (saved, *saved.values()):
        if isinstance(value, StandIn) and signs.has_weights(value):
            return ValueError(would_run_code(type(value).__name__))
    return ValueError(f"unknown layout: found the keys {some(saved, most=10) or '(none)'}")


def as_state_dict(value: Any) -> Mapping[str, Any] | None:
    """`value`, if it is a state dict."""
    named = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    if not named or not any(isinstance(item, Tensor) for item in value.values()):
        return None
    plain = all(isinstance(v, Tensor) or k.endswith("_extra_state") for k, v in value.items())
    return value if plain else None


def weights_in(value: Any) -> dict[str, Tensor]:
    """The tensors of a state dict or of a pickled module. Empty for anything else."""
    if _is_module(value):
        return _state_dict_of(value)
    items = value.items() if isinstance(value, Mapping) else ()
    return {name: item for name, item in items if isinstance(item, Tensor)}


def _with_state_dicts(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """`saved` with a state dict in place of each pickled module at its top level."""
    if _is_module(saved):
        return _state_dict_of(saved)
    if not any(map(_is_module, saved.values())):
        return saved
    return {key: _state_dict_of(v) if _is_module(v) else v for key, v in saved.items()}


def _is_module(value: Any) -> bool:
    tables = ("_parameters", "_buffers", "_modules")
    return isinstance(value, StandIn) and all(isinstance(value.get(key), dict) for key in tables)


def _state_dict_of(module: Mapping[str, Any], outer: tuple[Any, ...] = ()) -> dict[str, Tensor]:
    unsaved = module.get("_non_persistent_buffers_set", ())
    own = {**module["_parameters"], **module["_buffers"]}
    state = {name: t for name, t in own.items() if isinstance(t, Tensor) and name not in unsaved}
    for prefix, child in module["_modules"].items():
        if _is_module(child) and child not in outer:  # a module may refer to its parent
            inner = _state_dict_of(child, (*outer, module))
            state |= {f"{prefix}.{name}": tensor for name, tensor in inner.items()}
    return state


def _raw(saved: Mapping[str, Any]) -> Mapping[str, Any] | None:
    return next(filter(None, (as_state_dict(saved.get(key)) for key in _RAW_KEYS)), None)


def under(saved: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    named = ((k, v) for k, v in saved.items() if isinstance(k, str))
    return {k.removeprefix(prefix): v for k, v in named if k.startswith(prefix)}


def _first(saved: Mapping[str, Any], *keys: str) -> Any:
    return next((saved[key] for key in keys if saved.get(key) is not None), None)


def _argument(saved: Mapping[str, Any], name: str) -> Any:
    arguments = saved.get("args")
    return arguments.get(name) if isinstance(arguments, Mapping) else getattr(arguments, name, None)


def _constant(decay: Any) -> Schedule | None:
    return Constant(decay) if is_number(decay) else None


def _own(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if not is_own(saved):
        return None
    name, average = next(iter(saved["averages"].items()))
    if any(map(fragments.is_encoded, average.values())):
        raise ValueError(fragments.ONE_RANKS)
    decay = (saved["schedules"][name] or {}).get("decay")
    return DetectedLayout(
        OWN_FORMAT, saved.get("copied", {}) | average, None, saved["step"], decay, partial=True
    )


def _onetrainer(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if "ema_parameters" not in saved:
        return None
    # The step is not saved, and starting the warm-up again would wipe the average.
    decay = saved.get("decay")
    weights = list(saved["ema_parameters"])
    return DetectedLayout("onetrainer", weights, decay=decay, schedule=_constant(decay))


def _diffusers(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if "shadow_params" not in saved or "optimization_step" not in saved:
        return None
    decay, start = saved["decay"], saved.get("update_after_step", 0)
    found = DetectedLayout(
        "diffusers", list(saved["shadow_params"]), None, saved["optimization_step"], decay
    )
    if saved.get("min_decay"):
        return found
    if saved.get("use_ema_warmup"):
        found.schedule, found.start = InversePower(decay, saved["inv_gamma"], saved["power"]), start
    else:
        found.schedule, found.start = Warmup(decay), start + 1  # its count is one behind
    return found


def _torch_ema(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if "shadow_params" not in saved or "decay" not in saved or "optimization_step" in saved:
        return None
    step, decay, raw = saved.get("num_updates"), saved["decay"], saved.get("collected_params")
    schedule = Constant(decay) if step is None else Warmup(decay)
    return DetectedLayout(
        "torch_ema", list(saved["shadow_params"]), raw or None, step, decay, schedule
    )


def _openfold(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if not as_state_dict(saved.get("params")):
        return None
    decay = saved.get("decay")
    return DetectedLayout("openfold", saved["params"], decay=decay, schedule=_constant(decay))


def _rt_detr(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if not as_state_dict(saved.get("module")):
        return None
    decay, warmups = saved.get("decay"), saved.get("warmups")
    schedule = Ramp(decay, warmups) if decay and warmups else None
    return DetectedLayout("rt_detr", saved["module"], None, saved.get("updates"), decay, schedule)


def _lsgm(saved: Mapping[str, Any]) -> DetectedLayout | None:
    optimizer = _first(saved, "optimizerG", "dae_optimizer") or saved
    if not isinstance(optimizer, Mapping) or "param_groups" not in optimizer:
        return None
    slots = optimizer.get("state", {})
    if not any(isinstance(slot, Mapping) and "ema" in slot for slot in slots.values()):
        return None
    order = [index for group in optimizer["param_groups"] for index in group["params"]]
    weights = [slots.get(index, {}).get("ema") for index in order]
    raw, decay = _first(saved, "netG_dict", "dae_state_dict"), _argument(saved, "ema_decay")
    step = saved.get("global_step")
    return DetectedLayout(
        "lsgm", weights, raw, step, decay, _constant(decay), where="the optimizer"
    )


def _timm(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if not signs.has_weights(saved.get("state_dict_ema")):
        return None
    decay = _argument(saved, "model_ema_decay")
    weights = saved["state_dict_ema"]
    return DetectedLayout(
        "timm", weights, _raw(saved), None, decay, _constant(decay), where="state_dict_ema"
    )


def _ema_pytorch(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if "initted" not in saved or not (weights := under(saved, "ema_model.")):
        return None
    return DetectedLayout(
        "ema_pytorch", weights, under(saved, "online_model.") or None, saved.get("step")
    )


def _averaged_model(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if "n_averaged" not in saved or not (weights := under(saved, "module.")):
        return None
    return DetectedLayout("averaged_model", weights, step=saved["n_averaged"])


def _lightning(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if "current_model_state" not in saved:
        return None
    step = saved.get("averaging_state", {}).get("n_averaged")
    return DetectedLayout(
        "lightning", saved["state_dict"], saved["current_model_state"], step, where="state_dict"
    )


def _mmengine(saved: Mapping[str, Any]) -> DetectedLayout | None:
    inner = as_state_dict(saved.get("ema_state_dict"))
    if inner is None or not as_state_dict(saved.get("state_dict")) or readings(inner):
        return None
    swapped = dict(inner)  # mmengine exchanges the two before it saves
    step = swapped.pop("steps", None)
    return DetectedLayout("mmengine", saved["state_dict"], swapped, step, where="state_dict")


def _latent_diffusion(saved: Mapping[str, Any]) -> DetectedLayout | None:
    """`LitEma` keeps each trainable parameter as a buffer, under its name without the dots."""
    state = as_state_dict(saved) or _raw(saved) or {}
    shadows = under(state, _LIT_EMA)
    decay, step = shadows.pop("decay", None), shadows.pop("num_updates", None)
    if decay is None or step is None or not shadows:
        return None
    # It averages the module's `model`, or, in an autoencoder, the module itself.
    for scope, submodules in [("model.", ("", "model.", "model.diffusion_model.")), ("", ("",))]:
        own = [name for name in under(state, scope) if name.replace(".", "") in shadows]
        if {name.replace(".", "") for name in own} != shadows.keys():
            continue
        if len(own) > len(shadows):
            raise unplaced(f"{_LIT_EMA}*, whose names fit several weights,")
        weights = {scope + name: shadows[name.replace(".", "")] for name in own}
        found = DetectedLayout(
            "latent_diffusion", weights, state, partial=True, where=f"{_LIT_EMA}*"
        )
        found.decay = float(f"{decay:.7g}")  # it was saved as float32
        found.step = None if step < 0 else int(step)  # -1 turns the warm-up off
        found.schedule = Constant(found.decay) if step < 0 else Warmup(found.decay)
        found.submodules = [p for p in submodules if all(n.startswith(p) for n in weights)]
        found.optional = {name for name in state if name.startswith(_LIT_EMA)}
        return found
    return None


def _nested(saved: Mapping[str, Any]) -> Iterator[DetectedLayout]:
    """A training checkpoint with another layout, or bare weights, under one of the usual keys."""
    places = {key: saved.get(key) for key in ("ema", "model_ema", "ema_state_dict")}
    if isinstance(callbacks := saved.get("callbacks"), Mapping):
        places["callbacks"] = callbacks.get("EMACallback")
    for key in ["callbacks", *filter(names.is_training_key, saved)]:  # ours, under any name there
        inside = (packed.unpack(value) or value for _, value in signs.walk(saved.get(key)))
        ours = filter(is_own, inside)
        places[key] = places.get(key) or next(ours, None)
    for key, inner in places.items():
        if not isinstance(inner, Mapping) or not (is_own(inner) or signs.has_weights(inner)):
            continue
        try:
            found = recognise(inner)
        except ValueError:
            continue  # it is then reported as an average that we cannot place
        if found.weights is None:
            found.format, found.weights, found.raw = "named", found.raw, None
        if key in ("model_ema", "ema_state_dict"):
            found.format = key
        found.where, found.raw = key, _raw(saved) or found.raw
        if found.step is None and is_number(saved.get("global_step")):
            found.step = int(saved["global_step"])
        if found.decay is None and is_number(decay := _argument(saved, "model_ema_decay")):
            # torchvision's scripts adjust this setting before they use it.
            found.decay = None if "n_averaged" in inner else float(decay)
        yield found


def _by_names(saved: Mapping[str, Any]) -> DetectedLayout | None:
    """One state dict under a key such as `params_ema` or `teacher`, alone or beside its like."""
    sets = {key: state for key, value in saved.items() if (state := as_state_dict(value))}
    averages = [key for key in sets if signs.names_averaged_weights(key, sets.keys() - {key})]
    if len(averages) != 1 or not signs.has_weights(weights := sets.pop(averages[0])):
        return None

    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        tensors = weights_in(state).items()
        return {clean_name(name).removeprefix("module."): t.shape for name, t in tensors}

    alike = [state for state in sets.values() if shapes(state) == shapes(weights)]
    if len(alike) != min(1, len(sets)):
        return None
    raw, step = next(iter(alike), None), names.step_in(saved)
    return DetectedLayout("named", weights, raw, step, where=averages[0])


def _plain(saved: Mapping[str, Any]) -> DetectedLayout | None:
    if (raw := as_state_dict(saved) or _raw(saved)) is None:
        return None
    # Stable Diffusion's files without an average still have these two numbers.
    return DetectedLayout(PLAIN, None, raw, optional={f"{_LIT_EMA}decay", f"{_LIT_EMA}num_updates"})


_LAYOUTS: list[Callable[[Mapping[str, Any]], DetectedLayout | None]] = [
    _own,
    _onetrainer,
    _diffusers,
    _torch_ema,
    _lsgm,
    _timm,
    _ema_pytorch,
    _averaged_model,
    _lightning,
    _mmengine,
    _latent_diffusion,
]
