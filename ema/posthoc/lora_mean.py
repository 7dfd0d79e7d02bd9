"""The weighted mean of LoRA adapters' effects, as one adapter.

A layer's effect is s B A, and the mean of the factors does not give the mean of that. But with the
coefficients c, the factors side by side do:

    sum of c(i) s(i) B(i) A(i)  =  [c(1) s(1) B(1) ... c(n) s(n) B(n)] [A(1); ...; A(n)]

Their rank is then cut by a singular value decomposition, as far as the effect allows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ema.checkpoints import lora
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.lazy import Chunk, LazyTensor
from ema.checkpoints.safetensors_file import SafetensorsFile, is_safetensors
from ema.posthoc.blend import Distances, not_finite
from ema.posthoc.matching import Matched
from ema.posthoc.weighted_sum import squared_norm

MAX_ERROR = 0.005  # of each layer's effect; with rounding to bfloat16 it stays under 1%
MERGE_FIRST = "merge each adapter into its model, and average those"


@dataclass(frozen=True)
class _Source:
    """One checkpoint's factors of one layer."""

    down: LazyTensor
    up: LazyTensor
    scale: Callable[[int], float]
    """For a rank."""

    @property
    def rank(self) -> int:
        return len(self.down.like)


@dataclass(frozen=True, eq=False)
class _Factor(LazyTensor):
    compute: Callable[[], Tensor]

    def read(self, chunk: Chunk) -> Tensor:
        return self.compute()[chunk]

    def write(self, chunk: Chunk, values: Tensor) -> NoReturn:
        raise TypeError("a factor of the mean is computed, and cannot be written")


class LoraMean:
    """It reads each layer twice, for the rank and for the factors, and holds one at a time.

    Attributes:
        rank: the same for all layers, as servers of adapters want it.
        factors: by name, what the output gets.
        distances: those between the effects.
        error: the largest distance of a layer's effect from the mean, over the size of that.
    """

    def __init__(self, layers: Mapping[lora.Pair, list[_Source]], coefficients: Sequence[float]):
        self._layers, self._coefficients = layers, coefficients
        self.distances = Distances([0.0] * (len(coefficients) - 1))
        lost = {pair: self._measure(pair) for pair in layers}
        needed = (int((tail > MAX_ERROR**2 * tail[0]).sum()) for tail in lost.values())
        self.rank = max(*needed, *(sources[-1].rank for sources in layers.values()))
        cut = [(float(tail[self.rank :][:1].sum()), float(tail[0])) for tail in lost.values()]
        self.distances.rounding = sum(part for part, _ in cut)
        self.error = math.sqrt(max(part / whole if whole else 0.0 for part, whole in cut))
        self._both = lru_cache(maxsize=1)(self._decompose)
        self.factors: dict[str, LazyTensor] = {}
        for pair, (*_, last) in layers.items():
            for axis, (name, own) in enumerate([(pair.down, last.down), (pair.up, last.up)]):
                shape = [*own.like.shape[:axis], self.rank, *own.like.shape[axis + 1 :]]
                like = torch.empty(shape, dtype=own.like.dtype, device="meta")
                self.factors[name] = _Factor(
                    own.path, like, partial(self._factor, pair, axis, like)
                )

    def notes(self, config: Mapping[str, Any]) -> list[str]:
        """`config` has the adapters' settings, as far as they are known."""
        notes = [
            f"The adapter's effect is within {self.error:.2%} of the mean effect in each layer."
        ]
        if config.get("use_dora"):
            notes = ["DoRA's directions and magnitudes are each averaged, and not their product."]
        pair, (*_, last) = next(iter(self._layers.items()))
        if self.rank != last.rank:
            build = ", and the same alpha" if pair.in_a_model or config else ""
            notes.append(
                f"That takes the rank {self.rank}, not {last.rank}. Where no config of the output "
                f"says so, build the model with this rank{build}."
            )
        return notes

    def _measure(self, pair: lora.Pair) -> Tensor:
        """For each rank from 0, the squared error of cutting there. Adds to `distances`."""
        whole_ups, whole_downs = self._read(pair)
        ranks = [len(down) for down in whole_downs]
        # In the orthonormal bases of a QR decomposition, the factors are small.
        ups = torch.linalg.qr(torch.cat(whole_ups, 1), mode="r").R.split(ranks, 1)
        downs = torch.linalg.qr(torch.cat(whole_downs).T, mode="r").R.T.split(ranks)
        mean = self._coefficients[0] * (effect := ups[0] @ downs[0])
        for index in range(1, len(ranks)):
            before, effect = effect, ups[index] @ downs[index]
            mean += self._coefficients[index] * effect
            self.distances.between[index - 1] += squared_norm(effect - before)
        self.distances.to_last += squared_norm(mean - effect)
        return torch.linalg.svdvals(mean).square().flip(0).cumsum(0).flip(0)

    def _decompose(self, pair: lora.Pair) -> tuple[Tensor, Tensor]:
        ups, downs = self._read(pair)
        weighted = [c * up for c, up in zip(self._coefficients, ups, strict=True)]
        left, up = torch.linalg.qr(torch.cat(weighted, 1))
        right, down = torch.linalg.qr(torch.cat(downs).T)
        u, values, v = torch.linalg.svd(up @ down.T, full_matrices=False)
        # The sizes go to the second factor, so that an effect of 0 can still be trained on.
        scale, rank = self._layers[pair][-1].scale(self.rank), self.rank
        up, down = left @ (u * values / scale)[:, :rank], v[:rank] @ right.T
        pad = torch.nn.functional.pad
        return pad(down, (0, 0, 0, rank - len(down))), pad(up, (0, rank - len(down)))

    def _factor(self, pair: lora.Pair, axis: int, like: Tensor) -> Tensor:
        return self._both(pair)[axis].reshape(like.shape).to(like.dtype)

    def _read(self, pair: lora.Pair) -> tuple[list[Tensor], list[Tensor]]:
        """Each source's s B and A, as matrices."""

        def matrix(name: str, tensor: LazyTensor) -> Tensor:
            if not (values := tensor.load().double().flatten(1)).isfinite().all():
                raise not_finite(name, tensor)
            return values

        sources = self._layers[pair]
        ups = [source.scale(source.rank) * matrix(pair.up, source.up) for source in sources]
        return ups, [matrix(pair.down, source.down) for source in sources]


