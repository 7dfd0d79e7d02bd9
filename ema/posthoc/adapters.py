"""The LoRA layers in some checkpoints, with the scale of each, and whether they have a mean."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ema.checkpoints import lora
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.lazy import LazyTensor
from ema.checkpoints.safetensors_file import SafetensorsFile, is_safetensors
from ema.posthoc.matching import Matched

MERGE_FIRST = "merge each adapter into its model, and average those"


@dataclass(frozen=True)
class Source:
    """One checkpoint's factors of one layer."""

    down: LazyTensor
    up: LazyTensor
    scale: Callable[[int], float]
    """For a rank."""
    is_scale_recorded: bool

    @property
    def rank(self) -> int:
        return len(self.down.like)

    @property
    def is_a_product(self) -> bool:
        """Whether the shapes are those of `up @ down`. Some code keeps both factors transposed."""
        inputs, outputs = self.down.like.shape[1:].numel(), len(self.up.like)
        is_turned = not self.is_scale_recorded and self.rank > max(inputs, outputs)
        return self.up.like.shape[1:].numel() == self.rank and not is_turned


class Adapters:
    """No factor is read yet.

    Attributes:
        layers: empty if there are none, or if they are `unsupported`.
        unsupported: what makes their effect other than a product of two factors.
        config: the last checkpoint's settings, as far as it has any.
    """

    def __init__(self, checkpoints: Sequence[LazyCheckpoint], matched: Matched) -> None:
        self._checkpoints, self._tensors = checkpoints, matched.sources
        self._configs: dict[object, Mapping[str, Any]] = {}
        names = matched.sources.keys() if len(checkpoints) > 1 else set()
        pairs = [pair for pair in lora.pairs(names) if {pair.down, pair.up} <= matched.averaged]
        self.layers = {pair: self._sources(pair) for pair in pairs}
        self.config = next(reversed(self._configs.values()), {})
        kinds = (lora.unsupported(names, config) for config in [{}, *self._configs.values()])
        self.unsupported = next(filter(None, kinds), None)
        for pair, sources in self.layers.items():
            if not all(source.is_a_product for source in sources):
                self.unsupported = f"the shape of {pair.up}"
        for pair, sources in self.layers.items():
            self._check_shapes(pair, sources)
        if self.unsupported:
            self.layers = {}

    @property
    def bases(self) -> list[str]:
        """The models that the configs name as theirs."""
        named = (config.get("base_model_name_or_path") for config in self._configs.values())
        return list(dict.fromkeys(filter(None, named)))

    def _sources(self, pair: lora.Pair) -> list[Source]:
        sources = []
        factors = self._tensors[pair.down], self._tensors[pair.up]
        for checkpoint, down, up in zip(self._checkpoints, *factors, strict=True):
            config, stored = self._config(checkpoint, pair, down.path), None
            if pair.alpha in checkpoint.weights:
                stored = float(checkpoint.weights[pair.alpha].load())
            scale = partial(lora.scale, pair, config=config, alpha=stored)
            sources.append(Source(down, up, scale, stored is not None or "lora_alpha" in config))
        return sources

    def _config(self, checkpoint: LazyCheckpoint, pair: lora.Pair, file: Path) -> Mapping[str, Any]:
        if (key := (checkpoint, file, pair.layer.partition(".")[0])) not in self._configs:
            has_header = file.is_file() and is_safetensors(file)
            header = SafetensorsFile(file).metadata if has_header else {}
            self._configs[key] = checkpoint.lora_config or lora.config_for(pair.layer, file, header)
        return self._configs[key]

    def _check_shapes(self, pair: lora.Pair, sources: list[Source]) -> None:
        """Only the rank may differ, and only if the scale that goes with it is known."""
        last = sources[-1]
        for each in sources:
            sides = [(one.down.like.shape[1:], len(one.up.like)) for one in (each, last)]
            is_known = (each.is_scale_recorded and last.is_scale_recorded) or pair.convention == "1"
            if sides[0] != sides[1] or (
                each.rank != last.rank and (self.unsupported or not is_known)
            ):
                problem = f"{pair.down} or its pair has another shape in {each.down.path}"
                raise ValueError(f"{problem} than in {last.down.path}; {MERGE_FIRST}")
