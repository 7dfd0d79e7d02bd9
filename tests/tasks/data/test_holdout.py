"""Automatic splits follow a sample's content, and never score what the weights were trained on."""

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Dataset, Subset, TensorDataset

from tasks.classification import Classification
from tasks.data import fingerprints
from tasks.data.holdout import Rule, divide
from tasks.data.splits import complete_splits
from tasks.data.text_splits import split_text
from tasks.history import History, Source, following
from tests.helpers import save_pictures


def rows_of(numbers, classes=1):
    hashes = fingerprints.of_bytes(str(number).encode() for number in numbers)
    return fingerprints.labelled(hashes, [number % classes for number in numbers], numbers)


def split(numbers, history=None, classes=1, **options):
    """The numbers in each split, and the record."""
    history = history or History()
    with following(history):
        chosen = divide({"train": rows_of(numbers, classes)}, Rule(None, **options))
    return {name: [numbers[n] for n in each] for name, each in chosen.items()}, history.found[0]


def after(record):
    """The history of a run that starts from the one with this record."""
    return History(source=Source([record], record.split_by))


def held_out(splits):
    return {*splits["val"], *splits["test"]}


@pytest.mark.parametrize("options", [{}, {"most": 16}, {"classes": 10, "each_class": True}])
def test_more_data_moves_no_trained_sample(options):
    trained = set()
    for count in (100, 101, 130, 600, 630, 5000):
        splits, _ = split(list(range(count))[::-1], **options)
        assert not trained & held_out(splits)
        trained |= set(splits["train"])
    expected = options.get("most", pytest.approx(500, rel=0.15))
    assert len(splits["val"]) == expected and len(splits["test"]) == expected


@settings(deadline=None, max_examples=60)
@given(st.lists(st.sets(st.integers(0, 60), min_size=12), min_size=2, max_size=4))
def test_no_ancestor_has_trained_on_a_scored_sample(generations):
    trained, records = set(), []
    for numbers in generations:
        try:
            history = History(source=Source(records))
            splits, record = split(sorted(numbers), history, classes=4, each_class=True)
        except ValueError as error:
            assert "the initial weights were trained on" in str(error)
            continue
        assert not trained & held_out(splits)
        trained, records = trained | set(splits["train"]), [record]


def test_each_class_of_three_is_in_each_split():
    splits, _ = split(range(300), classes=100, each_class=True)
    assert all(sorted(n % 100 for n in each) == list(range(100)) for each in splits.values())


