"""`+ema=auto` against one average, in score and time, and what recording and searching cost."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision

import ema
from benchmarks.memory import allocated
from benchmarks.posthoc import FASHION_MNIST
from benchmarks.timing import print_header, print_row
from trainer.store.run import Run

SEEDS = 0, 1, 2
WAYS = "+ema=warmup", "+ema=auto"
PARTS = "costs", "fashion_mnist", "diffusion"


def train(*arguments: str) -> tuple[float, float, float, str]:
    """The whole command's seconds, and the delivered weights' two scores and name."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "trainer", *arguments, "hydra.run.dir=run"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds, summary = time.perf_counter() - began, Run(Path(folder, "run")).summary()
    best = summary["delivered"]
    val, test = (best[split][summary["metric"]] for split in ("val", "test"))
    name = summary.get(best["weights"], f"{best['weights']}@{best['step']}")
    return seconds, val, test, name.removeprefix("posthoc-")


def compare(*task: str) -> None:
    runs = [{way: train(*task, way, f"seed={seed}") for way in WAYS} for seed in SEEDS]
    print_header(task[0], "val", "test", "time over one average's", "delivered")
    for way in WAYS:
        _, val, test, names = zip(*(run[way] for run in runs), strict=True)
        scores = (f"{statistics.mean(s):.4f} ± {statistics.stdev(s):.4f}" for s in (val, test))
        ratios = ", ".join(f"{run[way][0] / run[WAYS[0]][0]:.2f}" for run in runs)
        print_row(way, *scores, ratios, ", ".join(names))


def costs(folder: Path) -> None:
    """In float32 copies of a ResNet-18, whose weights take random steps."""
    model = torchvision.models.resnet18()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    copy = 4 * sum(p.numel() for p in model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)

    def step() -> None:
        for parameter in model.parameters():
            assert parameter.grad is not None
            parameter.grad.normal_()
        optimizer.step()

    def as_the_trainer() -> None:
        average = ema.StateDictEMA(model, ema.Power(0.05))
        recorder = ema.posthoc.Recorder(model, folder / "trainer", 1, limit=3, like=average)
        for _ in range(4):
            step()
            average.update()
            recorder.update()

    def with_auto() -> ema.Auto:
        auto = ema.Auto(model, optimizer, folder / "auto", snapshot_every=1)
        for _ in range(30):
            step()
        return auto

    print_header("resnet18", "memory at the peak, in copies")
    print_row("`+ema=auto`, recording", f"{allocated(as_the_trainer, 'cpu')[2] / copy:.3f}")
    auto, _, peak = allocated(with_auto, "cpu")
    print_row("`ema.Auto`, recording", f"{peak / copy:.3f}")
    disk = sum(file.stat().st_size for file in (folder / "auto").iterdir())
    began = time.perf_counter()
    auto.select(lambda model: next(model.parameters()).square().mean())
    seconds = (time.perf_counter() - began) / (copy / 4e6)
    print(f"\n{disk / copy:.1f} copies on disk; a search takes {seconds:.1f} s a million weights")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", default=FASHION_MNIST, help="Fashion-MNIST's IDX files")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces every start
    if "costs" in options.only:
        with tempfile.TemporaryDirectory() as folder:
            costs(Path(folder))
    if "fashion_mnist" in options.only:
        compare("task=fashion_mnist", f"task.root={options.root}")
    if "diffusion" in options.only:
        compare("task=diffusion")


if __name__ == "__main__":
    main()
