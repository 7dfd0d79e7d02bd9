"""Random changes to training pictures."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.transforms import v2

from tasks.data.batches import collate_of, send

_NAMED = {
    "randaugment": v2.RandAugment,
    "trivialaugment": v2.TrivialAugmentWide,
    "autoaugment": v2.AutoAugment,
}


class Transformed(Dataset[Any]):
    """One picture at a time, since a transform changes all pictures of a batch alike."""

    def __init__(self, pairs: Any, transform: Callable[[Any], Any]) -> None:
        self.pairs, self.transform, self.collate = pairs, transform, collate_of(pairs)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        picture, label = self.pairs[index]
        return self.transform(picture), label


def composed(given: Any) -> v2.Compose:
    """From a name, a transform, or a list of these."""
    steps = [_transform(part) for part in (given if isinstance(given, list | tuple) else [given])]
    for step in _within(transform := v2.Compose(steps)):
        unscaled = isinstance(step, v2.ToDtype) and not step.scale
        if unscaled or isinstance(step, v2.Normalize | transforms.Normalize):
            raise ValueError(
                f"transform has {type(step).__name__}, which validation would not get; drop it, "
                "since all pictures are scaled and then normalised by task.mean and task.std"
            )
        if isinstance(step, v2.MixUp | v2.CutMix):
            raise ValueError(f"transform has {type(step).__name__}; use task.mixup or task.cutmix")
    return transform


def mixer(mixup: float, cutmix: float, classes: int) -> Callable[..., Any]:
    """Mixes a batch's pictures and labels. Given both ways, each batch gets one of them."""
    ways = {v2.MixUp: float(mixup), v2.CutMix: float(cutmix)}
    return v2.RandomChoice([way(alpha=a, num_classes=classes) for way, a in ways.items() if a])


def shift_and_flip(batch: Tensor, shift: int, flip: bool, draws: torch.Generator) -> Tensor:
    count, _, height, width = batch.shape
    rows, columns = send(torch.randint(2 * shift + 1, (2, count), generator=draws), batch.device)
    windows = F.pad(batch, (shift,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    batch = windows[torch.arange(count, device=batch.device), :, rows, columns]
    if flip:
        mirrored = send(torch.rand(count, 1, 1, 1, generator=draws), batch.device) < 0.5
        batch = torch.where(mirrored, batch.flip(3), batch)
    return batch


def _transform(part: Any) -> Any:
    if isinstance(part, str) and part.lower() in _NAMED:
        return _NAMED[part.lower()]()
    if not callable(part):
        fix = f"use {', '.join(_NAMED)}, a _target_, or a list of these"
        raise ValueError(f"transform is {part!r:.60}; {fix}")
    return part


def _within(transform: Any) -> Iterator[Any]:
    yield transform
    for part in getattr(transform, "transforms", ()):
        yield from _within(part)
