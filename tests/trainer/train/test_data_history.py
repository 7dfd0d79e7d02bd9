"""A run knows its data, and its weights bring their preprocessing along."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from tasks.models.vision import cnn
from tests.cli import ROOT, state
from tests.helpers import assert_same, chat, save_pictures
from trainer.store import splits
from trainer.store.run import Run

PHOTOS = "task=image_folder task.root=photos model.width=2 train.steps=10"
SMALL = f"{PHOTOS} task.image_size=6"
# Its average stays at the initial weights.
FROZEN = "+ema=constant ema.decay=1 train.steps=1"


@pytest.fixture
def photos(cli):
    save_pictures("photos", 20)


def contents(run, *names):
    (record,) = splits.load(run)
    return {int(row[0]) for name in names for row in record.samples[name]}


def initial_weights(run):
    return state(run)["ema"]["averages"]["ema-1"]


def test_added_pictures(cli, photos):
    run = cli.train("run", SMALL)
    save_pictures("photos", 5, start=20)
    Path("photos/red/0.png").rename("photos/red/renamed.png")
    assert cli.json("evaluate run")["test"] == run.summary()["delivered"]["test"]
    assert "15 samples are new since run began" in cli("evaluate run")
    assert "15 samples are new; to train on them" in cli.fails("resume run train.steps=20")
    for name, start in (("child", "train.init_from=run"), ("fresh", "")):
        later = cli.train(name, f"{SMALL} {start}")
        assert not contents(run, "train") & contents(later, "val", "test")
        assert len(contents(later, "train", "val", "test")) == 75


def test_renamed_files_resume_exactly(cli, photos):
    straight, run = cli.train("straight", f"{SMALL} train.steps=20"), cli.train("run", SMALL)
    for file in list(Path("photos").glob("*/*")):
        file.rename(file.with_stem(str(100 - int(file.stem))))
    cli("resume run train.steps=20")
    assert_same(state(run)["model"], state(straight)["model"])


def test_a_renamed_class(cli, photos):
    cli.train("run", SMALL)
    Path("photos/red").rename("photos/Red")
    for command in ("resume run train.steps=20", "evaluate run"):
        assert "'red' is gone and 'Red' is new" in cli.fails(command)
    cli("export run -o out.pt")
    exported = torch.load("out.pt")
    assert exported.metadata["label_names"] == ["blue", "green", "red"]
    child = cli.train("child", f"{SMALL} train.init_from=run {FROZEN}")
    assert "Known classes keep their rows; new are 'Red'" in cli.output
    head = list(exported)[-2]
    assert_same(initial_weights(child)[head][1:], exported[head][:2])


def test_swapped_pictures(cli, photos):
    cli.train("run", SMALL)
    red, blue = Path("photos/red/0.png"), Path("photos/blue/0.png")
    kept = red.read_bytes()
    red.write_bytes(blue.read_bytes())
    blue.write_bytes(kept)
    for command in ("resume run train.steps=20", "evaluate run"):
        assert "2 of its samples have another label" in cli.fails(command)


def places(run, *names):
    return {int(row[2]) for name in names for row in splits.load(run)[0].samples[name]}


def test_pictures_that_are_saved_again(cli, photos):
    run = cli.train("run", SMALL)
    for file in shutil.copytree("photos", Path("again")).glob("*/*"):
        Image.open(file).save(file, compress_level=0)
    child = cli.train("child", f"{SMALL} task.root=again train.init_from=run")
    assert "other content at 60 of these names" in cli.output
    assert places(child, "test") == places(run, "test")


@pytest.mark.slow
def test_pictures_of_the_same_name_that_are_converted(cli):
    save_pictures("photos", 20)
    for file in list(Path("photos").glob("*/*")):
        (folder := file.parent / file.stem).mkdir()
        file.rename(folder / "picture.png")
    run = cli.train("run", SMALL)
    for file in list(Path("photos").glob("*/*/*")):
        Image.open(file).save(file.with_suffix(".bmp"))
        file.unlink()
    child = cli.train("child", f"{SMALL} train.init_from=run")
    assert len(places(run, "train", "val", "test")) == 60
    assert places(child, "test") == places(run, "test")
    cli("export child -o out.pt")
    cli.train("exported", f"{SMALL} train.init_from=out.pt")
    assert "splits that only their run's record tells" in cli.output


def standardised(count):
    rows = torch.arange(4.0 * count).view(-1, 4).sin()
    return torch.utils.data.TensorDataset(rows - rows.mean(0), rows.sum(1) / rows.std())


def test_a_table_that_is_standardised_anew(cli):
    line = f"task=regression task.data._target_={__name__}.standardised train.steps=1"
    run = cli.train("run", f"{line} +task.data.count=200")
    child = cli.train("child", f"{line} +task.data.count=260 train.init_from=run")
    assert places(run, "test") < places(child, "test")
    assert not places(run, "train") & places(child, "val", "test")


def test_an_export_says_that_its_splits_were_the_users(cli):
    save_pictures("photos/train", 20)
    save_pictures("photos/test", 3, start=20)
    run = cli.train("run", SMALL)
    cli("export run -o out.pt")
    cli.train("same", f"{SMALL} train.init_from=out.pt")
    assert "warning" not in cli.output
    line = f"{SMALL} task.root=photos/train"
    cli.train("exported", f"{line} train.init_from=out.pt")
    assert "had a test split of their own" in cli.output
    assert "were trained on the samples that test needs" in cli.fails(f"{line} train.init_from=run")
    save_pictures("photos/train", 10, start=30)
    child = cli.train("child", f"{line} train.init_from=run")
    assert not contents(run, "train") & contents(child, "val", "test")


def test_an_added_chat(cli, tiny_lm):
    shutil.copy(tiny_lm / "chats.jsonl", "chats.jsonl")
    line = f"task=language model.name={tiny_lm} task.root=chats.jsonl task.field=messages"
    run = cli.train("run", f"{line} train.steps=2")
    with Path("chats.jsonl").open("a") as file:
        print(json.dumps({"messages": chat("new?", "yes")}), file=file)
    assert cli.json("evaluate run")["test"] == run.summary()["delivered"]["test"]
    child = cli.train("child", f"{line} train.steps=2 train.init_from=run task.eval_blocks=60")
    assert not contents(run, "train") & contents(child, "val", "test")


@pytest.fixture
def older(cli):
    """A run that split by position, and recorded nothing."""
    for name in ("photos", "pictures"):
        shutil.copytree(ROOT / "tests/fixtures/0.3.0/runs" / name, name)
    return Run(Path("photos"))


OLDER = "task=image_folder task.root=pictures model.width=1 train.steps=1"


@pytest.mark.parametrize(
    "source", ["photos", "out.safetensors", pytest.param("out.pt", marks=pytest.mark.slow)]
)
def test_starting_from_an_older_run_keeps_its_splits(cli, older, source):
    if source != "photos":
        cli(f"export photos -o {source}")
    child = cli.train("child", f"{OLDER} train.init_from={source}")
    assert "cropped to 6 x 6" in cli.output
    if source != "photos":
        cli.train("new", f"{OLDER} task.image_size=6")
        assert "split its data in another way" in cli(f"evaluate new --weights {source}")
    cli("resume photos train.steps=9")
    for split in ("train", "val", "test"):
        assert contents(child, split) == contents(older, split)


def test_an_older_run_whose_data_has_changed(cli, older):
    save_pictures("pictures", 1, start=6)
    assert "the data has changed since photos began" in cli.fails("evaluate photos")
    assert "the data changed" in cli.fails("resume photos train.steps=9")
    cli("export photos -o out.pt")
    shutil.copytree("pictures", "copied")
    for start in ("photos", "photos task.root=copied", "out.pt"):
        assert "without a record of their splits" in cli.fails(f"{OLDER} train.init_from={start}")
    Path("pictures/red").rename("pictures/Red")
    assert "'Red' is new" in cli.fails("evaluate photos")


def test_no_augmentation_unless_it_is_asked_for(cli, photos):
    cli.train("run", f"{PHOTOS} train.steps=1")
    assert "cropped to 64 x 64, not normalised; in training not augmented" in cli.output
    cli.train("flipped", f"{SMALL} task.flip=true task.shift=1 train.steps=1")
    assert "in training shifted by up to 1, mirrored" in cli.output


TIMM = "task=image_folder task.root=photos model=timm train.steps=2 train.batch_size=4"
HUB = "model._target_=transformers.AutoModelForImageClassification.from_pretrained"
PUBLISHED = "40 x 40, normalised with mean [0.2, 0.4, 0.6] and std [0.3, 0.2, 0.1]"
STATISTICS = {"mean": [0.2, 0.4, 0.6], "std": [0.3, 0.2, 0.1]}


@pytest.mark.slow
def test_preprocessing_follows_the_weights(cli, photos):
    model = timm.create_model("test_resnet", num_classes=5)
    model.pretrained_cfg |= STATISTICS | {"input_size": (3, 40, 40)}
    timm.models.save_for_hf(model, "published", safe_serialization=True)
    run = cli.train("run", f"{TIMM} model.model_name=local-dir:published model.pretrained=true")
    assert PUBLISHED in cli.output
    scores = run.summary()["delivered"]["test"]
    for name in ("out.safetensors", "out.pt", "out"):
        cli(f"export run -o {name}")
        assert cli.json(f"evaluate run --weights {name}")["test"] == scores
    best = f"run/checkpoints/{run.summary()['best']['file']}"
    line = f"{TIMM} model.model_name=test_resnet {FROZEN}"
    for number, source in enumerate(("run", "out.safetensors", "out.pt", "out", best)):
        child = cli.train(f"child{number}", f"{line} train.init_from={source}")
        assert PUBLISHED in cli.output and "New head" not in cli.output
        assert child.summary()["metrics"]["ema-1"]["test"] == pytest.approx(scores)
    assert PUBLISHED in cli("resume child0 train.steps=2")

    cli.train("foreign", f"{line} train.init_from=published")
    assert PUBLISHED in cli.output and "3 classes; the weights had 5" in cli.output
    cli.train("own", f"{line} train.init_from=run task.image_size=32 task.mean=[0.5]")
    assert "32 x 32, normalised with mean [0.5];" in cli.output
    assert cli.json("evaluate own --weights out")["test"] == scores


def test_a_folder_of_transformers_brings_its_own(cli, photos):
    for name, labels in (("five", 5), ("three", 3)):
        sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_labels": labels}
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
        model.save_pretrained(name)
    settings = {"image_mean": STATISTICS["mean"], "image_std": STATISTICS["std"]}
    size = {"height": 40, "width": 40}
    transformers.ViTImageProcessor(size=size, **settings).save_pretrained("five")
    line = f"task=image_folder task.root=photos train.steps=1 model=custom {HUB}"
    cli.train("loaded", f"{line} +model._args_=[five]")
    assert PUBLISHED in cli.output
    cli.train("started", f"{line} +model._args_=[three] train.init_from=five")
    assert PUBLISHED in cli.output and "New head (classifier.1.bias" in cli.output


def test_a_new_head_for_plain_weights(cli):
    weights = {k: v.contiguous() for k, v in cnn((1, 8, 8), 4).state_dict().items()}
    save_file(weights, "four.safetensors")
    found = initial_weights(cli.train("run", f"train.init_from=four.safetensors {FROZEN}"))
    assert "10 classes; the weights had 4" in cli.output
    *body, weight, bias = weights
    assert all(found[name].equal(weights[name]) for name in body if name in found)
    assert len(found[weight]) == len(found[bias]) == 10
    assert "found shape (16, 1, 3, 3)" in cli.fails(
        "train.init_from=four.safetensors model.width=4"
    )


def test_a_damaged_record(cli):
    cli.train("run", "model=mlp train.steps=1")
    np.savez("run/splits.npz", **{"0/train": np.array([print])})
    assert "splits.npz is missing or damaged" in cli.fails("evaluate run")
