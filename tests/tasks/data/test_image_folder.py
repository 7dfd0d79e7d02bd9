import unicodedata
from pathlib import Path

import pytest
import torch
from PIL import Image

from tasks.classification import Classification
from tasks.data import image_folder
from tests.helpers import assert_same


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
