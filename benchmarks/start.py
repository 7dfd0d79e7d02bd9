"""What recording its data adds to the start of a run on 20,000 pictures."""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import medians, print_header, print_row
from tasks.data import fingerprints
from tasks.data.holdout import Rule, divide

COUNT, CLASSES = 20_000, 10
# A file's pixels, and the model's. The last are too many to be read before training.
CASES = [((64, 64), 64), ((500, 375), 64), ((500, 375), 224)]


def write(root: Path, size: tuple[int, int]) -> list[Path]:
    pixels = np.random.default_rng(0).integers(0, 255, (size[1] // 4, size[0] // 4, 3), np.uint8)
    Image.fromarray(pixels).resize(size).save(picture := io.BytesIO(), "JPEG", quality=90)
    paths = [root / str(index % CLASSES) / f"{index}.jpg" for index in range(COUNT)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture.getvalue() + str(index).encode())
    return paths


def start(folder: str, size: int) -> float:
    """The seconds until a run says that it trains."""
    settings = ["task=image_folder", "task.root=photos", f"task.image_size={size}"]
    began = time.perf_counter()
    command = [sys.executable, "-m", "trainer", *settings]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as run:
        next(line for line in run.stdout or () if line.startswith("Training for"))
        run.kill()
        return time.perf_counter() - began


def recording(paths: list[Path]) -> float:
    def record() -> None:
        rows = fingerprints.labelled(fingerprints.of_files(paths), np.arange(COUNT) % CLASSES)
        divide({"train": rows}, Rule(dict, each_class=True))

    return medians({"record": record}, rounds=3, warmup=1)["record"]


def main() -> None:
    print_header("files", "`task.image_size`", "the start", "of which recording", "which adds")
    for stored, size in CASES:
        with tempfile.TemporaryDirectory() as folder:
            paths = write(Path(folder, "photos"), stored)
            added, whole = recording(paths), start(folder, size)
            files = f"{stored[0]} x {stored[1]}, {paths[0].stat().st_size / 1000:.0f} kB"
            share = added / (whole - added)
            print_row(files, size, f"{whole:.1f} s", f"{added:.2f} s", f"{share:.0%}")


if __name__ == "__main__":
    main()