@pytest.mark.filterwarnings("error")
def test_copies_share_a_split_whatever_their_labels():
    inputs = torch.randn(100, 3).repeat(2, 1)
    splits = Classification(TensorDataset(inputs, torch.arange(200) // 100)).splits
    found = [{float(data[n][0][0]) for n in range(len(data))} for data in splits.values()]
    assert sum(map(len, found)) == 100


def test_copies_across_the_users_own_splits_are_reported():
    inputs = torch.randn(60, 3)
    data = {"train": inputs[:40], "val": inputs[40:50], "test": inputs[37:40].repeat(2, 1)}
    with pytest.warns(UserWarning, match="6 of the 6 test samples are copies of train samples"):
        complete_splits({name: TensorDataset(each) for name, each in data.items()})


def test_a_truth_table_trains_on_all_its_rows():
    table = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 2).repeat(50, 1)
    with pytest.warns(UserWarning, match="are copies of"):
        train = complete_splits(TensorDataset(table))["train"]
    assert len({tuple(train[n][0].tolist()) for n in range(len(train))}) == 4


def test_a_record_finds_its_samples_in_any_order():
    before, record = split([*range(50), 3, 3])
    later, again = split([*range(49, -1, -1), 70, 3, 3], History(records=[record]))
    assert later == before and again.left_out == 1
    with pytest.raises(ValueError, match="1 of its samples are changed or gone"):
        split([*range(50), 3], History(records=[record]))
    with pytest.raises(ValueError, match="27 of its samples have another label"):
        split([*range(50), 3, 3], History(records=[record]), classes=2)


def unlabelled(texts, history):
    rows = fingerprints.labelled(fingerprints.of_bytes(text.encode() for text in texts))
    with following(history):
        chosen = divide({"train": rows}, Rule(None, most=16))
    return {name: set(each.tolist()) for name, each in chosen.items()}


def test_samples_without_labels_keep_their_splits_when_each_is_edited():
    first = unlabelled([f"chat {n}" for n in range(200)], parent := History())
    with pytest.warns(UserWarning, match="other content at 200 of these positions"):
        second = unlabelled([f"chat {n}." for n in range(220)], child := after(parent.found[0]))
    assert held_out(second) == held_out(first)
    assert (parent.found[0].split_by, child.found[0].split_by) == ("content", "record")


@pytest.mark.filterwarnings("error")
def test_a_small_set_to_tune_on_gets_the_splits_that_it_has_alone():
    unlabelled([f"chat {n}" for n in range(2000)], parent := History())
    mine = [f"mine {n}" for n in range(50)]
    assert unlabelled(mine, child := after(parent.found[0])) == unlabelled(mine, History())
    assert child.found[0].split_by == "content"


def test_a_column_of_a_table_is_hashed_like_its_copy():
    column = torch.arange(40.0).view(1, 40).T  # as pandas lays it out
    strided = [(row, row) for row in column]
    copied = [(torch.tensor([float(n)]),) * 2 for n in range(40)]
    assert (fingerprints.of_dataset(strided, True) == fingerprints.of_dataset(copied, True)).all()


class Lazy(Dataset):
    def __init__(self, values, noise):
        self.values, self.noise = values, noise

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return {"x": np.float32(self.values[index]) + self.noise(), "name": "a"}


def test_a_random_transform_does_not_hide_a_samples_content():
    before = torch.get_rng_state()
    first, second = (
        fingerprints.of_dataset(Lazy(values, lambda: torch.rand(())), pairs=False)
        for values in ([1, 2, 3], [3, 1, 2])
    )
    assert (first[[2, 0, 1], 0] == second[:, 0]).all() and len(set(first[:, 0])) == 3
    assert torch.get_rng_state().equal(before)


def test_samples_that_never_repeat_go_by_their_ids_or_else_their_positions():
    def hashes(values, **attributes):
        dataset = Lazy(values, np.random.default_rng().random)
        vars(dataset).update(attributes)
        return fingerprints.of_dataset(dataset, pairs=False)[:, 0].tolist()

    assert hashes([1, 2]) == hashes([5, 6])
    assert not set(hashes([1, 2])) & set(hashes([0, 1, 2]))
    assert hashes([1, 2], sample_ids=["a", "b"]) == hashes([2, 1], sample_ids=["b", "a"])[::-1]


def test_a_rare_augmentation_of_the_datasets_own_is_noticed():
    draws = np.random.default_rng(0)
    dataset = Lazy(range(500), lambda: draws.random() < 0.02)
    assert (
        fingerprints.of_dataset(dataset, False) == fingerprints.of_dataset(dataset, False)
    ).all()


def test_torchvisions_folders_are_hashed_without_decoding(tmp_path):
    save_pictures(tmp_path, 4)
    folder = torchvision.datasets.ImageFolder(tmp_path, loader=None)
    rows = fingerprints.of_dataset(folder, pairs=True)
    assert len(set(rows[:, 0])) == 12 and rows[:, 1].tolist() == folder.targets
    some = fingerprints.of_dataset(Subset(folder, [7, 2]), pairs=True)
    assert (some[:, :2] == rows[[7, 2], :2]).all()


def documents(numbers, history=None):
    """Each is eight times its own number."""
    tokens = torch.tensor(numbers, dtype=torch.int32).repeat_interleave(8)
    with following(history or History()):
        splits = split_text(
            {"train": (tokens, list(range(8, len(tokens) + 1, 8)))}, length=4, most=10
        )
    return {name: set(data.tensors[0].unique().tolist()) for name, data in splits.items()}


def test_documents_keep_their_split_in_any_order():
    first, second = documents(list(range(100))), documents([*range(120)][::-1] * 2)
    assert len(first["test"]) == 5 and not first["train"] & held_out(second)
    assert not second["train"] & held_out(second)


def test_text_that_is_put_in_front_moves_no_trained_token():
    def tail(tokens, history):
        with following(history):
            splits = split_text({"train": (tokens.int(), [len(tokens)])}, length=8, most=16)
        return {name: set(data.tensors[0].flatten().tolist()) for name, data in splits.items()}

    first = tail(torch.arange(400), history := History())
    longer = torch.cat([torch.arange(1000, 3405), torch.arange(400)])
    second = tail(longer, after(history.found[0]))
    assert second["val"] and second["test"] and not first["train"] & held_out(second)


@pytest.mark.parametrize("grown", [[*range(60)], [*range(20, 60), *range(20)]])
def test_a_text_that_grows_into_many_documents_keeps_its_split(grown):
    first = documents(list(range(20)), history := History())
    assert held_out(first) == {16, 17, 18, 19}
    second = documents(grown, after(history.found[0]))
    assert not first["train"] & held_out(second)
