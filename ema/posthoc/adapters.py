"""The LoRA layers in some checkpoints, with the scale of each, and whether they have a mean."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ema.checkpoints import lora
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.errors import ArgumentError
from ema.checkpoints.lazy import LazyTensor
from ema.checkpoints.safetensors_file import SafetensorsFile, is_safetensors
from ema.checks import some
from ema.posthoc.matching import Matched

_MAX_ERROR = 0.01  # of a layer's effect
_OWN_FOLDERS = f"put each adapter in a folder of its own, with its own {lora.CONFIG}"
_MERGE_FIRST = "merge each adapter into its model, and average those"


@dataclass(frozen=True)
class Source:
    """One checkpoint's factors of one layer."""

    down: LazyTensor
    up: LazyTensor
    scale: Callable[[int], float]
    """For a rank. It is 1 if it is unknown, and the rank must then stay."""
    is_scale_recorded: bool
    is_scale_known: bool
    fits_its_config: bool
    """False if the config beside it states another rank, since that is another adapter's."""

    @property
    def rank(self) -> int:
        return len(self.down.like)

    @property
    def is_a_product(self) -> bool:
        """Whether the shapes are those of `up @ down`. Some code keeps both factors transposed."""
        inputs, outputs = self.down.like.shape[1:].numel(), len(self.up.like)
        is_turned = not self.is_scale_known and self.rank > max(inputs, outputs)
        return self.up.like.shape[1:].numel() == self.rank and not is_turned


class Adapters:
    """No factor is read yet.

    Adapters whose effect is no product of two factors have no mean. One run's lie so close together
    that the mean of each tensor will do, but a soup of them is refused.

    Attributes:
        layers: those whose effects are to be averaged.
        can_grow: whether the mean may have a higher rank, which takes a known scale.
        config: the last checkpoint's settings, as far as it has any.
    """

    def __init__(
        self,
        checkpoints: Sequence[LazyCheckpoint],
        matched: Matched,
        stand_ins: Mapping[str, str],
        is_soup: bool,
    ) -> None:
        self._checkpoints, self._tensors, self._is_soup = checkpoints, matched.sources, is_soup
        self._configs: dict[object, Mapping[str, Any]] = {}
        names = matched.sources.keys() if len(checkpoints) > 1 else set()
        named = lora.pairs(names)
        pairs = [p for p in _taken(named, stand_ins) if {p.down, p.up} <= matched.averaged]
        file = matched.sources[pairs[0].down][-1].path if pairs else Path()
        self._are_of_diffusion = lora.are_of_diffusion(named, file)
        self.layers = {pair: self._sources(pair) for pair in pairs}
        self.can_grow = all(sources[-1].is_scale_known for sources in self.layers.values())
        self.config = next(reversed(self._configs.values()), {})
        self.notes: list[str] = []
        kind = self._other_kind(names)
        problem = f"the effect of these adapters is no product of two factors ({kind})"
        if kind and is_soup:
            raise ValueError(f"{problem}, so they have no mean; {_MERGE_FIRST}")
        for pair, sources in self.layers.items():
            _check_shapes(pair, sources, any_rank=not kind)
            if not kind:
                _check_scales(sources)
        if kind:
            self.layers, self.notes = {}, [f"Each tensor is averaged on its own, as {problem}."]
        stated = (config.get("base_model_name_or_path") for config in self._configs.values())
        if len(bases := dict.fromkeys(filter(None, stated))) > 1:
            problem = f"the adapters name different base models ({some(bases)})"
            warnings.warn(f"{problem}; their mean is useless unless those are one", stacklevel=4)

    def check_error(self, error: float) -> None:
        """That of the mean effect, which is large only if the rank had to stay."""
        if error <= _MAX_ERROR:
            return
        problem = (
            "the checkpoints do not tell LoRA's scale, so its rank must stay, and at that rank "
            f"the effect is up to {error:.1%} off the mean effect"
        )
        fix = _tell_the_scale(source for sources in self.layers.values() for source in sources)
        if self._is_soup:
            raise ValueError(f"{problem}; {fix}, or {_MERGE_FIRST}")
        raise ArgumentError(problem, f"{fix}, or average fewer with {{}}", "last")

    def _other_kind(self, names: Collection[str]) -> str | None:
        # DoRA scales the product by its length, which hardly changes between close weights.
        if self._is_soup and any("lora_magnitude_vector" in name for name in names):
            return "DoRA"
        for pair, sources in self.layers.items():
            if not all(source.is_a_product for source in sources):
                return f"the shape of {pair.up}"
        configs = [{}, *self._configs.values()]
        return next(filter(None, (lora.unsupported(names, config) for config in configs)), None)

    def _sources(self, pair: lora.Pair) -> list[Source]:
        sources = []
        factors = self._tensors[pair.down], self._tensors[pair.up]
        for checkpoint, down, up in zip(self._checkpoints, *factors, strict=True):
            config, stored = self._config(checkpoint, pair, down.path), None
            if pair.alpha in checkpoint.weights:
                stored = float(checkpoint.weights[pair.alpha].load())
            scale = partial(lora.scale, pair, config=config, alpha=stored)
            recorded = stored is not None or "lora_alpha" in config
            fits = config is checkpoint.lora_config or lora.allows(config, len(down.like))
            known = recorded or self._are_of_diffusion
            sources.append(Source(down, up, scale, recorded, known, fits))
        return sources

    def _config(self, checkpoint: LazyCheckpoint, pair: lora.Pair, file: Path) -> Mapping[str, Any]:
        if (key := (checkpoint, file, pair.layer.partition(".")[0])) not in self._configs:
            has_header = file.is_file() and is_safetensors(file)
            header = SafetensorsFile(file).metadata if has_header else {}
            self._configs[key] = checkpoint.lora_config or lora.config_for(pair.layer, file, header)
        return self._configs[key]


