"""What the live model holds, as far as one average knows, and so what it may do."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn

from ema.engine.entries import Entry
from ema.engine.live import ModelLive
from ema.engine.swap import Swap


class Holding(enum.Enum):
    RAW = "the weights that are trained"
    APPLIED = "an average, until applied() ends"
    LENT = "an average, until restore()"
    COPIED = "an average for good, from which training may go on"


@dataclass
class Status:
    swaps: list[Swap] = field(default_factory=list)  # of the applied() that are open
    stored: dict[str, Tensor] | None = None  # what store() kept
    copied: bool = False  # whether copy_to() has overwritten the live weights
    removed: frozenset[str] = frozenset()  # averaged tensors that left the model inside applied()

    def holding(self, live: Iterable[Tensor]) -> Holding:
        """Another average's `applied()` on these tensors counts too."""
        if self.swaps or Swap.touching(map(Entry, live)):
            return Holding.APPLIED
        if not self.copied:
            return Holding.RAW
        return Holding.COPIED if self.stored is None else Holding.LENT

    def note_removed(self, model: nn.Module, swap: Swap, averaged: Iterable[str]) -> list[str]:
        """Merging LoRA's adapters takes them out of the model. Their averages must outlive that."""
        present = ModelLive(model).entries()
        tensors = {id(entry.tensor) for entry in present.values()}
        removed = [
            name
            for name in averaged
            if name not in present
            and id(swap.everything[name].tensor) not in tensors
            and not name.startswith("optimizer:")  # it never was in the model
        ]
        self.removed = frozenset(removed) or self.removed
        return removed

    def is_missing_from(self, model: nn.Module | None) -> bool:
        """Whether the removed tensors have not been put back."""
        if not self.removed or model is None:
            return False
        return not self.removed <= ModelLive(model).entries().keys()
