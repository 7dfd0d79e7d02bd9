"""Where other projects keep their averages: one recogniser for each layout."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ema.checks import some
from ema.schedules import Constant, InversePower, Ramp, Schedule, Warmup

OWN_FORMAT, OWN_VERSION = "ema", 1
OWN_KEYS = ("step", "settings", "schedules", "pending", "averages", "copied")


@dataclass
class Found:
    """What a file holds, under the file's own names. A list is in parameter order."""

    format: str
    weights: Mapping[str, Any] | list[Tensor | None] | None
    raw: Mapping[str, Any] | list[Tensor | None] | None = None
    step: Any = None
    decay: Any = None
    schedule: Schedule | None = None  # only if the file tells how to go on
    start: int = 0
    partial: bool = False  # by name, but of the averaged tensors only

    def __post_init__(self) -> None:
        self.step = None if self.step is None else int(self.step)
        self.decay = None if self.decay is None else float(self.decay)


def is_own(saved: Any) -> bool:
    if not isinstance(saved, Mapping) or saved.get("format") != OWN_FORMAT:
        return False
    if saved.get("version") != OWN_VERSION:
        raise ValueError(f"the state has version {saved.get('version')}; upgrade ema-trainer")
    return True


def recognise(saved: Any) -> Found:
    if not isinstance(saved, Mapping):
        raise ValueError(f"unknown layout: found a {type(saved).__name__}, not a dict")
    for recogniser in _RECOGNISERS:
        if found := recogniser(saved):
            return found
    raise ValueError(f"unknown layout: found the keys {some(saved, most=10) or '(none)'}")


def _tensors(value: Any) -> Mapping[str, Any] | None:
    """`value`, if it is a state dict."""
    named = isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
    if not named or not any(isinstance(item, Tensor) for item in value.values()):
        return None
    plain = all(isinstance(v, Tensor) or k.endswith("_extra_state") for k, v in value.items())
    return value if plain else None


def _under(saved: Mapping[Any, Any], prefix: str) -> dict[str, Any] | None:
    return {k[len(prefix) :]: v for k, v in saved.items() if str(k).startswith(prefix)} or None


def _first(saved: Mapping[str, Any], *keys: str) -> Any:
    return next((saved[key] for key in keys if saved.get(key) is not None), None)


def _argument(saved: Mapping[str, Any], name: str) -> Any:
    arguments = saved.get("args")
    return arguments.get(name) if isinstance(arguments, Mapping) else getattr(arguments, name, None)


def _constant(decay: Any) -> Schedule | None:
    return None if decay is None else Constant(decay)


def _own(saved: Mapping[str, Any]) -> Found | None:
    if not is_own(saved):
        return None
    name, average = next(iter(saved["averages"].items()))
    decay = (saved["schedules"][name] or {}).get("decay")
    return Found(OWN_FORMAT, saved["copied"] | average, None, saved["step"], decay, partial=True)


def _onetrainer(saved: Mapping[str, Any]) -> Found | None:
    if "ema_parameters" not in saved:
        return None
    # The step is not saved, and starting the warm-up again would wipe the average.
    decay = saved.get("decay")
    weights = list(saved["ema_parameters"])
    return Found("onetrainer", weights, decay=decay, schedule=_constant(decay))


def _diffusers(saved: Mapping[str, Any]) -> Found | None:
    if "shadow_params" not in saved or "optimization_step" not in saved:
        return None
    decay, start = saved["decay"], saved.get("update_after_step", 0)
    found = Found(
        "diffusers", list(saved["shadow_params"]), None, saved["optimization_step"], decay
    )
    if saved.get("min_decay"):
        return found
    if saved.get("use_ema_warmup"):
        found.schedule, found.start = InversePower(decay, saved["inv_gamma"], saved["power"]), start
    else:
        found.schedule, found.start = Warmup(decay), start + 1  # its count is one behind
    return found


def _torch_ema(saved: Mapping[str, Any]) -> Found | None:
    if "shadow_params" not in saved:
        return None
    step, decay, raw = saved.get("num_updates"), saved["decay"], saved.get("collected_params")
    schedule = Constant(decay) if step is None else Warmup(decay)
    return Found("torch_ema", list(saved["shadow_params"]), raw or None, step, decay, schedule)


