"""LoRA's factors in a checkpoint: their names, and the scale that their product gets."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ema.checkpoints import json_files
from ema.checks import is_number

CONFIG = "adapter_config.json"
IN_HEADER = "lora_adapter_metadata"  # where diffusers keeps the same settings
_FILE_OF_DIFFUSERS = "pytorch_lora_weights"
_BASES = ("weight", "base_layer.weight", "linear.weight", "base.weight")

# The part of the first factor's name, and what the second one has in its place.
_FACTORS = {
    "lora_A": "lora_B",  # PEFT, diffusers and loralib
    "lora_embedding_A": "lora_embedding_B",
    "lora_a": "lora_b",  # torchtune
    "lora_down": "lora_up",  # kohya's scripts
    "lora.down": "lora.up",  # diffusers, before it used PEFT
}
_FIRST = re.compile(rf"(.*?)(?<![^./])({'|'.join(map(re.escape, _FACTORS))})((\..*)?)")
# What only a diffusion model's adapter has at the start of a name.
_OF_DIFFUSION = re.compile(
    r"(.*/)?(unet|diffusion_model|transformer\.(single_)?transformer_blocks)\."
)
_NOT_A_PRODUCT = re.compile(r"\b(hada_w|lokr_w|lora_E\b|lora_mid\b|vera_lambda|lora_B\b.*bias$)")
# With these starts, loading an adapter changes its base in a way that depends on the rank.
_CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|astra|lora_ga")


class Pair(NamedTuple):
    """The names of a layer's factors. Its effect is `scale * up @ down`."""

    down: str
    up: str
    layer: str
    """With a dot at its end."""
    alpha: str | None
    """kohya's files store it beside the factors."""
    is_alone: bool
    """Whether it stands without the weight that it adapts, as in a file of the adapter alone."""


def pairs(names: Collection[str]) -> list[Pair]:
    found = []
    for name in names:
        if "lora" in name and (match := _FIRST.fullmatch(name)):
            layer, first, rest = match[1], match[2], match[3]
            if (up := layer + _FACTORS[first] + rest) in names:
                # In a whole model, an `alpha` may be anything, and its own code scales the layer.
                is_alone = rest == ".weight" and not any(layer + n in names for n in _BASES)
                has_alpha = f"{layer}alpha" in names and (is_alone or first == "lora_down")
                found.append(
                    Pair(name, up, layer, f"{layer}alpha" if has_alpha else None, is_alone)
                )
    return found


def are_of_diffusion(found: Collection[Pair], file: Path) -> bool:
    """Pipelines load such a file without a config, with the scale 1 unless it records another."""
    if not all(pair.is_alone for pair in found):
        return False
    by_name = (
        _OF_DIFFUSION.match(p.layer) or "down" in p.down.removeprefix(p.layer) for p in found
    )
    return file.stem == _FILE_OF_DIFFUSERS or any(by_name)


def unsupported(names: Collection[str], config: Mapping[str, Any]) -> str | None:
    """What makes its effect other than the product of two factors that can get another rank."""
    if _CHANGES_THE_BASE.fullmatch(str(start := config.get("init_lora_weights"))):
        return f"init_lora_weights={start}"
    for option in ("target_parameters", "use_bdlora", "kasa_config"):
        if config.get(option):
            return option
    return next(filter(_NOT_A_PRODUCT.search, names), None)


def config_for(layer: str, file: Path, header: Mapping[str, str]) -> Mapping[str, Any]:
    """PEFT's settings from the header of the factors' file or from beside it. Empty if neither."""
    if IN_HEADER not in header:
        config = json_files.read(path := file.with_name(CONFIG))
        if not is_number(alpha := config.get("lora_alpha", 1)) or not 0 < alpha < math.inf:
            raise ValueError(f"lora_alpha is {alpha!r} in {path}; make it a number above 0")
        return config
    settings = json.loads(header[IN_HEADER])  # a pipeline's have their model's name before them
    prefix = layer.rpartition("/")[2].partition(".")[0] + "."
    return settings | {key.removeprefix(prefix): value for key, value in settings.items()}


def allows(config: Mapping[str, Any], rank: int) -> bool:
    """Whether the adapter that it describes can have a layer of that rank."""
    return rank in (config.get("r", rank), *(config.get("rank_pattern") or {}).values())


def scale(pair: Pair, rank: int, config: Mapping[str, Any], alpha: float | None) -> float:
    """`alpha` is the one beside the factors, if any. Without any alpha, the scale is 1."""
    if alpha is None and "lora_alpha" in config:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (a for name, a in patterns if re.fullmatch(rf"(.*[./])?({name})\.", pair.layer))
        alpha = next(own, config["lora_alpha"])
    if alpha is None:
        return 1.0
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def update_config_beside(file: Path, resized: Mapping[str, Tensor]) -> None:
    if resized and file.suffix and (config := json_files.read(file.with_name(CONFIG))):
        file.with_name(CONFIG).write_text(json.dumps(_with_rank(config, resized), indent=2))


def updated_header(header: Mapping[str, str], resized: Mapping[str, Tensor]) -> Mapping[str, str]:
    if not resized or IN_HEADER not in header:
        return header
    return {**header, IN_HEADER: json.dumps(_with_rank(json.loads(header[IN_HEADER]), resized))}


def _with_rank(config: Mapping[str, Any], resized: Mapping[str, Tensor]) -> dict[str, Any]:
    """All layers have one rank once any is resized."""
    name, factor = next(iter(resized.items()))  # a shard may hold one factor of a pair
    new = {"r": factor.shape[0 if _FIRST.fullmatch(name) else 1], "rank_pattern": {}}
    return {key: new.get(key.rpartition(".")[2], value) for key, value in config.items()}