def _taken(pairs: list[lora.Pair], stand_ins: Mapping[str, str]) -> list[lora.Pair]:
    """Each pair with the factors that are averaged in its place, whose names may tell nothing."""
    found = {}
    for pair in pairs:
        down, up = (stand_ins.get(name, name) for name in (pair.down, pair.up))
        found[down] = pair._replace(down=down, up=up)
    return list(found.values())


def _check_shapes(pair: lora.Pair, sources: list[Source], any_rank: bool) -> None:
    def shape(source: Source) -> object:
        return source.down.like.shape[1:], len(source.up.like), any_rank or source.rank

    last = sources[-1]
    for source in sources:
        if shape(source) != shape(last):
            problem = f"{pair.down} or its pair has another shape in {source.down.path}"
            raise ValueError(f"{problem} than in {last.down.path}; {_MERGE_FIRST}")


def _check_scales(sources: list[Source]) -> None:
    """Ranks may differ only if the scale that goes with each is known."""
    last = sources[-1]
    for source in sources:
        if not source.fits_its_config:
            problem = f"{source.down.path} has the rank {source.rank}"
            raise ValueError(f"{problem}, and its config states another; {_OWN_FOLDERS}")
        is_unlike = source.rank != last.rank or source.is_scale_known != last.is_scale_known
        if is_unlike and not (source.is_scale_known and last.is_scale_known):
            silent, other = (last, source) if source.is_scale_known else (source, last)
            problem = f"{silent.down.path} does not tell LoRA's scale, so it cannot be weighed"
            share_a_folder = silent.down.path.parent == other.down.path.parent
            fix = _OWN_FOLDERS if share_a_folder else _tell_the_scale(sources)
            raise ValueError(f"{problem} against {other.down.path}; {fix}, or {_MERGE_FIRST}")


def _tell_the_scale(sources: Iterable[Source]) -> str:
    silent = (source for source in sources if not source.is_scale_known)
    files = dict.fromkeys(source.down.path.with_name(lora.CONFIG) for source in silent)
    return f"save PEFT's config, with their lora_alpha, as {some(files, 2)}"