def _openfold(saved: Mapping[str, Any]) -> Found | None:
    if not _tensors(saved.get("params")):
        return None
    decay = saved.get("decay")
    return Found("openfold", saved["params"], decay=decay, schedule=_constant(decay))


def _rt_detr(saved: Mapping[str, Any]) -> Found | None:
    if not _tensors(saved.get("module")):
        return None
    decay, warmups = saved.get("decay"), saved.get("warmups")
    schedule = Ramp(decay, warmups) if decay and warmups else None
    return Found("rt_detr", saved["module"], None, saved.get("updates"), decay, schedule)


def _lsgm(saved: Mapping[str, Any]) -> Found | None:
    optimizer = _first(saved, "optimizerG", "dae_optimizer") or saved
    slots = optimizer.get("state", {})
    if "param_groups" not in optimizer or not any("ema" in slot for slot in slots.values()):
        return None
    order = [index for group in optimizer["param_groups"] for index in group["params"]]
    weights = [slots.get(index, {}).get("ema") for index in order]
    raw, decay = _first(saved, "netG_dict", "dae_state_dict"), _argument(saved, "ema_decay")
    return Found("lsgm", weights, raw, saved.get("global_step"), decay, _constant(decay))


def _timm(saved: Mapping[str, Any]) -> Found | None:
    if "state_dict_ema" not in saved:
        return None
    decay = _argument(saved, "model_ema_decay")
    raw = saved.get("state_dict")
    return Found("timm", saved["state_dict_ema"], raw, None, decay, _constant(decay))


def _ema_pytorch(saved: Mapping[str, Any]) -> Found | None:
    if "initted" not in saved or not (weights := _under(saved, "ema_model.")):
        return None
    return Found("ema_pytorch", weights, _under(saved, "online_model."), saved.get("step"))


def _averaged_model(saved: Mapping[str, Any]) -> Found | None:
    if "n_averaged" not in saved or not (weights := _under(saved, "module.")):
        return None
    return Found("averaged_model", weights, step=saved["n_averaged"])


def _lightning(saved: Mapping[str, Any]) -> Found | None:
    if "current_model_state" not in saved:
        return None
    step = saved.get("averaging_state", {}).get("n_averaged")
    return Found("lightning", saved["state_dict"], saved["current_model_state"], step)


def _mmengine(saved: Mapping[str, Any]) -> Found | None:
    if "ema_state_dict" not in saved or "state_dict" not in saved:
        return None
    swapped = dict(saved["ema_state_dict"])  # mmengine exchanges the two before it saves
    step = swapped.pop("steps", None)
    return Found("mmengine", saved["state_dict"], swapped, step)


def _nested(saved: Mapping[str, Any]) -> Found | None:
    """A training checkpoint with one of the layouts above, or bare weights, under `ema`."""
    callbacks = saved.get("callbacks")  # where Lightning keeps our callback's state
    ours = callbacks.get("EMACallback") if isinstance(callbacks, Mapping) else None
    if not isinstance(inner := saved.get("ema", ours or None), Mapping):
        return None
    found = recognise(inner)
    if found.weights is None:
        found.format, found.weights, found.raw = "named", found.raw, None
    found.raw = _tensors(_first(saved, "state_dict", "model")) or found.raw
    if found.step is None and "global_step" in saved:
        found.step = int(saved["global_step"])
    return found


def _plain(saved: Mapping[str, Any]) -> Found | None:
    if _tensors(saved):
        return Found("plain", None, saved)
    raw = _tensors(_first(saved, "state_dict", "model"))
    # Reading only the raw weights of a file that has an average somewhere would mislead.
    if raw is None or any("ema" in str(key).lower() and saved[key] is not None for key in saved):
        return None
    return Found("plain", None, raw)


_RECOGNISERS: list[Callable[[Mapping[str, Any]], Found | None]] = [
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
    _nested,
    _openfold,
    _rt_detr,
    _plain,
]
