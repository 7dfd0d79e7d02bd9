"""Rebuilt averages against averages tracked live, beside ema-pytorch: an MLP on Fashion-MNIST.

The error is the distance to the live average, over the raw weights' distance to it. The optional
argument is the folder of the IDX files; the default is that of Debian's dataset-fashion-mnist.
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from ema_pytorch import PostHocEMA
from torch import Tensor

import ema
from benchmarks.timing import print_header, print_row
from ema.posthoc import profiles
from tasks import Context
from tasks.classification import Classification
from tasks.models.vision import mlp

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"
STEPS, EVERY = 4000, 200
TARGETS: dict[str, tuple[Any, float | None]] = {  # each with the error that it must stay under
    "sigma_rel 0.02": (ema.Power(0.02), 0.04),
    "sigma_rel 0.15": (ema.Power(0.15), 0.002),
    "sigma_rel 0.25": (ema.Power(0.25), 0.004),
    "decay 0.99": (ema.Constant(0.99), 0.025),
    "decay 0.999": (ema.Constant(0.999), 0.004),
    "warmup 0.999": (ema.Warmup(0.999), None),
    "decay 0.9": (ema.Constant(0.9), None),
}


def distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    names = [name for name in second if second[name].is_floating_point()]
    return sum(float((first[n].double() - second[n]).square().sum()) for n in names) ** 0.5


def accuracy(root: str, folder: Path) -> bool:
    torch.manual_seed(0)
    task, model = Classification("fashion_mnist", root), mlp(784, 10)
    task.setup(model, Context(torch.device("cpu"), seed=0, batch_size=64))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    live = ema.StateDictEMA(model, {name: schedule for name, (schedule, _) in TARGETS.items()})
    recorders = [
        ema.posthoc.Recorder(model, folder / str(dtype), EVERY, dtype=dtype)
        for dtype in (torch.float32, torch.float16)
    ]
    peer = PostHocEMA(
        model,
        sigma_rels=(0.05, 0.10),
        update_every=1,
        checkpoint_every_num_steps=EVERY,
        checkpoint_folder=str(folder / "peer"),
        checkpoint_dtype=torch.float32,
    )
    for _, batch in zip(range(STEPS), task.batches(), strict=False):
        task.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        for averager in (live, peer, *recorders):
            averager.update()

    half = "float16 snapshots (predicted)"
    print_header("target", "error", "predicted", "ema-pytorch", "must reach", half)
    met = True
    for name, (schedule, bound) in TARGETS.items():
        truth = live.weights(name)
        scale, theirs = distance(model.state_dict(), truth), "cannot"
        if isinstance(schedule, ema.Power):
            rebuilt = peer.synthesize_ema_model(sigma_rel=schedule.sigma_rel).ema_model
            theirs = f"{distance(rebuilt.state_dict(), truth) / scale:.2g}"
        full, small = (ema.posthoc.reconstruct(r.folder, schedule) for r in recorders)
        error, rough = (distance(ours.weights, truth) / scale for ours in (full, small))
        met &= bound is None or error <= bound
        figures = f"{error:.2g}", f"{full.error:.2g}" + " (flagged)" * (not full.reliable)
        print_row(name, *figures, theirs, bound or "", f"{rough:.2g} ({small.error:.2g})")
    return met


def long_fit() -> None:
    exponents = [ema.Power(width).gamma + 1 for width in (0.05, 0.10)]
    bases = [profiles.Basis(step, e) for step in range(2000, 10**6 + 1, 2000) for e in exponents]
    began = time.perf_counter()
    bases.append(profiles.Basis(10**6, profiles.RAW))
    target = profiles.shares(ema.Warmup(0.9999), 10**6)
    profiles.fit(bases, target, torch.ones_like(target), target.new_zeros(len(bases)))
    print(
        f"\nOne fit at a million steps and 500 snapshots takes {time.perf_counter() - began:.1f} s"
    )


def main() -> None:
    warnings.simplefilter("ignore")
    root = sys.argv[1] if len(sys.argv) > 1 else FASHION_MNIST
    with tempfile.TemporaryDirectory() as folder:
        met = accuracy(root, Path(folder))
    long_fit()
    sys.exit(0 if met else "an error is above its bound")


if __name__ == "__main__":
    main()
