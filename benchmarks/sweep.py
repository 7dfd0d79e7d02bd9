"""Eight decays in one run against a sweep of eight jobs, as whole commands."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import print_header, print_row
from trainer.store.metrics import Curves, curves
from trainer.store.run import Run

DECAYS = "0.5,0.8,0.9,0.95,0.98,0.99,0.995,0.998"


def train(*arguments: str) -> tuple[float, Curves]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "trainer", "+ema=constant", *arguments]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        seconds = time.perf_counter() - began
        rows = [row for run in Run.find(Path(folder)) for row in run.rows()]
        return seconds, curves(rows, "val", "loss")


def main() -> None:
    together, ours = train(f"ema.decay=[{DECAYS}]")
    apart, swept = train("-m", f"ema.decay={DECAYS}")
    gap = max(abs(line[step] - swept[name][step]) for name, line in ours.items() for step in line)
    print_header("one run", "eight jobs", "sooner by", "largest gap between the curves")
    print_row(f"{together:.0f} s", f"{apart:.0f} s", f"{apart / together:.1f}x", f"{gap:g}")


if __name__ == "__main__":
    main()
