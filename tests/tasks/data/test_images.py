import gzip
import pickle
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from sklearn.datasets import load_digits

from tasks.data import images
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
