"""What an update and a training step ask of an accelerator, counted without one.

The code runs on the meta device, whose tensors have shapes but no values, and takes the paths that
it takes on a GPU. A call is one of torch's operators. Bytes are those of its arguments, and twice
those that it reads and writes. A wait is a read of a value, or a copy that blocks. The kernel is
not run: its launches are counted, and its bytes follow from what it loads and stores.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torchvision
from hydra import compose, initialize_config_dir
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import TYPE_PAIRS, print_header, print_row
from ema.engine import fused
from ema.engine.plan import Place
from ema.engine.shadows import Shadows
from trainer.config.paths import BUILT_IN
from trainer.config.schema import from_hydra
from trainer.store.run import Run
from trainer.train import build
from trainer.train.step import BufferGuard, take_step

META = torch.device("meta")
aten = torch.ops.aten


@dataclass
class Counts:
    calls: int = 0
    bytes: int = 0
    waits: int = 0
    allocated: int = 0


class _Counting(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counts, kwargs = self.counts, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            counts.waits += 1
            return 1.0 if args[0].is_floating_point() else 1
        if func is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            counts.waits += not kwargs.get("non_blocking")
            if args[0].is_meta:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        result = func(*args, **kwargs)
        if func.overloadpacket is aten.empty:
            counts.allocated += result.nbytes
        elif not func.is_view and any(tensor.is_meta for tensor in tensors):
            reread = func.__name__.split(".")[0].endswith("_") and "copy" not in func.__name__
            counts.calls += 1
            moved = [*tensors, *tree_leaves(args[0]) * reread]
            counts.bytes += sum(tensor.nbytes for tensor in moved if isinstance(tensor, Tensor))
        return result


class _Creating(torch.overrides.TorchFunctionMode):
    """Python's numbers reach a device in a blocking copy, which is made below the operators."""

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.tolist and args[0].is_meta:
            return args[0].cpu().tolist()
        result = func(*args, **kwargs or {})
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            self.counts.waits += result.is_meta and result is not args[0]
        return result


@contextmanager
def counting() -> Iterator[Counts]:
    with _Creating(counts := Counts()), _Counting(counts):
        yield counts


def llama_7b(dtype: torch.dtype) -> dict[str, Tensor]:
    layer = [(4096, 4096)] * 4 + [(11008, 4096)] * 3 + [(4096,)] * 2
    shapes = [(32000, 4096)] * 2 + [(4096,)] + layer * 32
    return {str(n): torch.empty(s, dtype=dtype, device=META) for n, s in enumerate(shapes)}


def update(
    weights: torch.dtype, averages: torch.dtype, count: int, kernel: bool
) -> tuple[Counts, int, int]:
    """An update's counts, the fewest bytes that any update must move, and the extra bytes kept."""
    live, shadows = llama_7b(weights), Shadows(count)
    elements = sum(map(torch.numel, live.values()))

    def launch(types: fused.Types, table: Tensor, rows: Tensor, *_: Any) -> None:
        """Each block reads its row of the table, and then its weights and each average once."""
        each = types.weights.itemsize + 2 * types.count * types.averages.itemsize
        counts.calls += 1
        counts.bytes += elements * each + rows.nbytes + len(rows) * table[0].nbytes
        planning.allocated += table.nbytes + rows.nbytes

    with (
        mock.patch.object(fused, "has_kernel", return_value=kernel),
        mock.patch.object(fused, "obstacle", return_value=None),
        mock.patch.object(fused, "_launch", launch),
    ):
        with counting() as planning:
            shadows.bind(live, dict.fromkeys(live, Place(META, averages)))
        with counting() as counts:
            shadows.update([0.001] * count, seed=0)
    least = elements * (weights.itemsize + 2 * count * averages.itemsize)
    return counts, least, planning.allocated - count * elements * averages.itemsize


def guard() -> tuple[int, Counts]:
    """ResNet-50's buffers, and what saving them takes."""
    model = torchvision.models.resnet50().to(META)
    (saver := BufferGuard(model)).save()
    with counting() as counts:
        saver.save()
    return len(list(model.buffers())), counts


def step(settings: str) -> Counts:
    """Drawing a batch and taking an optimizer step on it, with these overrides."""
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        config = from_hydra(compose("config", settings.split()), {})
    with (
        mock.patch("trainer.parallel.runtime.find_device", return_value=META),
        mock.patch("tasks.randomness.seed_all"),
    ):
        state = build.build(config, Run(Path()), fresh=True)
    batches, saver = state.task.batches(), BufferGuard(state.model)
    for _ in range(2):  # the first also makes the optimizer's state
        with counting() as counts:
            take_step(state, state.phases[0], batches, saver)
    return counts


STEPS = {
    "the default task": "",
    "ResNet-50, normalised, flipped, clipped and accumulated": (
        "model=torchvision model.name=resnet50 task.image_size=32 task.mean=[0.5] task.std=[0.2] "
        "task.flip=true train.clip=1 train.accumulate=2"
    ),
    "diffusion": "task=diffusion model=unet",
    "a GAN, for each of its optimizers": "task=gan",
}


def main() -> None:
    columns = ("calls", "GB moved", "over the least", "waits", "GB kept")
    for path in ("kernel", "plain path"):
        print_header(f"6.7B parameters, {path}: weights", "averages", *columns)
        for (weights, averages), count in product(TYPE_PAIRS, (1, 4)):
            counts, least, kept = update(weights, averages, count, kernel=path == "kernel")
            moved = f"{counts.bytes / 1e9:.0f}", f"{counts.bytes / least:.3f}"
            kinds = (str(dtype).removeprefix("torch.") for dtype in (weights, averages))
            row = next(kinds), f"{count} in {next(kinds)}", counts.calls, *moved, counts.waits
            print_row(*row, f"{kept / 1e9:.3f}")
    print_header("a step", "waits")
    for name, settings in STEPS.items():
        print_row(name, step(settings).waits)
    buffers, counts = guard()
    print(f"\nThe guard saves ResNet-50's {buffers} buffers in {counts.calls} calls.")


if __name__ == "__main__":
    main()
