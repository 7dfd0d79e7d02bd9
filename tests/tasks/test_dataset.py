import itertools
import random
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, default_collate

from tasks import Context
from tasks.classification import Classification
from tasks.data.batches import to_device
from tests.helpers import assert_same


class Noisy(Dataset):
    def __len__(self):
        return 25

    def __getitem__(self, index):
        return torch.tensor([index, random.random() + np.random.rand() + torch.rand(())]), index % 2


def batches(count, position=0, workers=0, **context):
    task = Classification({name: Noisy() for name in ("train", "val", "test")}, workers=workers)
    task.setup(None, Context(torch.device("cpu"), seed=3, batch_size=10, **context))
    task.position = position
    return [inputs for inputs, _ in itertools.islice(task.batches(), count)]


def test_batches_depend_on_the_position_alone():
    before, straight = torch.get_rng_state(), batches(5)
    assert_same(batches(3, position=2, workers=2), straight[2:])
    assert_same(torch.get_rng_state(), before)
    first, second = torch.cat(straight)[:, 0].view(2, 25).tolist()
    assert sorted(first) == sorted(second) == list(range(25)) and first != second
    halves = [batches(3, rank=rank, world_size=2)[2][:, 0] for rank in (0, 1)]
    assert_same(torch.cat(halves), straight[2][:, 0])


def test_every_kind_of_collated_batch_moves_to_the_device():
    Pair = namedtuple("Pair", "inputs name")
    sample = {"pair": Pair(torch.zeros(2), "a"), "more": (1, UserDict(mask=torch.ones(1)))}
    moved = to_device(default_collate([sample, sample]), torch.device("meta"))
    assert moved["pair"].inputs.is_meta and moved["pair"].name == ("a", "a")
    assert moved["more"][0].is_meta and moved["more"][1]["mask"].is_meta


RAGGED = (
    "task.data._target_=tests.user_code.Ragged model=custom model._target_=tests.user_code.Summing"
)


@pytest.mark.parametrize("dicts", [True, False])
def test_a_dataset_collates_its_own_dicts_and_ragged_samples(cli, dicts):
    line = f"{RAGGED} +task.data.dicts={dicts} optimizer.lr=0.2"
    run = cli.train("run", f"task=dataset {line} task.workers={int(dicts)}")
    assert run.summary()["metrics"]["raw"]["test"]["accuracy"] > 0.9
    run = cli.train("numbers", f"task=regression {line}")
    assert run.summary()["metrics"]["raw"]["test"]["loss"] < 0.2


@pytest.mark.parametrize("task", ["dataset", "regression"])
@pytest.mark.parametrize("dicts", [True, False])
def test_without_collate_the_message_names_it(cli, task, dicts):
    line = f"task={task} {RAGGED} +task.data.dicts={dicts} +task.data.padded=false"
    assert "give the dataset a collate(samples)" in cli.fails(line)
