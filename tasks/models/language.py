"""Hugging Face language models and text classifiers, trained fully or through LoRA."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tasks import history
from tasks.extras import require
from tasks.models import builds_on_meta

Marker = Callable[[Iterable[nn.Parameter]], None]


@builds_on_meta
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
    model, _ = _load("AutoModelForCausalLM", name, dtype, mark_reloadable)
    encoders = require("transformers", extra="language").MODEL_FOR_MASKED_LM_MAPPING
    looks_ahead = type(model.config) in encoders and not getattr(model.config, "is_decoder", True)
    if looks_ahead and not history.current().unchecked:
        raise ValueError(
            f"{name} is an encoder, which sees the token that it should predict; "
            "use a causal model, or task=text to classify"
        )
    return model


@builds_on_meta
def encoder(
    name: str,
    label_names: Sequence[str],
    dtype: str = "float32",
    *,
    mark_reloadable: Marker | None = None,
) -> nn.Module:
    """Load a pretrained encoder with a head for these classes, to train all its weights.

    Args:
        name, dtype, mark_reloadable: as for `causal_lm`.
        label_names: from the task, the classes in their order.

    Returns:
        The model, in training mode.

    Example::

        python -m trainer task=text task.root=reviews.csv model.name=FacebookAI/roberta-base
    """
    return _classifier(name, label_names, dtype, mark_reloadable)[0]


@builds_on_meta
def lora(
    name: str,
    dtype: str = "float32",
    rank: int = 8,
    alpha: int = 16,
    modules: str | list[str] = "all-linear",
    *,
    mark_reloadable: Marker | None = None,
    label_names: Sequence[str] = (),
) -> nn.Module:
    """Load a pretrained language model, freeze it, and add LoRA adapters.

    Args:
        name, dtype, mark_reloadable: as for `causal_lm`.
        rank: the adapters' rank.
        alpha: an adapter's output is scaled by `alpha / rank`.
        modules: the layers to adapt, as PEFT's `target_modules`.
        label_names: from the task. With them the model is that of `encoder`, and else a causal one.

    Returns:
        A PEFT model in which only the adapters and a classifier's head are trainable.

    Example::

        python -m trainer task=language model=lora +ema=parameter_list
    """
    with torch.device("cpu"):  # the tensors that an import makes need values
        peft = require("peft", extra="language")
    if label_names:
        model, new = _classifier(name, label_names, dtype, mark_reloadable)
        if model.device.type == "meta" and getattr(model.base_model, "pooler", None):
            # Only loading tells whether the pooler was published. Such encoders are small.
            with torch.device("cpu"), torch.random.fork_rng(devices=[]):
                new = _classifier(name, label_names, dtype, None)[1]
        kind, trained = "SEQ_CLS", _head_and(new, model)
    else:
        model = causal_lm(name, dtype, mark_reloadable=mark_reloadable)
        kind, trained = "CAUSAL_LM", []
    transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())  # GPT-2's
    config = peft.LoraConfig(
        task_type=kind,
        r=rank,
        lora_alpha=alpha,
        target_modules=modules,
        fan_in_fan_out=transposed,
        modules_to_save=trained or None,
    )
    return peft.get_peft_model(model, config)


def _classifier(
    name: str, label_names: Sequence[str], dtype: str, mark_reloadable: Marker | None
) -> tuple[Any, set[str]]:
    """The model, and the names of the tensors that it was not published with."""
    config = load_pretrained("AutoConfig", name)
    published = [config.id2label[row] for row in range(config.num_labels)]
    config.id2label = dict(enumerate(label_names))
    config.label2id = {label: row for row, label in enumerate(label_names)}
    config.problem_type = "single_label_classification"
    if getattr(config, "pad_token_id", None) is None:  # a decoder finds a text's end by it
        config.pad_token_id = padding_id(load_pretrained("AutoTokenizer", name))
    kind = "AutoModelForSequenceClassification"
    options = {"config": config, "ignore_mismatched_sizes": True}
    model, new = _load(kind, name, dtype, mark_reloadable, **options)
    if len(published) == len(label_names) and published[0] != "LABEL_0":
        _relabel(model, published, label_names)
    return model, new


@torch.no_grad()
def _relabel(model: nn.Module, published: list[str], label_names: Sequence[str]) -> None:
    """In a head that fits by chance, a class keeps its row only if it has the same name."""
    head = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    for tensor in head.parameters():
        rows = dict(zip(published, tensor.clone(), strict=True))
        for row, name in zip(tensor, label_names, strict=True):
            row.copy_(rows.get(name, torch.zeros_like(row)))


def _head_and(new: set[str], model: Any) -> list[str]:
    """The modules outside the model's body, and those in it that have new tensors."""
    body = f"{model.base_model_prefix}."
    head = {
        key.partition(".")[0] for key, _ in model.named_parameters() if not key.startswith(body)
    }
    return sorted(head | {key.rpartition(".")[0] for key in new if key.startswith(body)})


def _load(
    kind: str, name: str, dtype: str, mark_reloadable: Marker | None, **options: Any
) -> tuple[Any, set[str]]:
    if dtype not in ("float32", "bfloat16"):
        raise ValueError(f"dtype is {dtype!r}; use float32 or bfloat16")
    if torch.empty(0).is_meta:  # a rank that will be sent its shards
        return _without_weights(kind, name, dtype, options.get("config")), set()
    model, report = load_pretrained(kind, name, dtype=dtype, output_loading_info=True, **options)
    if (adapters := getattr(model, "peft_config", None)) and not history.current().unchecked:
        base = next(iter(adapters.values())).base_model_name_or_path
        fix = f"use model=lora model.name={base} train.init_from={name}"
        raise ValueError(f"{name} is an adapter, and no whole model; to go on from it, {fix}")
    resized = (key if isinstance(key, str) else key[0] for key in report["mismatched_keys"])
    new = {*report["missing_keys"], *resized}
    if mark_reloadable:
        mark_reloadable(p for key, p in model.named_parameters() if key not in new)
    return model.train(), new


def _without_weights(kind: str, name: str, dtype: str, config: Any) -> nn.Module:
    with torch.device("cpu"):  # the tensors that an import makes need values
        auto = getattr(require("transformers", extra="language"), kind)
        config = config or load_pretrained("AutoConfig", name)
    model = auto.from_config(config, dtype=getattr(torch, dtype))
    with suppress(OSError):  # not every model has one
        model.generation_config = load_pretrained("GenerationConfig", name)
    return model


def check_length(model: nn.Module, tokens: int, setting: str) -> None:
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None) or -1
    if tokens > limit > 0:
        problem = f"a sample has {tokens} tokens, and this model reads at most {limit}"
        raise ValueError(f"{problem}; set task.{setting}={limit}")


def padding_id(tokenizer: Any) -> int:
    """A decoder's tokenizer has no token for it, and then pads with the end of a text."""
    return next(n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if n is not None)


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
        fix = "set model.name to the Hub name or the folder of a model that suits this task"
        raise OSError(f"cannot load {name!r} ({cause}); {fix}") from None
