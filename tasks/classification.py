"""Classifying images, or any dataset of (input, label) pairs."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Subset

from tasks import augmentation, history, randomness, supervised
from tasks.augmentation import shift_and_flip
from tasks.base import Context
from tasks.data import image_folder, images, notes
from tasks.data.batches import IGNORED, InMemory, as_pair, collate_of, subset
from tasks.data.image_folder import ImageFiles
from tasks.data.pictures import Size
from tasks.dataset import DatasetTask
from tasks.preprocessing import Preprocessing, Statistics, first_inputs, published_with

_FEW_CLASSES = 12  # so few different labels are classes, however few the samples


class Classification(DatasetTask):
    """Classifies (input, label) pairs by cross-entropy, and reports `loss` and `accuracy`.

    The model maps inputs to logits. Inputs that are bytes reach it as floats from 0 to 1.

    Args:
        data: a built-in set's name, a dataset, or a mapping of splits to datasets.
        root: the folder of a built-in set; "digits" needs none.
        augment: whether to apply `shift` and `flip` to training batches.
        shift: the most pixels by which a picture is shifted at random.
        flip: whether to mirror pictures at random.
        image_size: the height and width to which pictures are resized. Without it, that of the
            initial or pretrained weights is used.
        mean, std: subtracted from and dividing each channel. Without both, those of the initial or
            pretrained weights are used.
        workers, eval_batch_size: see `DatasetTask`.
        transform: for each training picture, "randaugment", "trivialaugment", "autoaugment", a
            torchvision v2 transform, or a list of these.
        mixup, cutmix: the alpha with which training batches are mixed in that way, or 0 for none.
        label_smoothing: the share of each training label that is spread over all classes.
        published_crop: for a run of an older format, whether a folder's pictures are cropped
            exactly as timm does it. In any other run they are.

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
        *,
        transform: Any = None,
        mixup: float = 0,
        cutmix: float = 0,
        label_smoothing: float = 0,
        published_crop: bool = False,
    ) -> None:
        if min(mixup, cutmix) < 0 or not 0 <= label_smoothing < 1:
            raise ValueError(
                "mixup and cutmix must be 0 or more, and label_smoothing from 0 to below 1"
            )
        # These names are mangled, since subclasses often have a `_transform` of their own.
        self.__transform = augmentation.composed(transform) if transform else None
        self.__alphas, self.__smoothing = (mixup, cutmix), label_smoothing
        past = history.current()
        self.__older_format, self.__unchecked = past.older_format, past.unchecked
        published_crop = published_crop or not past.older_format
        splits = images.load(data, root, image_size, published_crop=published_crop)
        self.__files = [each for each in splits.values() if isinstance(each, ImageFiles)]
        super().__init__(splits, workers, eval_batch_size)
        self.shift, self.flip = (shift, flip) if augment else (0, False)
        self.image_size: Size | None = image_size
        self.mean: Statistics = mean
        self.std: Statistics = std
        self.__follow(past.preprocessing)

    def model_arguments(self) -> dict[str, Any]:
        if "train" in self.__labelled and any(self.__alphas):
            raise ValueError("mixup and cutmix need a class for every label of -100; drop them")
        if (classes := self.__class_count) < 2:
            raise ValueError("the data has one class; put pictures in one folder for each class")
        inputs = first_inputs(self.splits["train"], 1, self.image_size)
        if inputs.dim() != 4 and (self.__transform or any(self.__alphas)):
            raise ValueError(
                f"the inputs have shape {tuple(inputs.shape[1:])}, and transform, mixup and cutmix "
                "need pictures of (channels, height, width); drop them"
            )
        return {"num_classes": classes, **supervised.input_sizes(inputs)}

    @cached_property
    def __labelled(self) -> dict[str, Tensor]:
        """For each split that has samples without a label, the indices of the others."""
        if self.__unchecked or IGNORED not in self.__labels:
            return {}
        found = {}
        for split, dataset in self.splits.items():
            has_label = torch.tensor(labels_of(dataset)) != IGNORED
            if not has_label.any():
                raise ValueError(f"every label of the {split} split is -100; give some a class")
            if not has_label.all():
                found[split] = has_label.nonzero()[:, 0]
        return found

    def setup(self, model: nn.Module, context: Context) -> None:
        super().setup(model, context)
        if context.pretrained:
            self.__follow(published_with(model, sized=not self.__older_format))
        image_folder.cache(self.__files)

    def __follow(self, published: Mapping[str, Any]) -> None:
        followed = self.__preprocessing.following(published, self.splits["train"])
        if self.__prepares or self.__files:
            self.image_size = followed.size
        if self.__prepares:
            self.mean, self.std = followed.mean, followed.std
        for files in self.__files:
            files.size = self.image_size or files.size

    @property
    def __preprocessing(self) -> Preprocessing:
        return Preprocessing(self.image_size, self.mean, self.std)

    @property
    def __shape(self) -> torch.Size:
        return first_inputs(self.splits["train"], 1, self.image_size).shape[1:]

    @property
    def __prepares(self) -> bool:
        """False for a subclass with a `prepare` of its own, which may normalise by itself."""
        return type(self).prepare is Classification.prepare

    @cached_property
    def __labels(self) -> set[int]:
        return {_label(value) for dataset in self.splits.values() for value in _labels(dataset)}

    @cached_property
    def __class_count(self) -> int:
        labels = self.__labels
        count, samples = 1 + max(labels), sum(map(len, self.splits.values()))
        if 2 * len(labels) < count or len(labels) > max(samples / 3, _FEW_CLASSES):
            warnings.warn(
                f"the labels reach {count - 1}, and {len(labels)} of them occur in {samples} "
                "samples; if they are amounts and no classes, use task=regression",
                stacklevel=2,
            )
        return count

    def data_summary(self) -> str:
        count, names = self.__class_count, self.__class_names()
        classes = (
            f"{count} classes: {notes.listed(names)}" if names else f"the classes 0 to {count - 1}"
        )
        return f"{super().data_summary()} of {classes}{self.__describe_pictures()}"

    def __describe_pictures(self) -> str:
        if not self.__prepares or len(shape := self.__shape) != 3:
            return ""
        steps = self.__preprocessing.steps(shape, cropped=bool(self.__files))
        changes = {
            "transformed": self.__transform,
            f"shifted by up to {self.shift}": self.shift,
            "mirrored": self.flip,
            "mixed": any(self.__alphas),
        }
        random = ", ".join(change for change, asked in changes.items() if asked)
        return f"\nPictures: {', '.join(steps)}; in training {random or 'not augmented'}"

    def export_metadata(self) -> dict[str, Any]:
        if not self.__prepares:
            return {}
        names = self.__class_names() or list(map(str, range(self.__class_count)))
        steps = self.__preprocessing.metadata(self.__shape, cropped=bool(self.__files))
        return {"label_names": names} | steps

    def __class_names(self) -> list[str]:
        train = self.splits["train"]
        names = getattr(getattr(train, "dataset", train), "classes", None)
        fit = isinstance(names, list | tuple) and len(names) == self.__class_count
        return list(map(str, names or ())) if fit else []

    def _source_of_batches(self) -> Any:
        train = self.splits["train"]
        return augmentation.Transformed(train, self.__transform) if self.__transform else train

    def _scored(self, split: str) -> Any:
        dataset = self.splits[split]
        return subset(dataset, self.__labelled[split]) if split in self.__labelled else dataset

    def prepare(self, batch: Any, position: int | None) -> tuple[Tensor, Tensor]:
        inputs, labels = batch
        inputs = images.to_float(inputs, self.image_size, antialias=not self.__older_format)
        if position is not None and (self.shift or self.flip):
            draws = randomness.generator(self.context.seed, "augment", position, self.context.rank)
            inputs = shift_and_flip(inputs, self.shift, self.flip, draws)
        inputs, labels = self.__preprocessing.normalised(inputs), labels.long()
        if position is not None and any(self.__alphas):
            context, mix = self.context, augmentation.mixer(*self.__alphas, self.__class_count)
            with randomness.seeded(randomness.derive(context.seed, "mix", position, context.rank)):
                inputs, labels = mix(inputs, labels)
        if inputs.dtype == torch.float64:  # numpy's default, and seldom the model's
            inputs = inputs.to(next(self.model.parameters(), inputs).dtype)
        return inputs, labels

    def loss(self, model: nn.Module, batch: Any) -> Any:
        logits, labels = supervised.predict(model, batch[0]), batch[1]
        if "train" not in self.__labelled:
            return F.cross_entropy(logits, labels, label_smoothing=self.__smoothing)
        total = F.cross_entropy(logits, labels, label_smoothing=self.__smoothing, reduction="sum")
        return total / (labels != IGNORED).sum().clamp(min=1)  # a batch may have no label

    def batch_weight(self, batch: Any) -> Tensor | None:
        return (batch[1] != IGNORED).sum() if "train" in self.__labelled else None

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits, labels = supervised.predict(model, batch[0]), batch[1]
        loss = F.cross_entropy(logits, labels, reduction="none")
        return {"loss": loss, "accuracy": logits.argmax(1) == labels}


def labels_of(dataset: Any) -> list[int]:
    """Each sample's class, without reading the samples where that can be avoided."""
    if isinstance(dataset, Subset):
        whole = labels_of(dataset.dataset)
        return [whole[index] for index in dataset.indices]
    return list(map(_label, _labels(dataset)))


def _labels(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, InMemory):
        return dataset.tensors[1].tolist()
    for source in (dataset, getattr(dataset, "dataset", dataset)):  # the second is a Subset's
        if hasattr(source, "targets") and getattr(source, "target_transform", None) is None:
            return source.targets
    samples = (dataset[index] for index in range(len(dataset)))
    if collate := collate_of(dataset):
        return (as_pair(collate([sample]))[1][0] for sample in samples)
    return (as_pair(sample)[1] for sample in samples)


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
        label = int(value[0] if isinstance(value, list) else value)
        if label >= 0 or label == IGNORED:
            return label
    except (TypeError, ValueError):
        pass
    raise ValueError(f"a label is {value!r:.40}; number the classes 0, 1, 2 and so on")
