"""The names under which transformers and PEFT save weights, which are not always the model's."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from ema.checks import some

_PEFT_PREFIX = "base_model.model."
_ADAPTER_SCALE = ("lora_alpha", "use_rslora", "alpha_pattern")  # change the output, but no shape


def adapter_weights(
    tensors: Mapping[str, Any], model: Any, names: Collection[str], config: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]] | None:
    """If PEFT saved `tensors`: them under the model's names, and the names of its adapter."""
    if not (adapters := getattr(model, "peft_config", None)):
        if config:
            raise ValueError("it is a PEFT adapter, but the model has none; add one with peft")
        return None
    active = getattr(model, "active_adapter", None)
    adapter = active if isinstance(active, str) else next(iter(adapters))
    own = [name for name in names if adapter in name.split(".")]
    saved_as = {_without_adapter(name, adapter): name for name in own}
    given = {name.removeprefix(_PEFT_PREFIX): value for name, value in tensors.items()}
    if not given.keys() & saved_as.keys():
        return None
    for option in _ADAPTER_SCALE:
        ours = getattr(adapters[adapter], option, None)
        if (config.get(option, ours) or None) != (ours or None):
            raise ValueError(
                f"the adapter has {option}={config[option]}, but the model has {ours}; "
                "build the model with the adapter's value"
            )
    saved_as |= {name.removeprefix(_PEFT_PREFIX): name for name in names}
    return {saved_as.get(name, name): value for name, value in given.items()}, own


def _without_adapter(name: str, adapter: str) -> str:
    name = f".{name.removeprefix(_PEFT_PREFIX)}."
    for inner, saved in [
        (f".modules_to_save.{adapter}.", "."),
        (f".lora_magnitude_vector.{adapter}.weight.", ".lora_magnitude_vector."),
        (f".{adapter}.", "."),
    ]:
        if inner in name:
            return saved.join(name.rsplit(inner, 1)).strip(".")
    return name.strip(".")


def is_transformers_model(model: nn.Module | None) -> bool:
    bases = type(model).__mro__
    ours = any(c.__name__ == "PreTrainedModel" and "transformers" in c.__module__ for c in bases)
    return ours and not getattr(model, "peft_config", None)


def converted(tensors: Mapping[str, Tensor], model: Any) -> dict[str, Any]:
    """`tensors` as the model's class loads them. It may rename, fuse and transpose them."""
    try:
        loaded, report = type(model).from_pretrained(
            None,
            config=model.config,
            state_dict=dict(tensors),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,  # they are in the report
            output_loading_info=True,
            local_files_only=True,
        )
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"{type(model).__name__} cannot convert them: {error}") from None
    mismatched = {key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]}
    # Those that the file has under the same name stay as they are, for the check of shapes.
    as_saved = {name: tensors[name] for name in mismatched & tensors.keys()}
    problems = {kind: report[f"{kind}_keys"] for kind in ("missing", "unexpected")}
    for kind, names in (problems | {"mismatched": mismatched - as_saved.keys()}).items():
        if keys := sorted(map(str, names)):
            raise ValueError(f"{type(model).__name__} finds {kind} keys: {some(keys)}")
    return dict(loaded.state_dict()) | as_saved
