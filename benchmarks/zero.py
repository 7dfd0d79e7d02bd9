"""What an average and its view add to a rank's memory, under DeepSpeed's ZeRO and FSDP2.

Two CPU ranks train an MLP of 16 layers. Memory is the process's resident memory, so this needs
Linux. A share is half of the weights in float32. Each figure is the higher of the two ranks'.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ema
from benchmarks.processes import on_ranks, resident, restart_peak
from benchmarks.timing import print_header, print_row

RANKS, WIDTH, DEPTH = 2, 2048, 16
SHARE = 4 * DEPTH * (WIDTH + 1) * WIDTH / RANKS


def mlp() -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))


def under_zero(stage: int, dtype: torch.dtype) -> tuple[Any, Any, Callable[[], None]]:
    import deepspeed

    buckets = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size"], WIDTH**2)
    gathered = dict.fromkeys(["stage3_prefetch_bucket_size", "stage3_max_reuse_distance"], 0)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage} | buckets | gathered,
        "bf16": {"enabled": dtype == torch.bfloat16},
    }
    optimizer = torch.optim.AdamW((model := mlp()).parameters())
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step() -> None:
        engine.backward(engine(torch.ones(1, WIDTH, dtype=dtype)).sum())
        engine.step()

    return engine, optimizer, step


def under_fsdp() -> tuple[Any, Any, Callable[[], None]]:
    model = mlp()
    for unit in (*model, model):
        fully_shard(unit)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(torch.ones(1, WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def measure(model: Any, optimizer: Any, step: Callable[[], None], dtype: torch.dtype) -> list[str]:
    """Each figure is with the average, less the same without it."""
    inputs = torch.ones(1, WIDTH, dtype=dtype)

    def peak(action: Callable[[], Any]) -> int:
        restart_peak()
        for _ in range(2):
            action()
        return resident("VmHWM")

    peak(step)  # the optimizer makes its state
    forward = peak(partial(torch.no_grad()(model), inputs))
    alone, before = peak(step), resident("VmRSS")
    average = ema.OptimizerEMA(optimizer, model)
    training, kept = peak(step) - alone, resident("VmRSS") - before
    extra = torch.tensor([kept, training, peak(partial(average.view(), inputs)) - forward - kept])
    dist.all_reduce(extra, dist.ReduceOp.MAX)
    return [f"{size / SHARE:.2f}" for size in extra.tolist()]


def on_a_rank() -> None:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
    deepspeed.init_distributed("gloo")
    rows = [["FSDP2, float32", *measure(*under_fsdp(), torch.float32)]]
    for stage in (1, 2, 3):
        for dtype in (torch.float32, torch.bfloat16):
            name = f"ZeRO-{stage}, {str(dtype).removeprefix('torch.')}"
            rows.append([name, *measure(*under_zero(stage, dtype), dtype)])
    if dist.get_rank() == 0:
        print_header("in shares", "kept", "at the peak of training (target 1.2)", "a view's call")
        for row in rows:
            print_row(*row)


def main() -> None:
    # With this threshold, glibc returns large freed allocations at once.
    settings = {"DS_ACCELERATOR": "cpu", "MALLOC_MMAP_THRESHOLD_": "65536"}
    printed = on_ranks(RANKS, "benchmarks.zero", **settings)
    print("", *(line for line in printed.splitlines() if line.startswith("|")), sep="\n")


if __name__ == "__main__":
    on_a_rank() if "RANK" in os.environ else main()
