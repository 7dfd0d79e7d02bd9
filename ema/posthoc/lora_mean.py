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
from typing import Any, NoReturn

import torch
from torch import Tensor

from ema.checkpoints import lora
from ema.checkpoints.lazy import Chunk, LazyTensor
from ema.posthoc.adapters import Adapters
from ema.posthoc.blend import Distances, not_finite
from ema.posthoc.weighted_sum import squared_norm

MAX_ERROR = 0.005  # of each layer's effect; with rounding to bfloat16 it stays under 1%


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
        rank: None if all layers keep theirs. Else they get this one, as servers of adapters want.
        factors: by name, what the output gets.
        distances: those between the effects.
        error: the largest distance of a layer's effect from the mean, over the size of that.
    """

    def __init__(self, adapters: Adapters, coefficients: Sequence[float]) -> None:
        self._layers = layers = adapters.layers
        self._coefficients = coefficients
        self.distances = Distances([0.0] * (len(coefficients) - 1))
        lost = {pair: self._measure(pair) for pair in layers}
        own = {pair: sources[-1].rank for pair, sources in layers.items()}
        needed = {pair: int((tail > MAX_ERROR**2 * tail[0]).sum()) for pair, tail in lost.items()}
        self.rank = None
        if adapters.can_grow and any(needed[pair] > own[pair] for pair in layers):
            self.rank = max(*needed.values(), *own.values())
        self.error = 0.0
        self.factors: dict[str, LazyTensor] = {}
        self._both = lru_cache(maxsize=1)(self._decompose)
        for pair, (*_, last) in layers.items():
            rank, tail = self.rank or last.rank, lost[pair]
            if rank < len(tail) and tail[0]:
                self.distances.rounding += float(tail[rank])
                self.error = max(self.error, math.sqrt(tail[rank] / tail[0]))
            for axis, (name, tensor) in enumerate([(pair.down, last.down), (pair.up, last.up)]):
                shape = [*tensor.like.shape[:axis], rank, *tensor.like.shape[axis + 1 :]]
                like = torch.empty(shape, dtype=tensor.like.dtype, device="meta")
                compute = partial(self._factor, pair, axis, like)
                self.factors[name] = _Factor(tensor.path, like, compute)

    def notes(self, config: Mapping[str, Any]) -> list[str]:
        """`config` has the adapters' settings, as far as they are known."""
        note = (
            f"Before rounding, each layer's effect is within {self.error:.2%} of the mean effect."
        )
        if config.get("use_dora"):
            note = "DoRA's directions and magnitudes are each averaged, and not their product."
        notes, lasts = [note], [sources[-1] for sources in self._layers.values()]
        if self.rank is not None:
            notes.append(f"That takes the rank {self.rank}. Other settings are the last adapter's.")
        if not all(last.is_scale_recorded for last in lasts):
            taken = "the same in all" if self.rank is None else "1, as diffusion pipelines do"
            notes.append(f"Nothing records LoRA's scale, so it is taken to be {taken}.")
        return notes

    def _measure(self, pair: lora.Pair) -> Tensor:
        """For each rank from 0, the squared error of cutting there. Adds to `distances`."""
        ups, downs = self._read(pair)
        for index in range(1, len(ups)):
            change = (
                torch.cat([ups[index], -ups[index - 1]], 1),
                torch.cat([downs[index], downs[index - 1]]),
            )
            self.distances.between[index - 1] += _squared_size(*change)
        # In the orthonormal bases of a QR decomposition, the factors are small.
        up = torch.linalg.qr(torch.cat(ups, 1), mode="r").R
        down = torch.linalg.qr(torch.cat(downs).T, mode="r").R.T
        mean, last = (up * self._of_columns(pair)) @ down, len(downs[-1])
        self.distances.to_last += squared_norm(mean - up[:, -last:] @ down[-last:])
        return torch.linalg.svdvals(mean).double().square().flip(0).cumsum(0).flip(0)

    def _decompose(self, pair: lora.Pair) -> tuple[Tensor, Tensor]:
        ups, downs = self._read(pair)
        left, up = torch.linalg.qr(torch.cat(ups, 1) * self._of_columns(pair))
        right, down = torch.linalg.qr(torch.cat(downs).T)
        u, values, v = torch.linalg.svd(up @ down.T, full_matrices=False)
        last = self._layers[pair][-1]
        rank = self.rank or last.rank
        # The sizes go to the second factor, so that an effect of 0 can still be trained on.
        up, down = left @ (u * values / last.scale(rank))[:, :rank], v[:rank] @ right.T
        pad = torch.nn.functional.pad
        return pad(down, (0, 0, 0, rank - len(down))), pad(up, (0, rank - len(down)))

    def _of_columns(self, pair: lora.Pair) -> Tensor:
        """The coefficient of each column of the factors side by side."""
        sources = zip(self._coefficients, self._layers[pair], strict=True)
        columns = [coefficient for coefficient, source in sources for _ in range(source.rank)]
        return torch.tensor(columns, dtype=torch.float32, device="cpu")

    def _factor(self, pair: lora.Pair, axis: int, like: Tensor) -> Tensor:
        return self._both(pair)[axis].reshape(like.shape).to(like.dtype)

    def _read(self, pair: lora.Pair) -> tuple[list[Tensor], list[Tensor]]:
        """Each source's s B and A, as matrices."""

        def matrix(name: str, tensor: LazyTensor) -> Tensor:
            if not (values := tensor.load().float().flatten(1)).isfinite().all():
                raise not_finite(name, tensor)
            return values

        sources = self._layers[pair]
        ups = [source.scale(source.rank) * matrix(pair.up, source.up) for source in sources]
        return ups, [matrix(pair.down, source.down) for source in sources]


def _squared_size(up: Tensor, down: Tensor) -> float:
    """That of their product, which is never formed."""
    up, down = up.double(), down.double()
    return max(0.0, float(((up.T @ up) * (down @ down.T)).sum()))
