"""What averages cost in memory, and how time and memory grow with the model.

Memory is read from torch's allocator, through its profiler, so it is exact on every device.
"""

import os
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torchvision
from torch import nn
from torch.profiler import ProfilerActivity, profile

import ema
from benchmarks.timing import devices, medians, print_header, print_row


def allocated(action: Callable[[], Any], device: str) -> tuple[Any, int, int]:
    """The action's result, the bytes that it keeps, and the most that it held at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), action()
        kept = torch.cuda.memory_allocated() - before
        return result, kept, torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        result = action()
    results: Any = trace.profiler and trace.profiler.kineto_results
    events = sorted((e.start_ns(), e.nbytes()) for e in results.events() if e.name() == "[memory]")
    held = [0, *accumulate(change for _, change in events)]
    return result, held[-1], max(held)


def swap(average: ema.Average, in_place: bool = False) -> None:
    with average.applied(in_place=in_place):
        pass


def costs(device: str) -> None:
    cases: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
        "one average": (torch.float32, {}),
        "four averages": (torch.float32, {"decay": [0.9, 0.99, 0.999, 0.9999]}),
        "dtype=bfloat16": (torch.float32, {"dtype": torch.bfloat16}),
        "bf16 model, float32 average": (torch.bfloat16, {}),
    }
    if device == "cuda":
        cases['device="cpu"'] = (torch.float32, {"device": "cpu"})
    columns = ("kept", "update()", "applied()", "in place", "ms: applied()", "in place")
    print_header(f"vit_b_16 on {device}, in float32 copies", *columns)
    for name, (dtype, options) in cases.items():
        model = torchvision.models.vit_b_16().to(device, dtype)
        copy = 4 * sum(p.numel() for p in model.parameters())
        average, kept, _ = allocated(partial(ema.StateDictEMA, model, **options), device)
        swaps = {"backup": partial(swap, average), "in place": partial(swap, average, True)}
        peaks = [allocated(action, device)[2] for action in (average.update, *swaps.values())]
        times = (f"{1000 * seconds:.0f}" for seconds in medians(swaps, rounds=7).values())
        print_row(name, *(f"{size / copy:.3f}" for size in (kept, *peaks)), *times)
        del average, swaps


def growth(device: str) -> None:
    def model(tensors: int, size: int) -> nn.Module:
        return nn.ParameterList(torch.randn(size, device=device) for _ in range(tensors))

    pairs = {
        "200 tensors, 20M to 200M parameters": ((200, 100_000), (200, 1_000_000)),
        "4,000 to 40,000 tensors of 4,000": ((4_000, 4_000), (40_000, 4_000)),
    }
    print_header(f"ten times larger on {device}", "time of an update", "memory")
    for name, sizes in pairs.items():
        small, large = (allocated(partial(ema.StateDictEMA, model(*s)), device) for s in sizes)
        times = medians({"small": small[0].update, "large": large[0].update}, rounds=15)
        print_row(name, f"{times['large'] / times['small']:.1f}x", f"{large[1] / small[1]:.1f}x")
        del small, large


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces every start
    for device in devices():
        costs(device)
        growth(device)


if __name__ == "__main__":
    main()
