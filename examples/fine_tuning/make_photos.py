"""Writes photos/: 4,000 of Fashion-MNIST's product photos (Zalando Research), as PNG files."""

from pathlib import Path

from torchvision.datasets import FashionMNIST
from torchvision.transforms.functional import to_pil_image

from tasks.data import images

NAMES = [name.replace("/", " or ") for name in FashionMNIST.classes]

splits = images.load("fashion_mnist", "/usr/share/datasets/fashion-mnist", image_size=None)
for split, count in {"train": 1000, "val": 1000, "test": 2000}.items():
    for index in range(count):
        picture, label = splits[split][index]
        (folder := Path("photos", split, NAMES[label])).mkdir(parents=True, exist_ok=True)
        to_pil_image(picture).save(folder / f"{index}.png")
