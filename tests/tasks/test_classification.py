import itertools
import math

import pytest
import torch

from tasks.augmentation import shift_and_flip
from tasks.base import Context
from tasks.classification import Classification, labels_of
from tasks.semi_supervised import SemiSupervised


def test_shifts_reach_every_neighbour():
    batch = torch.zeros(200, 1, 5, 5)
    batch[:, 0, 2, 1] = 1
    for flip, columns in ((False, range(3)), (True, range(5))):
        moved = shift_and_flip(batch, 1, flip, torch.Generator().manual_seed(0)).nonzero()[:, 2:]
        assert set(map(tuple, moved.tolist())) == set(itertools.product((1, 2, 3), columns))


def labelled(labels):
    return Classification([(torch.zeros(2), label) for label in labels * 5])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0.26, 0.4, 1.41], "no class; to predict it, use task=regression"),
        ([torch.tensor(1.0), torch.tensor(0.5)], "a label is 0.5"),
        ([0.0, float("nan")], "a label is nan"),
        (list(torch.eye(3)), "a label has 3 values"),
        ([-1, 1], "a label is -1; number the classes"),
        (["cat", "cat"], "a label is 'cat'"),
    ],
)
def test_labels_that_are_no_classes_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        labelled(labels).model_arguments()


def test_whole_numbers_are_classes():
    assert labelled([0.0, torch.tensor(2.0), True]).model_arguments()["num_classes"] == 3
    with pytest.warns(UserWarning, match="reach 990, and 2 of them occur in 10 samples"):
        labelled([120, 990]).model_arguments()
    with pytest.warns(UserWarning, match="use task=regression"):
        Classification([(torch.zeros(2), n // 2) for n in range(99)]).model_arguments()


def partly_labelled(kind=Classification, test=(0, 1, 0, 1), **settings):
    logits = torch.tensor([[0.0, math.log(3)]] * 4)
    given = {"train": [0, 1, -100, 1], "val": [1, -100, 1, 0], "test": test}
    splits = {
        split: torch.utils.data.TensorDataset(logits + shift, torch.tensor(labels))
        for shift, (split, labels) in enumerate(given.items())
    }
    task = kind(data=splits, **settings)
    assert task.model_arguments()["num_classes"] == 2
    return task


def test_a_sample_without_a_label_counts_in_no_metric():
    task = partly_labelled()
    task.setup(torch.nn.Identity(), Context(torch.device("cpu"), 0, batch_size=4))
    loss = -(2 * math.log(3 / 4) + math.log(1 / 4)) / 3
    assert task.evaluate(task.model, "val") == pytest.approx({"loss": loss, "accuracy": 2 / 3})
    few = partly_labelled(SemiSupervised, labels=3).splits["train"]
    assert sorted(labels_of(few)) == [0, 1, 1]


def test_what_needs_labels_is_refused_before_training():
    with pytest.raises(ValueError, match="every label of the test split is -100"):
        partly_labelled(test=[-100] * 4)
    with pytest.raises(ValueError, match="mixup and cutmix need a class"):
        partly_labelled(mixup=0.2)