class Adapters:
    """The LoRA layers among some checkpoints' tensors. Nothing large is read yet.

    Attributes:
        layers: empty if there are none, or if they are `unsupported`.
        unsupported: what makes their effect other than a product of two factors.
        config: the last checkpoint's settings, as far as it has any.
    """

    def __init__(self, checkpoints: Sequence[LazyCheckpoint], matched: Matched) -> None:
        self._checkpoints, self._matched = checkpoints, matched
        self._configs: dict[object, Mapping[str, Any]] = {}
        pairs = lora.pairs(matched.averaged) if len(checkpoints) > 1 else []
        self.layers = {pair: self._sources(pair) for pair in sorted(pairs)}
        self.config = next(reversed(self._configs.values()), {})
        kinds = (lora.unsupported(matched.averaged, c) for c in [{}, *self._configs.values()])
        self.unsupported = next(filter(None, kinds), None) if len(checkpoints) > 1 else None
        for pair, sources in self.layers.items():
            if any(each.up.like.shape[1:].numel() != each.rank for each in sources):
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

    def _sources(self, pair: lora.Pair) -> list[_Source]:
        tensors = self._matched.sources
        alphas = self._alphas(pair)
        sources = []
        for index, (down, up) in enumerate(zip(tensors[pair.down], tensors[pair.up], strict=True)):
            config = self._checkpoints[index].lora_config or self._config(pair, down.path)
            scale = partial(lora.scale, pair, config=config, alpha=alphas[index])
            sources.append(_Source(down, up, scale))
        return sources

    def _alphas(self, pair: lora.Pair) -> list[float | None]:
        """kohya's files have a number for each layer, which is no weight."""
        name = pair.layer + "alpha"
        own = [checkpoint.weights.get(name) for checkpoint in self._checkpoints]
        if own[-1] is None or own[-1].like.numel() != 1:
            return [None] * len(own)
        self._matched.averaged.discard(name)
        self._matched.sources[name] = [own[-1]]
        return [None if alpha is None else float(alpha.load()) for alpha in own]

    def _config(self, pair: lora.Pair, file: Path) -> Mapping[str, Any]:
        if (key := (file, pair.layer.partition(".")[0])) not in self._configs:
            has_header = file.is_file() and is_safetensors(file)
            header = SafetensorsFile(file).metadata if has_header else {}
            self._configs[key] = lora.config_for(pair.layer, file, header)
        return self._configs[key]

    def _check_shapes(self, pair: lora.Pair, sources: list[_Source]) -> None:
        """Only the rank may differ."""
        last = sources[-1]
        for each in sources:
            sides = [(one.down.like.shape[1:], len(one.up.like)) for one in (each, last)]
            if sides[0] != sides[1] or (self.unsupported and each.rank != last.rank):
                problem = f"{pair.down} or its pair has another shape in {each.down.path}"
                raise ValueError(f"{problem} than in {last.down.path}; {MERGE_FIRST}")
