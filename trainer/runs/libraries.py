"""The folders that timm, transformers, PEFT and diffusers open, written by those libraries."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.errors import UserError
from trainer.store.metadata import Metadata

Saver = Callable[[Any, Metadata, Path], str]
"""Writes a model to a folder, and returns the line that opens it, with {} for the folder."""

_PREPROCESSING = ("input_size", "interpolation", "crop_mode", "crop_pct", "mean", "std")


def library_of(model: nn.Module) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return next((name for name in SAVERS if name in packages), None)


def _timm(model: Any, metadata: Metadata, folder: Path) -> str:
    from timm.models import save_for_hf

    published = model.pretrained_cfg
    # Drop what is true only of the published weights: their classes and their test settings.
    stale = ("test_", "label_") if "input_size" in metadata else ()
    model.pretrained_cfg = {k: v for k, v in published.items() if not k.startswith(stale)}
    model.pretrained_cfg |= {key: metadata[key] for key in _PREPROCESSING if key in metadata}
    names = {"label_names": _label_names(metadata, model.num_classes) or None}
    save_for_hf(
        model.to(memory_format=torch.contiguous_format), str(folder), names, safe_serialization=True
    )
    return 'timm.create_model("local-dir:{}", pretrained=True)'


def _transformers(model: Any, metadata: Metadata, folder: Path) -> str:
    if names := _label_names(metadata, model.config.num_labels):
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}
    model.save_pretrained(folder)
    _save_processor(metadata, folder)
    if {"tokenizer", "label_names"} <= metadata.keys():
        return 'transformers.pipeline("text-classification", "{}", truncation=True)'
    return f'transformers.{type(model).__name__}.from_pretrained("{{}}")'


def _peft(model: Any, metadata: Metadata, folder: Path) -> str:
    model.save_pretrained(folder)
    _save_processor(metadata, folder)
    kind = "ForCausalLM" if model.active_peft_config.task_type == "CAUSAL_LM" else ""
    return f'peft.AutoPeftModel{kind}.from_pretrained("{{}}")'


def _diffusers(model: Any, metadata: Metadata, folder: Path) -> str:
    import diffusers

    if "scheduler" not in metadata:
        raise UserError("this run's task names no scheduler of diffusers; export to a .safetensors")
    api: Any = diffusers
    scheduler = getattr(api, metadata["scheduler"]["_class_name"]).from_config(
        metadata["scheduler"]
    )
    api.DDPMPipeline(unet=model, scheduler=scheduler).save_pretrained(folder)
    steps = metadata["num_inference_steps"]
    return f'diffusers.DiffusionPipeline.from_pretrained("{{}}")(num_inference_steps={steps})'


def _label_names(metadata: Metadata, outputs: int) -> list[str]:
    """One for each output, since the libraries size the head by them. It may have spare ones."""
    names = metadata.get("label_names") or []
    return names and [*names, *(f"unused {number}" for number in range(len(names), outputs))]


def _save_processor(metadata: Metadata, folder: Path) -> None:
    import transformers
    from PIL.Image import Resampling

    if "tokenizer" in metadata:
        source = str(Path(metadata["tokenizer"]).expanduser())
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer.model_max_length = metadata.get("max_length", tokenizer.model_max_length)
        if "label_names" in metadata and tokenizer.pad_token is None:  # as it was padded in the run
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.save_pretrained(folder)
    if "crop_mode" in metadata:
        _, height, width = metadata["input_size"]
        whole, crops = {"height": height, "width": width}, metadata["crop_mode"] == "center"
        # BiT's processor has no steps but these, so it suits any model.
        transformers.BitImageProcessor(
            size={"shortest_edge": height} if crops else whole,
            resample=Resampling[metadata["interpolation"].upper()],
            crop_size=whole,
            image_mean=metadata["mean"],
            image_std=metadata["std"],
            do_convert_rgb=len(metadata["mean"]) == 3,
        ).save_pretrained(folder)


SAVERS: dict[str, Saver] = {
    "peft": _peft,
    "transformers": _transformers,
    "diffusers": _diffusers,
    "timm": _timm,
}
