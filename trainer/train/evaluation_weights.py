"""Optimizers with `train()` and `eval()`, which take gradients at other weights than their result.

The result is what a run scores and saves as its raw weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ema.sharding import as_shard_of, local, reshard
from trainer.parallel.runtime import batch_norms
from trainer.train.optimizers import Phase


@contextmanager
def applied(
    model: nn.Module, phases: Sequence[Phase], recompute_statistics: Callable[[], None]
) -> Iterator[dict[str, Tensor]]:
    """Yields copies of the training weights and statistics that it has replaced, by name.

    They go back bit for bit, where `train()` alone would round, so that evaluating changes no run.
    """
    if not (switched := [phase for phase in phases if phase.has_evaluation_weights]):
        yield {}
        return
    reshard(model)
    changed: set[Tensor] = {parameter for phase in switched for parameter in phase.parameters}
    changed |= {buffer for norm in batch_norms(model) for buffer in norm.buffers()}
    training = {
        name: as_shard_of(tensor, local(tensor).to("cpu", copy=True))
        for name, tensor in _tensors(model).items()
        if tensor in changed
    }
    try:
        for phase in switched:
            phase.optimizer.eval()
        recompute_statistics()
        yield training
    finally:
        reshard(model)
        for phase in switched:
            phase.optimizer.train()
        put_back(model, training)


@torch.no_grad()
def put_back(model: nn.Module, training: Mapping[str, Tensor]) -> None:
    tensors = _tensors(model)
    for name, value in training.items():
        local(tensors[name]).copy_(local(value))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
