"""Timing contenders in turns, so that a change in the machine's speed hits all alike."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

_F32, _BF16 = torch.float32, torch.bfloat16
TYPE_PAIRS = (_F32, _F32), (_BF16, _F32), (_F32, _BF16), (_BF16, _BF16)  # of weights and averages


def devices() -> list[str]:
    if not torch.cuda.is_available():
        print("cuda rows skipped: no GPU")
        return ["cpu"]
    return ["cpu", "cuda"]


def medians(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, warmup: int = 3
) -> dict[str, float]:
    """Each contender's median time in seconds, in an order that is shuffled every round."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(warmup + rounds):
        for name in order.sample(list(contenders), len(contenders)):
            began = _now()
            contenders[name]()
            times[name].append(_now() - began)
    return {name: statistics.median(taken[warmup:]) for name, taken in times.items()}


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
