"""Making a PEFT model fit an average of adapters, which may need a higher rank than each."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def config_of(model: nn.Module) -> dict[str, Any]:
    """Empty for a model without adapters."""
    config = getattr(model, "active_peft_config", None)
    return config.to_dict() if config else {}


def fit_rank(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Gives each LoRA layer the rank that it has in `state`. Its alpha stays, so its scale changes.

    `state` may have the names of the model, or those of a saved adapter.
    """
    for layer, adapter, down, up in _layers(model):
        saved = state.get(down, state.get(down.replace(f".{adapter}", "")))
        if saved is None or (rank := len(saved)) == layer.r[adapter]:
            continue
        for axis, factor in enumerate(model.get_parameter(key) for key in (down, up)):
            factor.data = factor.new_zeros(*factor.shape[:axis], rank, *factor.shape[axis + 1 :])
        layer.r[adapter] = rank
        layer.set_scale(adapter, 1)
        config: Any = model.active_peft_config
        config.r, config.rank_pattern = rank, {}


def rescaled(state: dict[str, Tensor], own: nn.Module, other: nn.Module) -> dict[str, Tensor]:
    """The state of the model `own`, such that its adapters have the same effect in `other`."""
    fit_rank(other, state)
    scales = {up: layer.scaling[adapter] for layer, adapter, _, up in _layers(other)}
    factors = {
        up: state[up] * (layer.scaling[adapter] / scales[up])
        for layer, adapter, _, up in _layers(own)
        if up in scales
    }
    return state | factors


def _layers(model: nn.Module) -> list[tuple[Any, str, str, str]]:
    """Each LoRA layer, with the names of the adapter and of its two factors."""
    if config_of(model).get("peft_type") != "LORA":
        return []
    names, adapter, found = model.state_dict(), str(model.active_adapter), []
    for prefix, layer in model.named_modules():
        for form in (f"{prefix}.lora_#.{adapter}.weight", f"{prefix}.lora_embedding_#.{adapter}"):
            if (down := form.replace("#", "A")) in names:
                found.append((layer, adapter, down, form.replace("#", "B")))
    return found
