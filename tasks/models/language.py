"""Hugging Face causal language models, trained fully or through LoRA."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tasks.extras import require

Marker = Callable[[Iterable[nn.Parameter]], None]


def causal_lm(
    name: str, dtype: str = "float32", *, mark_reloadable: Marker | None = None
) -> nn.Module:
    """Load a pretrained causal language model, to train all its weights.

    Args:
        name: a model's name on the Hugging Face Hub, or a folder.
        dtype: the weights' type, "float32" or "bfloat16".
        mark_reloadable: from the trainer, to be told of the parameters that were loaded.

    Returns:
        The model, in training mode.

    Raises:
        OSError: if the model cannot be loaded.

    Example::

        python -m trainer task=language model.name=distilbert/distilgpt2
    """
    if dtype not in ("float32", "bfloat16"):
        raise ValueError(f"dtype is {dtype!r}; use float32 or bfloat16")
    if torch.empty(0).is_meta:  # a rank that will be sent its shards
        return _without_weights(name, dtype)
    model, report = load_pretrained(
        "AutoModelForCausalLM", name, dtype=dtype, output_loading_info=True
    )
    if mark_reloadable:
        mark_reloadable(
            p for key, p in model.named_parameters() if key not in report["missing_keys"]
        )
    return model.train()


def lora(
    name: str,
    dtype: str = "float32",
    rank: int = 8,
    alpha: int = 16,
    modules: str | list[str] = "all-linear",
    *,
    mark_reloadable: Marker | None = None,
) -> nn.Module:
    """Load a pretrained causal language model, freeze it, and add LoRA adapters.

    Args:
        name, dtype, mark_reloadable: as for `causal_lm`.
        rank: the adapters' rank.
        alpha: an adapter's output is scaled by `alpha / rank`.
        modules: the layers to adapt, as PEFT's `target_modules`.

    Returns:
        A PEFT model in which only the adapters are trainable.

    Example::

        python -m trainer task=language model=lora +ema=parameter_list
    """
    peft = require("peft", extra="language")
    model = causal_lm(name, dtype, mark_reloadable=mark_reloadable)
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # GPT-2's
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=modules,
        fan_in_fan_out=transposed,
    )
    return peft.get_peft_model(model, config)


def _without_weights(name: str, dtype: str) -> nn.Module:
    kind = require("transformers", extra="language").AutoModelForCausalLM
    model = kind.from_config(load_pretrained("AutoConfig", name), dtype=getattr(torch, dtype))
    with suppress(OSError):  # not every model has one
        model.generation_config = load_pretrained("GenerationConfig", name)
    return model


def load_pretrained(kind: str, name: str, **options: Any) -> Any:
    transformers = require("transformers", extra="language")
    transformers.utils.logging.disable_progress_bar()
    folder = Path(str(name)).expanduser()
    try:
        # As it was typed, since an adapter's export names its base by this.
        typed = str(folder) if str(name).startswith("~") else str(name)
        return getattr(transformers, kind).from_pretrained(typed, **options)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        cause = cause if folder.is_dir() else f"it is no folder here, and as a Hub name: {cause}"
        fix = "set model.name to a Hub name or a folder"
        raise OSError(f"cannot load {name!r} ({cause}); {fix}") from None
