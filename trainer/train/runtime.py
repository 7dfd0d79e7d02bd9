"""Device, precision and parallelism."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel as DDP

from trainer import ranks
from trainer.config.schema import Train
from trainer.errors import UserError
from trainer.torch_private import BatchNorm, foreach_copy_
from trainer.train.sharding import shard

_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Runtime:
    def __init__(self, settings: Train) -> None:
        self.settings = settings
        self.device = find_device(settings.device, "train.device")
        self.parallel = settings.parallel if ranks.WORLD_SIZE > 1 else None
        if settings.batch_size % ranks.WORLD_SIZE:
            fix = f"use a multiple of the {ranks.WORLD_SIZE} ranks"
            raise UserError(f"train.batch_size is {settings.batch_size}; {fix}")
        if self.parallel:
            ranks.join()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.scaler = torch.GradScaler(self.device.type, enabled=settings.precision == "fp16")
        self._statistics: list[BatchNorm] = []

    def autocast(self) -> AbstractContextManager[Any]:
        half = _HALF.get(self.settings.precision)
        return torch.autocast(self.device.type, half) if half else nullcontext()

    def place(self, model: nn.Module) -> nn.Module:
        """Move the model to the device, sharded under FSDP. Comes before the optimizer."""
        self._statistics = batch_norms(model)
        if self.parallel == "fsdp":
            shard(model, self.device)
            return model
        return model.to(self.device)

    def wrap(self, model: nn.Module) -> tuple[Any, Any]:
        """What training calls in place of the model, and a context without gradient sync."""
        forward: Any = model
        without_sync: Any = nullcontext
        if self.parallel == "ddp":
            # Looking for unused parameters also fixes the order in which gradients are summed,
            # which DDP would else change after a process's first step and so at every resume.
            replicated = DDP(_ExposingTensors(model), find_unused_parameters=True)
            forward, without_sync = partial(_first_output, replicated), replicated.no_sync
        return torch.compile(forward) if self.settings.compile else forward, without_sync

    def share_statistics(self) -> None:
        """Give every rank the mean BatchNorm statistics, so that their averages agree too."""
        if self.parallel and self._statistics:
            own: list[Any] = [s for n in self._statistics for s in (n.running_mean, n.running_var)]
            means = self.mean(torch.cat(own))
            foreach_copy_(own, means.split([len(statistic) for statistic in own]))

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the buffers of rank 0, whose checkpoint must be true of all."""
        for module in model.modules() if self.parallel else ():
            for buffer in () if isinstance(module, BatchNorm) else module.buffers(recurse=False):
                dist.broadcast(buffer.data, src=0)

    def mean(self, values: Tensor) -> Tensor:
        if self.parallel:
            dist.all_reduce(values)
        return values / ranks.WORLD_SIZE if self.parallel else values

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


def find_device(name: str, key: str) -> torch.device:
    mps = torch.backends.mps.is_available() and ranks.WORLD_SIZE == 1  # it has no collectives
    present = {"cuda": torch.cuda.device_count(), "mps": int(mps), "cpu": 1}
    device = torch.device(next(k for k in present if present[k]) if name == "auto" else name)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", ranks.LOCAL_RANK)
    if (device.index or 0) >= present[device.type]:
        raise UserError(f"{key} is {name}, but there is no {device} here; use cpu, or fewer ranks")
    return device


def batch_norms(model: nn.Module) -> list[BatchNorm]:
    return [m for m in model.modules() if isinstance(m, BatchNorm) and m.track_running_stats]
