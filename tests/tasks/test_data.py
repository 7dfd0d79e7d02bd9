"""Image sets, picture folders and text files."""

import codecs
import gzip
import itertools
import json
import pickle
import random
import socket
import struct
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import Dataset

from tasks import Context, image_folder, images, text
from tasks.classification import Classification, shift_and_flip
from tasks.models.vision import torchvision_model
from tests.helpers import assert_same

FASHION = Path("/usr/share/datasets/fashion-mnist")


def test_digits_are_scikit_learns_in_fixed_disjoint_splits():
    splits = images.load("digits", None, None)
    assert {name: len(data) for name, data in splits.items()} == {
        "val": 360,
        "test": 360,
        "train": 1077,
    }
    ours = [
        ((x / 255 * 16).round().flatten().tolist(), int(y))
        for s in splits.values()
        for x, y in zip(*s.tensors, strict=True)
    ]
    pixels, labels = load_digits(return_X_y=True)
    assert sorted(ours) == sorted(zip(pixels.tolist(), labels.tolist(), strict=True))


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


def test_shifts_reach_every_neighbour():
    batch = torch.zeros(200, 1, 5, 5)
    batch[:, 0, 2, 1] = 1
    for flip, columns in ((False, range(3)), (True, range(5))):
        moved = shift_and_flip(batch, 1, flip, torch.Generator().manual_seed(0)).nonzero()[:, 2:]
        assert set(map(tuple, moved.tolist())) == set(itertools.product((1, 2, 3), columns))


