"""`+ema=auto` against the best of eight decays tracked live, and its time against one average's.

The optional argument is the folder of Fashion-MNIST's IDX files; the default is that of Debian's
dataset-fashion-mnist.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.posthoc import FASHION_MNIST
from benchmarks.timing import print_header, print_row
from trainer.store.run import Run

SEEDS = 0, 1, 2
WAYS = {
    "one average": ["+ema=warmup"],
    "`+ema=auto`": ["+ema=auto"],
    "eight decays": ["+ema=constant", "ema.decay=[0.9,0.97,0.99,0.995,0.998,0.999,0.9995,0.9998]"],
}


def train(*arguments: str) -> tuple[float, float, float, str]:
    """The whole command's seconds, and the selected weights' two scores and name."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "trainer", *arguments, "hydra.run.dir=run"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds, summary = time.perf_counter() - began, Run(Path(folder, "run")).summary()
    name = summary["selected"]
    val, test = (summary["metrics"][name][split][summary["metric"]] for split in ("val", "test"))
    return seconds, val, test, summary.get(name, name).removeprefix("posthoc-")


def main() -> None:
    root = sys.argv[1] if sys.argv[1:] else FASHION_MNIST
    for task in (["task=fashion_mnist", f"task.root={root}"], ["task=diffusion"]):
        runs = [
            {k: train(*task, *way, f"seed={seed}") for k, way in WAYS.items()} for seed in SEEDS
        ]
        print_header(task[0], "val", "test", "time over one average's", "selected")
        for way in WAYS:
            _, val, test, names = zip(*(run[way] for run in runs), strict=True)
            scores = (f"{statistics.mean(s):.4f} ± {statistics.stdev(s):.4f}" for s in (val, test))
            ratio = statistics.median(run[way][0] / run["one average"][0] for run in runs)
            print_row(way, *scores, f"{ratio:.2f}", ", ".join(names))


if __name__ == "__main__":
    main()
