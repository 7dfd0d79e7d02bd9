import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tasks.classification import Classification
from tasks.data import image_folder
from tasks.data.pictures import read_image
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
    picture = read_image(paint(tmp_path / name, colour, mode), 4)
    assert_same(picture, torch.full((3, 4, 4), expected, dtype=torch.uint8))


def test_exif_rotation(tmp_path):
    upright, exif = Image.linear_gradient("L").resize((8, 8)), Image.Exif()
    exif[0x0112] = 6
    upright.save(tmp_path / "a.png")
    upright.rotate(90).save(tmp_path / "b.png", exif=exif)
    assert_same(*(read_image(tmp_path / name, 8) for name in ("a.png", "b.png")))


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


@pytest.mark.parametrize(
    ("usual", "odd", "expected"),
    [(0.2, 1.02, 51), (0.2, np.nan, 51), (51, 260, 51), (0, 51, 0), (51, -3, 51)],
)
def test_one_pixel_does_not_set_a_float_pictures_scale(tmp_path, usual, odd, expected):
    values = np.full((16, 16), usual, np.float32)
    values[0, 0] = odd
    Image.fromarray(values).save(tmp_path / "a.tiff")
    picture = read_image(tmp_path / "a.tiff", 16)
    assert picture[0, 1:].unique().tolist() == [expected]
    assert usual or picture[0, 0, 0] == odd


def test_a_float_picture_of_either_scale_is_warned_of(tmp_path):
    values = np.full((16, 16), 0.9, np.float32)
    values[0, 0] = 200
    Image.fromarray(values).save(tmp_path / "a.tiff")
    with pytest.warns(UserWarning, match=r"a\.tiff is nearly black"):
        assert read_image(tmp_path / "a.tiff", 16).unique().tolist() == [1, 200]


@pytest.mark.parametrize("value", [-0.9, 4000.0])
def test_a_float_picture_of_an_unknown_scale_is_refused(tmp_path, value):
    with pytest.raises(OSError, match=r"a\.tiff .its values go from"):
        read_image(paint(tmp_path / "a.tiff", value, "F"), 4)


def arrange(root, layout):
    """Each `{}` stands for the classes. A folder for testing gets 2 pictures, and any other 10."""
    for folder in layout.split():
        for label in "abc":
            for index in range(2 if "test" in folder.lower() else 10):
                colour = tuple(zlib.crc32(f"{folder}{label}{index}".encode()).to_bytes(4)[:3])
                paint(root / folder.format(label) / f"{index}.png", colour)
    task = Classification("image_folder", root, image_size=4)
    task.model_arguments()
    return task.data_summary().splitlines()[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layout",
    [
        "training_set/{} test_set/{}",
        "seg_train/seg_train/{} seg_test/seg_test/{}",
        "archive/data/TrainData/{} archive/data/TestData/{}",
        "train_images/{} test/{}",
        "trainset/{} testset/{}",
        "train2017/{} test2017/{}",
    ],
)
def test_splits_under_other_names(tmp_path, layout):
    train, _, val, rest = arrange(tmp_path, layout).split(" ", 3)
    assert int(train) + int(val) == 30 and 3 <= int(val) < 10
    assert rest == "val, 6 test samples of 3 classes: 'a', 'b', 'c'"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layout", ["bus car train", "bullet_train car", "fast_train slow_train", "x_train/{} y/{} z/q"]
)
def test_classes_whose_names_are_like_those_of_splits(tmp_path, layout):
    classes = sorted(folder.split("/")[0] for folder in layout.split())
    assert arrange(tmp_path, layout).endswith(", ".join(map(repr, classes)))


@pytest.mark.parametrize(
    ("layout", "warning", "classes"),
    [
        (
            "seg_train/{} seg_test/{} seg_pred",
            "seg_pred is not train, val or test",
            "'a', 'b', 'c'",
        ),
        ("train/{} train_old/{}", "train_old is not train, val or test", "'a', 'b', 'c'"),
        ("train/{} test_blurred/{}", "test_blurred is not train, val or test", "'a', 'b', 'c'"),
        ("learn/{} check/{}", "they hold folders of the same names", "'check', 'learn'"),
        ("{}/train {}/test", "the splits inside them are mixed", "'a', 'b', 'c'"),
        ("steam_train test_tube", "names are like those of splits", "'steam_train', 'test_tube'"),
    ],
)
def test_a_doubtful_layout_is_said(tmp_path, layout, warning, classes):
    with pytest.warns(UserWarning, match=warning):
        assert arrange(tmp_path, layout).endswith(classes)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("train_1/{} test_1/{} test_2/{}", "are splits, but not of the same classes"),
        ("train_images test_images", "are splits, but not of the same classes"),
        ("flowers/{} flowers/flowers/{}", "holds the classes once more"),
        ("train/{} train/train/{}", "holds the classes once more"),
        ("data/train/{} data/test/{} samples", "so data is none; set task.root"),
        ("fold1/train/{} fold2/train/{}", "so fold1 is none"),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, layout, message):
    with pytest.raises(ValueError, match=message):
        arrange(tmp_path, layout)


def test_a_test_folder_alone_is_not_trained_on(tmp_path):
    with pytest.raises(ValueError, match="has test but no train folder"):
        arrange(tmp_path, "test/{}")


def test_a_lone_folder_is_a_class_only_where_no_classes_are_needed(tmp_path):
    assert arrange(tmp_path, "photos/{}").endswith("'a', 'b', 'c'")
    assert image_folder.read_image_folder(tmp_path, 4, by_class=False)["train"].classes == [
        "photos"
    ]
