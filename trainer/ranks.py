"""The processes of a torchrun launch. A lone process is rank 0 of 1 and imports no torch here."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from trainer.errors import UserError

T = TypeVar("T")

# Not WORLD_SIZE alone: some clusters set that in every shell.
LAUNCHED = "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1)) if LAUNCHED else 1
RANK = int(os.environ.get("RANK", 0)) if LAUNCHED else 0
LOCAL_RANK = int(os.environ["LOCAL_RANK"]) if LAUNCHED else 0
IS_MAIN = RANK == 0


def join() -> Any:
    """torch.distributed, with the ranks connected."""
    # Silences DDP's note that it found no unused parameters; runtime.py says why it looks.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
        if on_gpus and torch.cuda.device_count() > LOCAL_RANK:
            torch.cuda.set_device(LOCAL_RANK)
        store, _, _ = next(dist.rendezvous("env://"))
        # torchrun's store outlives a restart, and holds the addresses of the ranks that died.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            store=dist.PrefixStore(f"attempt-{attempt}", store),
            rank=RANK,
            world_size=WORLD_SIZE,
        )
    return dist


def leave(together: bool) -> None:
    """`together`: no rank has failed, so each can wait for the others."""
    if WORLD_SIZE > 1:
        import torch.distributed as dist

        if dist.is_initialized():
            if together:
                # Gloo's threads abort the process if they still free tensors while Python ends.
                dist.barrier()
            dist.destroy_process_group()


def on_all(action: Callable[[], T]) -> list[T]:
    """Every rank's result. If one rank fails, all do, so that none waits for ever."""
    try:
        own: Any = action()
    except (UserError, OSError) as error:
        own = error
    outcomes = [own] * WORLD_SIZE
    if WORLD_SIZE > 1:
        join().all_gather_object(outcomes, own)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone, and give every rank its result or its error."""
    nothing: Any = None
    return on_all(action if IS_MAIN else lambda: nothing)[0]
