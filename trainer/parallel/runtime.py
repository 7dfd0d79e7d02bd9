"""Device, precision and parallelism."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel as DDP

from trainer.config.schema import Train
from trainer.errors import UserError
from trainer.parallel import blocks, ranks
from trainer.parallel.lockstep import Lockstep
from trainer.parallel.sharding import shard
from trainer.torch_private import BatchNorm, foreach_copy_, set_timeout

REPEATABLE_CUBLAS = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Runtime:
    def __init__(self, settings: Train) -> None:
        self.settings = settings
        self.device = find_device(settings.device, "train.device")
        self.parallel = settings.parallel if ranks.WORLD_SIZE > 1 else None
        if settings.batch_size % ranks.WORLD_SIZE:
            fix = f"use a multiple of the {ranks.WORLD_SIZE} ranks, or as many ranks as divide it"
            raise UserError(f"train.batch_size is {settings.batch_size}; {fix}")
        if self.parallel:
            ranks.join()
            set_timeout(timedelta(seconds=settings.timeout))
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cuda.matmul.allow_tf32 = settings.tf32
            torch.backends.cudnn.allow_tf32 = settings.tf32
            torch.backends.cudnn.benchmark = not settings.deterministic
        self.scaler = torch.GradScaler(self.device.type, enabled=settings.precision == "fp16")
        self._statistics: list[BatchNorm] = []
        self._lockstep: Lockstep | None = None

    def check_precision(self, model: nn.Module) -> None:
        """fp16 lacks bf16's range, and its loss scaling needs float32 gradients."""
        if not self.scaler.is_enabled():
            return
        for name, parameter in model.named_parameters():
            if parameter.dtype == torch.bfloat16:
                problem = f"train.precision is fp16, but the model is bfloat16 (at {name})"
                raise UserError(f"{problem}; use train.precision=bf16, or a float32 model")
            if parameter.dtype == torch.float16 and parameter.requires_grad:
                problem = f"train.precision is fp16, which trains float32 weights, and {name}"
                raise UserError(f"{problem} is float16; build the model in float32")

    def autocast(self) -> AbstractContextManager[Any]:
        half = _HALF.get(self.settings.precision)
        cached = self.parallel != "fsdp"  # or its casts would keep every gathered block alive
        return (
            torch.autocast(self.device.type, half, cache_enabled=cached) if half else nullcontext()
        )

    def place(self, model: nn.Module) -> nn.Module:
        """Move the model to the device, sharded under FSDP. Comes before the optimizer."""
        self._statistics = batch_norms(model)
        if self.parallel == "fsdp":
            mesh = init_device_mesh(self.device.type, (ranks.WORLD_SIZE,))
            set_timeout(timedelta(seconds=self.settings.timeout), mesh.get_group())
            units = blocks.find(model, self.settings.blocks)
            self._lockstep = shard(model, units, mesh, _HALF.get(self.settings.precision))
            return model
        if self.device.type == "mps":  # where BatchNorm is wrong with channels_last
            for parameter in model.parameters():
                if not nn.parameter.is_lazy(parameter):
                    parameter.data = parameter.data.contiguous()
        return model.to(self.device)

    def wrap(self, model: nn.Module) -> tuple[Any, Any]:
        """What training calls in place of the model, and a context without gradient sync."""
        forward: Any = model
        without_sync: Any = nullcontext
        if self.parallel == "ddp":
            # With find_unused_parameters, DDP keeps the order in which it sums gradients. It would
            # otherwise change that after a process's first step, and a resume would not be exact.
            replicated = DDP(_ExposingTensors(model), find_unused_parameters=True)
            forward, without_sync = partial(_first_output, replicated), replicated.no_sync
        return torch.compile(forward) if self.settings.compile else forward, without_sync

    def settle_gradients(self) -> None:
        if self._lockstep:
            self._lockstep.settle_gradients()

    def share_statistics(self) -> None:
        """Give every rank the mean BatchNorm statistics, so that their averages agree too."""
        if self.parallel and self._statistics:
            own: list[Any] = [s for n in self._statistics for s in (n.running_mean, n.running_var)]
            means = self.mean(torch.cat(own))
            foreach_copy_(own, means.split([len(statistic) for statistic in own]))

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the buffers of rank 0, since only those are saved."""
        if not self.parallel:
            return
        for module in model.modules():
            if not isinstance(module, BatchNorm):  # see share_statistics
                for buffer in module.buffers(recurse=False):
                    dist.broadcast(buffer.data, src=0)

    def mean(self, values: Tensor) -> Tensor:
        if not self.parallel:
            return values
        dist.all_reduce(values)
        return values / ranks.WORLD_SIZE

    def highest(self, value: int) -> int:
        if not self.parallel:
            return value
        dist.all_reduce(shared := torch.tensor(value), dist.ReduceOp.MAX)
        return int(shared)


class _ExposingTensors(nn.Module):
    """Also returns the tensors inside distributions, whose parameters DDP would take for unused."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **options: Any) -> tuple[Any, list[Tensor]]:
        outputs = self.model(*inputs, **options)
        return outputs, _tensors_in(outputs)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    value = vars(value) if isinstance(value, Distribution) else value
    parts = list(value.values()) if isinstance(value, dict) else value
    parts = parts if isinstance(parts, list | tuple) else []
    return [tensor for part in parts for tensor in _tensors_in(part)]


def _first_output(module: nn.Module, *inputs: Any, **options: Any) -> Any:
    return module(*inputs, **options)[0]


@contextmanager
def determinism(wanted: bool) -> Iterator[None]:
    """Only kernels that repeat their results. torch raises an error for one that has none."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault(*REPEATABLE_CUBLAS)
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)  # the next job of a sweep may not want it


def find_device(name: str, key: str) -> torch.device:
    mps = torch.backends.mps.is_available() and ranks.WORLD_SIZE == 1  # it has no collectives
    present = {"cuda": torch.cuda.device_count(), "mps": int(mps), "cpu": 1}
    device = torch.device(next(k for k in present if present[k]) if name == "auto" else name)
    if device.index is not None and ranks.LOCAL_WORLD_SIZE > 1:
        fix = "use cuda, and choose the GPUs with CUDA_VISIBLE_DEVICES"
        raise UserError(f"{key} is {name}, which every rank would take; {fix}")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", ranks.LOCAL_RANK)
    if (device.index or 0) >= present[device.type]:
        fix = "use cpu, or fewer ranks" if ranks.WORLD_SIZE > 1 else "use cpu"
        raise UserError(f"{key} is {name}, but there is no {device} here; {fix}")
    return device


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [m for m in model.modules() if isinstance(m, BatchNorm) and m.track_running_stats]
