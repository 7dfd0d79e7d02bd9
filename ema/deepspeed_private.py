"""All that `ema` knows of DeepSpeed's engine, private parts included. It is from DeepSpeed 0.20.

DeepSpeed's own accessors copy or communicate, and an update may do neither.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Partition(NamedTuple):
    """A rank's part of one flattened parameter."""

    start: int
    master: Tensor | None
    """What the optimizer steps, which is float32 unless the config says otherwise."""
    shard: Tensor | None
    """Under ZeRO-3, what the model gathers. Under ZeRO-1 and 2 it holds the whole parameter."""


def is_engine(value: object) -> bool:
    # Looked up, not imported: the import is slow, and there is no engine without it.
    engines = sys.modules.get("deepspeed.runtime.engine")
    return engines is not None and isinstance(value, engines.DeepSpeedEngine)


def is_partitioned(tensor: Tensor) -> bool:
    """Whether ZeRO-3 has its values elsewhere, for all or some of the time."""
    return hasattr(tensor, "ds_id")


def at_rest(tensor: Any) -> Tensor:
    """This rank's memory of a parameter, whether or not ZeRO-3 has gathered it."""
    return tensor.ds_tensor if is_partitioned(tensor) else tensor


def shape(parameter: Any) -> torch.Size:
    return parameter.ds_shape if is_partitioned(parameter) else parameter.shape


def device() -> torch.device:
    """Where the ranks communicate."""
    from deepspeed.accelerator import get_accelerator

    return torch.device(get_accelerator().current_device_name())


def wrappers(optimizer: Any) -> list[Any]:
    """An optimizer and those inside it, as with Accelerate's around DeepSpeed's around torch's."""
    inner = getattr(optimizer, "__dict__", {}).get("optimizer")
    return [optimizer, *(() if inner is None else wrappers(inner))]


def holds_partitions(optimizer: Any) -> bool:
    bases = sys.modules.get("deepspeed.runtime.base_optimizer")
    return bases is not None and isinstance(optimizer, bases.DeepSpeedOptimizer)


def with_masters(engine: Any) -> list[nn.Parameter]:
    """The parameters that are trained through master weights. An engine for inference has none."""
    if engine.basic_optimizer is None or engine.optimizer is engine.basic_optimizer:
        return []
    own = vars(engine.optimizer)
    groups = next(own[key] for key in ("bit16_groups", "bf16_groups", "fp16_groups") if key in own)
    return [parameter for group in groups for parameter in group]


def partition(engine: Any, parameter: Any, has_master: bool) -> Partition:
    optimizer = engine.optimizer
    if not is_partitioned(parameter):
        if (mapping := parameter._hp_mapping) is None:  # other ranks have all of it
            return Partition(0, optimizer.optimizer.param_groups[0]["params"][0].data[:0], None)
        return Partition(mapping.lp_fragment_address.start, mapping.hp_fragment.data, None)
    padded = parameter.ds_tensor.ds_numel
    start = min(padded * dist.get_rank(), parameter.ds_numel)
    size, master = min(padded, parameter.ds_numel - start), None
    if has_master:
        group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        master = optimizer.fp32_partitioned_groups_flat[group].data[offset : offset + size]
    return Partition(start, master, parameter.ds_tensor.data[:size])


@contextmanager
def regathering(engine: Any) -> Iterator[None]:
    """Around a write to ZeRO-3's shards. It keeps or prefetches weights, and would use those."""
    if engine is None or not engine.zero_optimization_partition_weights():
        yield
        return
    engine.optimizer.empty_partition_cache()
    yield
    # Small parameters are meant to stay gathered. After an error the other ranks would not join.
    if engine.basic_optimizer is not None and sys.exception() is None:
        engine.optimizer.checkpoint_event_epilogue()


@contextmanager
def keeping_active(engine: Any) -> Iterator[None]:
    """Around `regathering` inside the model's forward pass, whose modules go on afterwards."""
    every: list[Any] = [] if engine is None else list(engine.module.parameters())
    active = {p: set(p.ds_active_sub_modules) for p in every if is_partitioned(p)}
    yield
    for parameter, users in active.items():
        if users:
            parameter.all_gather()
            parameter.ds_active_sub_modules.update(users)


def refuse_unsupported(engine: Any) -> None:
    zero = engine._config.zero_config
    offloads = [each for each in (zero.offload_param, zero.offload_optimizer) if each]
    split = engine.mp_world_size > 1 or engine.autotp_size() > 1 or engine.has_moe_layers
    for found, name, fix in (
        (any(each.device == "nvme" for each in offloads), "NVMe offload", "offload to the cpu"),
        (split or engine.pipeline_parallelism, "model, pipeline or expert parallelism", "use ZeRO"),
        (zero.zenflow, "zenflow", _DROP),
        (zero.reflow, "reflow", _DROP),
        (engine.super_offload(), "super_offload", _DROP),
        (zero.zero_hpz_partition_size > 1, "zero_hpz_partition_size", _DROP),
        (zero.zero_quantized_nontrainable_weights, "zero_quantized_nontrainable_weights", _DROP),
        (zero.elastic_checkpoint, "elastic_checkpoint", _DROP),
        (engine.is_deepcompile_enabled(), "deepcompile", _DROP),
    ):
        if found:
            raise ValueError(f"averages do not support DeepSpeed's {name}; {fix}")


_DROP = "take it out of the config"
