"""The processes of a torchrun launch. A lone process is rank 0 of 1 and imports no torch here."""

import gc
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from trainer.errors import UserError

T = TypeVar("T")

# Not WORLD_SIZE alone: some clusters set that in every shell.
LAUNCHED = "LOCAL_RANK" in os.environ and "MASTER_ADDR" in os.environ
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1)) if LAUNCHED else 1
RANK = int(os.environ.get("RANK", 0)) if LAUNCHED else 0
LOCAL_RANK = int(os.environ["LOCAL_RANK"]) if LAUNCHED else 0
LOCAL_WORLD_SIZE = int(os.environ.get("LOCAL_WORLD_SIZE", WORLD_SIZE)) if LAUNCHED else 1
IS_MAIN = RANK == 0

_LONGEST_WAIT = timedelta(days=1)
patient_group: Any = None
"""All ranks, for the waits that `train.timeout` does not limit."""


def join() -> Any:
    """torch.distributed, with the ranks connected."""
    # Silences DDP's note that it found no unused parameters; runtime.py says why it looks.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch
    import torch.distributed as dist

    global patient_group
    if not dist.is_initialized():
        on_gpus = torch.cuda.is_available() and dist.is_nccl_available()
        if on_gpus and torch.cuda.device_count() > LOCAL_RANK:
            torch.cuda.set_device(LOCAL_RANK)
        store, _, _ = next(dist.rendezvous("env://"))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            store=dist.PrefixStore(_name_of_attempt(store), store),
            rank=RANK,
            world_size=WORLD_SIZE,
        )
    if patient_group is None:
        patient_group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    return dist


def _name_of_attempt(store: Any) -> str:
    """A name that these ranks agree on, and that no earlier ones had.

    torchrun's store outlives a restart, with the addresses of the ranks that died, and each node
    counts its restarts by itself. So a rank asks under a random key, which has no stale answer.
    """
    own = secrets.token_hex(8)
    if not IS_MAIN:
        store.set(f"ema-trainer/asks/{RANK}", own)
        name = store.get(f"ema-trainer/answer/{own}").decode()
        store.set(f"{name}/heard/{RANK}", "")
        return name
    name, deadline = f"ema-trainer/{own}", time.monotonic() + store.timeout.total_seconds()
    unheard = list(range(1, WORLD_SIZE))
    while unheard := [rank for rank in unheard if not store.check([f"{name}/heard/{rank}"])]:
        if time.monotonic() > deadline:
            raise UserError(f"rank {unheard[0]} has not joined; see whether its node has started")
        for key in (f"ema-trainer/asks/{rank}" for rank in unheard):
            if store.check([key]):
                store.set(f"ema-trainer/answer/{store.get(key).decode()}", name)
        time.sleep(0.01)
    return name


def leave(together: bool) -> None:
    """`together`: no rank has failed, so each can wait for the others."""
    global patient_group
    if WORLD_SIZE > 1:
        import torch.distributed as dist

        if dist.is_initialized():
            if together:
                dist.barrier()
            dist.destroy_process_group()
            if together:
                # Gloo's threads abort the process if they still free tensors while Python ends.
                # They are joined only when nothing refers to their group any more.
                patient_group = None
                gc.collect()


def on_all(action: Callable[[], T]) -> list[T]:
    """Every rank's result. If one rank fails, all do, so that none waits for ever.

    The action may be a download or a large write, so `train.timeout` does not limit this wait.
    """
    try:
        own: Any = action()
    except (UserError, OSError) as error:
        own = error
    outcomes = [own] * WORLD_SIZE
    if WORLD_SIZE > 1:
        join().all_gather_object(outcomes, own, patient_group)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_each(action: Callable[[], T]) -> T:
    """Like `on_all`, but each rank keeps its own result, which is not sent."""
    results: list[T] = []
    on_all(lambda: results.append(action()))
    return results[0]


def on_main(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone, and give every rank its result or its error."""
    nothing: Any = None
    return on_all(action if IS_MAIN else lambda: nothing)[0]