@pytest.mark.parametrize("layout", ["{}.gz", "{}", "MNIST/raw/{}"])
def test_idx_files(tmp_path, layout):
    pictures = torch.randint(256, (20, 4, 4), dtype=torch.uint8)
    for split in ("train", "t10k"):
        for name, values in (
            (f"{split}-images-idx3-ubyte", pictures),
            (f"{split}-labels-idx1-ubyte", pictures[:, 0, 0]),
        ):
            content = (
                struct.pack(f">4B{values.dim()}I", 0, 0, 8, values.dim(), *values.shape)
                + values.numpy().tobytes()
            )
            (file := tmp_path / layout.format(name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(gzip.compress(content) if layout.endswith("gz") else content)
    splits = images.load("mnist", tmp_path, None)
    assert (len(splits["train"]), len(splits["val"])) == (18, 2)
    assert_same(splits["test"].tensors, (pictures[:, None], pictures[:, 0, 0].long()))
    file.write_bytes(file.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        images.load("mnist", tmp_path, None)


@pytest.mark.skipif(not FASHION.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist(cli):
    run = cli.train(
        "run",
        f"task=fashion_mnist task.root={FASHION} model=mlp +ema=warmup "
        "train.steps=200 train.eval_every=200 checkpoint.every=200",
    )
    assert run.summary()["metrics"]["ema-0.999"]["test"]["accuracy"] > 0.75


def test_cifar10_through_torchvision(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    (folder := tmp_path / "cifar-10-batches-py").mkdir()
    rows = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch", "batches.meta"]:
        (folder / name).write_bytes(
            pickle.dumps({"data": rows, "labels": [0, 1, 2, 3], "label_names": []})
        )
    assert_same(
        images.load("cifar10", tmp_path, None)["test"].tensors[0],
        torch.from_numpy(rows).view(4, 3, 32, 32),
    )


def test_a_download_that_hangs_says_which_files_go_where(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{silent.getsockname()[1]}/"]
        )
        monkeypatch.setattr(images, "_DOWNLOAD_TIMEOUT", 0.1)
        with pytest.raises(OSError, match=rf"Put train-images-idx3-ubyte\.gz.* in {tmp_path}"):
            images.load("mnist", tmp_path, None)


def test_pretrained_torchvision_weights_keep_all_but_the_head(monkeypatch):
    source = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(
        torchvision.models.ResNet18_Weights, "get_state_dict", lambda *_, **__: source
    )
    model = torchvision_model("resnet18", num_classes=3, in_chans=1, weights="DEFAULT")
    assert_same(model.conv1.weight.data, source["conv1.weight"])
    assert model(torch.zeros(2, 1, 8, 8)).shape == (2, 3)


def paint(path, colour="white", mode="RGB", size=(9, 7), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path, **options)
    return path


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("a.JPG", "CMYK", (0, 0, 0, 255), 0),
        ("a.png", "L", 100, 100),
        ("a.png", "RGBA", (0, 0, 0, 0), 255),
        ("a.png", "I;16", 257 * 100, 100),
        ("a.tiff", "F", 0.2, 51),
        ("a.gif", "P", (100, 100, 100), 100),
        ("a.bmp", "1", 1, 255),
    ],
)
def test_colour_modes(tmp_path, name, mode, colour, expected):
    picture = image_folder.read_image(paint(tmp_path / name, colour, mode), 4)
    assert_same(picture, torch.full((3, 4, 4), expected, dtype=torch.uint8))


def test_exif_rotation(tmp_path):
    upright, exif = Image.linear_gradient("L").resize((8, 8)), Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "a.png")
    upright.rotate(90).save(tmp_path / "b.png", exif=exif)
    assert_same(*(image_folder.read_image(tmp_path / name, 8) for name in ("a.png", "b.png")))


@pytest.mark.parametrize("splits", [[""], ["Train", "valid"], ["train", "val", "test"]])
@pytest.mark.parametrize("cached", [True, False])
def test_folders_as_people_keep_them(tmp_path, monkeypatch, splits, cached):
    monkeypatch.setattr(image_folder, "_CACHE_BYTES", 2**30 * cached)
    for split, form in zip(splits, ("NFC", "NFD", "NFC"), strict=False):
        for label, colour in (("café noir", "black"), ("white", "white")):
            folder = tmp_path / split / unicodedata.normalize(form, label)
            for index, ending in enumerate(["png", "JPEG", "webp", "bmp"]):
                paint(
                    folder / ("2024" * (index == 3)) / f"photo {index}.{ending}",
                    colour,
                    size=(5 + index, 9),
                )
            paint(folder / ".ipynb_checkpoints/x.png")
            for litter in ("._photo 0.png", ".DS_Store", "Thumbs.db", "notes.txt"):
                (folder / litter).write_text("litter")
        paint(tmp_path / split / "__MACOSX/white/x.png")
    task = Classification("image_folder", tmp_path, image_size=6)
    assert task.model_arguments()["num_classes"] == 2
    samples = [data[i] for data in task.splits.values() for i in range(len(data))]
    assert len(samples) == 8 * len(splits)
    assert all(int(picture.float().mean() > 127) == label for picture, label in samples)


def test_image_folder_from_the_command_line(cli):
    for index in range(10):
        paint(Path(f"mes photos/été/{index}.png"), "black")
        paint(Path(f"mes photos/hiver/{index}.png"))
    line = "task=image_folder 'task.root=mes photos' task.image_size=8 task.shift=1"
    assert cli.train("run", line).summary()["metrics"]["raw"]["test"]["accuracy"] == 1
    Path("mes photos/été/3.png").write_bytes(b"\x89PNG and no more")
    assert "mes photos/été/3.png" in cli.fails(line)
    assert "is no folder" in cli.fails("task=image_folder task.root=nowhere")


@pytest.mark.parametrize("ending", [".txt", ".jsonl"])
@pytest.mark.parametrize(
    "save",
    [
        lambda s: s.encode(),
        lambda s: codecs.BOM_UTF8 + s.encode(),
        lambda s: s.replace("\n", "\r\n").encode(),
        lambda s: ("\n" + s.replace("\n", "\n \n\n")).encode(),
        lambda s: s.rstrip().encode("utf-16"),
    ],
)
def test_text_as_editors_save_it(tmp_path, ending, save):
    lines = ["déjà vu", "one\u2028line"]
    written = (
        lines if ending == ".txt" else [json.dumps({"text": s}, ensure_ascii=False) for s in lines]
    )
    (file := tmp_path / f"data{ending}").write_bytes(save("\n".join(written) + "\n"))
    assert text.read_documents(file, "text") == (["\n".join(lines)] if ending == ".txt" else lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        (b'{"body": "a"}', "task.field.*body"),
        (b"\n\xe9", "line 2 is not UTF-8"),
        (b"", "empty"),
        (b'{"text": ""}', "empty"),
    ],
)
def test_bad_text(tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        text.read_documents(tmp_path / "data.jsonl", "text")


@pytest.mark.parametrize(
    ("module", "task", "extra"),
    [("gymnasium", "ppo", "rl"), ("transformers", "language", "language")],
)
def test_a_missing_extra_says_what_to_install(cli, monkeypatch, module, task, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in cli.fails(f"task={task}")
