"""Classifying images, or any dataset of (input, label) pairs."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks import randomness
from tasks.data import images
from tasks.data.splits import InMemory, fetch
from tasks.dataset import DatasetTask
from tasks.supervised import input_sizes, predict

_MOST_NAMES = 12
_IGNORED = -100  # by cross-entropy


class Classification(DatasetTask):
    """Classifies (input, label) pairs by cross-entropy, and reports `loss` and `accuracy`.

    The model maps inputs to logits. Inputs that are bytes reach it as floats from 0 to 1.

    Args:
        data: a built-in set's name, a dataset, or a mapping of splits to datasets.
        root: the folder of a built-in set; "digits" needs none.
        augment: whether to apply `shift` and `flip` to training batches.
        shift: the most pixels by which a picture is shifted at random.
        flip: whether to mirror pictures at random.
        image_size: the height and width to which pictures are resized.
        mean, std: subtracted from and dividing each channel, as a pretrained model may need.
        workers, eval_batch_size: see `DatasetTask`.

    Example:
        >>> Classification("digits").model_arguments()
        {'num_classes': 10, 'input_shape': (1, 8, 8), 'in_features': 64, 'in_chans': 1}
    """

    def __init__(
        self,
        data: Any,
        root: str | None = None,
        augment: bool = False,
        shift: int = 0,
        flip: bool = False,
        image_size: int | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        workers: int = 0,
        eval_batch_size: int = 256,
    ) -> None:
        super().__init__(images.load(data, root, image_size), workers, eval_batch_size)
        self.shift, self.flip = (shift, flip) if augment else (0, False)
        self.image_size, self.mean, self.std = image_size, mean, std

    def model_arguments(self) -> dict[str, Any]:
        if (classes := self._class_count) < 2:
            raise ValueError("the data has one class; put pictures in one folder for each class")
        inputs, _ = fetch(self.splits["train"], torch.tensor([0]), seed=0)
        return {"num_classes": classes, **input_sizes(images.to_float(inputs, self.image_size))}

    @cached_property
    def _class_count(self) -> int:
        labels = {_label(value) for dataset in self.splits.values() for value in _labels(dataset)}
        count, samples = 1 + max(labels), sum(map(len, self.splits.values()))
        if 2 * len(labels) < count or len(labels) > max(samples / 3, _MOST_NAMES):
            warnings.warn(
                f"the labels reach {count - 1}, and {len(labels)} of them occur in {samples} "
                "samples; if they are amounts and no classes, use task=regression",
                stacklevel=2,
            )
        return count

    def data_summary(self) -> str:
        if "_class_count" not in vars(self):  # a subclass reads its labels in its own way
            return super().data_summary()
        train, count = self.splits["train"], self._class_count
        names = getattr(getattr(train, "dataset", train), "classes", None)
        if not isinstance(names, list | tuple) or len(names) != count:
            return f"{super().data_summary()} of the classes 0 to {count - 1}"
        listed = ", ".join(repr(str(name)) for name in names[:_MOST_NAMES])
        listed += ", ..." if count > _MOST_NAMES else ""
        return f"{super().data_summary()} of {count} classes: {listed}"

    def prepare(self, batch: Any, position: int | None) -> tuple[Tensor, Tensor]:
        inputs, labels = batch
        inputs = images.to_float(inputs, self.image_size)
        if position is not None and (self.shift or self.flip):
            draws = randomness.generator(self.context.seed, "augment", position, self.context.rank)
            inputs = shift_and_flip(inputs, self.shift, self.flip, draws)
        if self.mean is not None:
            inputs = inputs - inputs.new_tensor(self.mean).view(-1, 1, 1)
        if self.std is not None:
            inputs = inputs / inputs.new_tensor(self.std).view(-1, 1, 1)
        return inputs, labels.long()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return F.cross_entropy(predict(model, batch[0]), batch[1])

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits, labels = predict(model, batch[0]), batch[1]
        loss = F.cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == labels}


def _labels(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, InMemory):
        return dataset.tensors[1].tolist()
    for source in (dataset, getattr(dataset, "dataset", dataset)):  # the second is a Subset's
        if hasattr(source, "targets") and getattr(source, "target_transform", None) is None:
            return source.targets
    return (dataset[index][1] for index in range(len(dataset)))


def _label(value: Any) -> int:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(
            f"a label is {value:.6g}, which is no class; to predict it, use task=regression"
        )
    if isinstance(value, list | tuple) and len(value) != 1:
        raise ValueError(
            f"a label has {len(value)} values; give the number of its class, or use task=regression"
        )
    try:
        if (label := int(value[0] if isinstance(value, list) else value)) >= 0 or label == _IGNORED:
            return label
    except (TypeError, ValueError):
        pass
    raise ValueError(f"a label is {value!r:.40}; number the classes 0, 1, 2 and so on")


def shift_and_flip(batch: Tensor, shift: int, flip: bool, draws: torch.Generator) -> Tensor:
    count, _, height, width = batch.shape
    rows, columns = torch.randint(2 * shift + 1, (2, count), generator=draws).to(batch.device)
    windows = F.pad(batch, (shift,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    batch = windows[torch.arange(count, device=batch.device), :, rows, columns]
    if flip:
        mirrored = torch.rand(count, 1, 1, 1, generator=draws).to(batch.device) < 0.5
        batch = torch.where(mirrored, batch.flip(3), batch)
    return batch
