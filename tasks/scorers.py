"""Rewards: functions from pictures to scores."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tasks import randomness
from tasks.data import images
from tasks.data.batches import fetch

_FIT_SAMPLES, _BATCH = 4096, 256


class ClassProbability:
    """The probability of one class, by a logistic regression on the training set's pixels.

    Args:
        train: a dataset of (picture, label) pairs.
        label: the number of the class.

    Example:
        >>> digits = images.load("digits", None, None)["train"]
        >>> pictures, labels = digits[torch.arange(100)]
        >>> bool(ClassProbability(digits)(pictures[labels == 7] / 255).mean() > 0.8)
        True
    """

    def __init__(self, train: Any, label: int = 7) -> None:
        from sklearn.linear_model import LogisticRegression

        order = torch.randperm(len(train), generator=randomness.generator("reward"))
        batch = fetch(train, order[:_FIT_SAMPLES], seed=0)
        classes = [] if isinstance(batch, Tensor) or len(batch) < 2 else batch[1].unique().tolist()
        if label not in classes or len(classes) < 2:
            fix = "set task.reward.label to one of several, or task.reward._target_ to your own"
            raise ValueError(f"the reward is the class {label}, and the data has {classes}; {fix}")
        self.size, self.column = batch[0].shape[-2:], classes.index(label)
        self.classifier = LogisticRegression(max_iter=1000).fit(self._features(batch[0]), batch[1])

    def __call__(self, pictures: Tensor) -> Any:
        return self.classifier.predict_proba(self._features(pictures))[:, self.column]

    def _features(self, pictures: Tensor) -> Any:
        pixels = nn.functional.interpolate(
            images.to_float(pictures, None), self.size, mode="bilinear"
        )
        return (pixels * 2 - 1).flatten(1).nan_to_num().double().cpu().numpy()


def as_function(reward: Any, train: Any) -> Callable[[Tensor], Tensor]:
    """A user's reward, with its scores checked and on the CPU."""
    if isinstance(reward, partial):
        parameters = inspect.signature(reward).parameters.values()
        required = {p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name}
        reward = reward(**dict.fromkeys(required, train)) if required <= {"train"} else reward
    if not callable(reward):
        raise ValueError(f"reward is {reward!r:.60}; set task.reward._target_ to a function")

    @torch.no_grad()
    def scored(pictures: Tensor) -> Tensor:
        if isinstance(reward, nn.Module):
            reward.eval().to(pictures.device)
        parts = [torch.as_tensor(reward(part)).cpu().float() for part in pictures.split(_BATCH)]
        if len(scores := torch.cat([part.flatten() for part in parts])) != len(pictures):
            shapes = f"shape {tuple(parts[0].shape)} for {len(pictures[:_BATCH])} pictures"
            raise ValueError(f"the reward gave {shapes}; give one score for each")
        return scores

    return scored
