"""Each rank's peak memory in a whole run on four ranks, in copies of a 400 MB model.

A run builds, trains, evaluates, keeps its best weights and saves. The peak is the process's
resident memory, less what it held after the same run of a tiny model. It needs Linux.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

from benchmarks.processes import on_ranks, resident, restart_peak
from benchmarks.timing import print_header, print_row
from trainer.__main__ import main as trainer
from trainer.parallel import ranks

RANKS, WIDTH, DEPTH = 4, 2048, 25
MODEL_BYTES = 4 * (DEPTH - 1) * WIDTH**2
RUN = "model=mlp +ema=constant train.steps=2 train.eval_every=1 train.device=cpu"
SGD, FSDP = "optimizer=sgd optimizer.momentum=0", "train.parallel=fsdp"
CASES = {  # the settings, and how many copies of the model each step needs
    "FSDP, SGD": (f"{FSDP} {SGD}", 3 / RANKS),
    "FSDP, AdamW": (FSDP, 5 / RANKS),
    "FSDP, AdamW, bf16": (f"{FSDP} train.precision=bf16", 5 / RANKS),
    "DDP, SGD": (SGD, 4),  # with the buckets for its gradients
}


def on_a_rank(folder: str, settings: str) -> None:
    def run(name: str, width: int) -> None:
        line = f"{RUN} {settings} model.width={width} model.depth={DEPTH}"
        sys.argv[1:] = [*line.split(), f"hydra.run.dir={folder}/{name}"]
        with contextlib.redirect_stdout(io.StringIO()):
            trainer()

    ranks.leave = lambda together: None  # the second run needs the ranks too
    run("tiny", 8)
    before = resident("VmRSS")
    restart_peak()
    run("large", WIDTH)
    Path(folder, f"rank-{ranks.RANK}").write_text(str(resident("VmHWM") - before))
    ranks.join().barrier()


def peaks(settings: str) -> list[float]:
    """By rank."""
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(RANKS, "benchmarks.sharding", folder, settings)
        return [int(Path(folder, f"rank-{n}").read_text()) / MODEL_BYTES for n in range(RANKS)]


def main() -> None:
    print_header("in copies of the model", "its share", "rank 0", "the highest other rank")
    for name, (settings, share) in CASES.items():
        first, *others = peaks(settings)
        print_row(name, f"{share:.2f}", f"{first:.2f}", f"{max(others):.2f}")


if __name__ == "__main__":
    on_a_rank(*sys.argv[1:]) if ranks.LAUNCHED else main()
