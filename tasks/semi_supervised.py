"""Learning from a few labels: the average teaches the model on all the other pictures."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks import randomness
from tasks.augmentation import shift_and_flip
from tasks.classification import Classification, labels_of
from tasks.data.batches import IGNORED, fetch, subset, to_device
from tasks.needs import Needs
from tasks.supervised import predict


class SemiSupervised(Classification):
    """A mean teacher (arXiv 1703.01780) whose confident answers are taken as labels.

    The teacher sees a picture as it is, and the student sees it shifted and with noise.
    Validation and test keep all their labels.

    Args:
        labels: how many training pictures keep their label: the same ones for every seed, and
            equally many of each class.
        weight: of the loss on the teacher's labels. With 0, only the labelled pictures are used.
        ramp: the steps over which that weight rises from 0.
        confidence: the least probability at which the teacher's answer counts.
        noise: its standard deviation for unlabelled pictures. Labelled ones get half.
        published_crop, **settings: see `Classification`.

    Example:
        >>> len(SemiSupervised(data="digits", labels=50).splits["train"])
        50
    """

    metric, direction = "accuracy", "max"
    needs = Needs(teacher=True)

    def __init__(
        self,
        labels: int = 50,
        weight: float = 1.0,
        ramp: int = 500,
        confidence: float = 0.8,
        noise: float = 0.3,
        published_crop: bool = False,
        **settings: Any,
    ) -> None:
        if min(weight, ramp, noise) < 0 or not 0 <= confidence < 1:
            raise ValueError("weight, ramp and noise must be 0 or more, and confidence below 1")
        super().__init__(published_crop=published_crop, **settings)
        self.weight, self.ramp, self.confidence, self.noise = weight, ramp, confidence, noise
        # The loader, and with it any transform or mixing, has only the pictures with a label.
        self.pool, self.step = self.splits["train"], 0
        chosen = _balanced(torch.tensor(labels_of(self.pool)), labels)
        self.splits["train"] = subset(self.pool, chosen)
        source = getattr(self.pool, "dataset", self.pool)
        self.splits["train"].classes = getattr(source, "classes", None)

    def epoch_size(self) -> int:
        return len(self.pool)

    def data_summary(self) -> str:
        unlabelled = f"{len(self.pool):,} pictures are used without their label"
        return f"{super().data_summary()}\n{unlabelled}"

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        few, labels = batch
        supervised = super().loss(model, (few + self.noise / 2 * torch.randn_like(few), labels))
        if not self.weight:
            return {"loss": supervised}

        chosen = torch.randint(len(self.pool), (len(few),))
        drawn = to_device(fetch(self.pool, chosen, seed=int(chosen.sum())), few.device)
        pictures, _ = self.prepare(drawn, None)
        certainty, answers = predict(self.context.teacher, pictures).softmax(1).max(1)
        confident = (certainty >= self.confidence).float()
        if self.shift or self.flip:
            pictures = shift_and_flip(pictures, self.shift, self.flip, torch.default_generator)
        logits = predict(model, pictures + self.noise * torch.randn_like(pictures))
        taught = (F.cross_entropy(logits, answers, reduction="none") * confident).mean()
        weight = self.weight * min(1, (self.step + 1) / max(self.ramp, 1))
        return {
            "loss": supervised + weight * taught,
            "taught": taught,
            "confident": confident.mean(),
        }

    def step_taken(self, step: int) -> None:
        self.step = step

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.step = state["step"]


def _balanced(labels: Tensor, count: int) -> Tensor:
    """The indices of one sample of each class, then of another of each, and so on."""
    order = torch.randperm(len(labels), generator=randomness.generator("labelled"))
    order = order[labels[order] != IGNORED]
    shuffled, turn = labels[order], torch.empty_like(order)
    if not len(classes := shuffled.unique()) <= count <= len(order):
        raise ValueError(f"labels is {count}; use {len(classes)} to {len(order)}, for this data")
    for label in classes:
        turn[shuffled == label] = torch.arange(int((shuffled == label).sum()))
    return order[turn.argsort(stable=True)[:count]]
