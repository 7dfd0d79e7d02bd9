"""Transforms, mixing and smoothing reach training batches, and nothing else."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset
from torchvision.transforms import v2

from tasks import Context
from tasks.classification import Classification


def task_with(data="digits", **settings):
    task = Classification(data, **settings)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(task.model_arguments()["in_features"], 10))
    task.setup(model, Context(torch.device("cpu"), seed=0, batch_size=64))
    return task


def test_evaluation_is_untouched():
    plain = task_with()
    task = task_with(transform="RandAugment", mixup=1, cutmix=1, label_smoothing=0.2)
    assert task.evaluate(task.model, "val") == plain.evaluate(plain.model, "val")


def test_each_picture_gets_its_own_draw():
    plain, _ = next(task_with().batches())
    changed, _ = next(task_with(transform=[v2.RandomHorizontalFlip()]).batches())
    flipped = (changed == plain.flip(3)).flatten(1).all(1)
    assert 16 < flipped.sum() < 48 and changed[~flipped].equal(plain[~flipped])


@pytest.mark.parametrize("way", ["mixup", "cutmix"])
def test_labels_are_mixed_as_the_pictures_are(way):
    labels = torch.arange(200) % 10
    batches = task_with(
        TensorDataset(labels.view(-1, 1, 1, 1).float().expand(-1, 1, 8, 8), labels), **{way: 1}
    ).batches()
    mixed = [next(batches) for _ in range(4)]
    for pictures, shares in mixed:
        assert_close(pictures.flatten(1).mean(1), shares @ torch.arange(10.0))
    assert len({float(shares.max(1).values.min()) for _, shares in mixed}) > 2


def test_a_subclass_keeps_its_own_private_names():
    task = task_with()
    task._transform, task._smoothing = v2.RandomHorizontalFlip(p=1), 0.5
    batch = next(task.batches())
    assert batch[0].equal(next((plain := task_with()).batches())[0])
    assert task.loss(task.model, batch) == plain.loss(plain.model, batch)


def test_label_smoothing():
    task = task_with(label_smoothing=0.2)
    pictures, labels = batch = next(task.batches())
    costs = -task.model(pictures).log_softmax(1)
    expected = 0.8 * costs[torch.arange(64), labels].mean() + 0.2 * costs.mean()
    assert_close(task.loss(task.model, batch), expected)


def test_inputs_in_numpys_precision_suit_the_model():
    task = task_with(TensorDataset(torch.ones(40, 3).double(), torch.arange(40) % 10))
    assert task.evaluate(task.model, "val")["loss"] > 0
