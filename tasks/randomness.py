"""Seeds derived from a position, and using the global generators without leaving a trace."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

__all__ = ["derive", "generator", "get_states", "seed_all", "seeded", "set_states"]

CPU = torch.device("cpu")


def derive(*position: int | str) -> int:
    """Derive a seed from a position in a run.

    Args:
        *position: numbers and words, such as the run's seed, a purpose and a step.

    Returns:
        A 32-bit seed, the same in every process and unrelated to that of any other position.

    Example:
        >>> derive(0, "epoch", 1) == derive(0, "epoch", 1) != derive(0, "epoch", 2)
        True
    """
    return int.from_bytes(hashlib.blake2s(repr(position).encode(), digest_size=4).digest())


def generator(*position: int | str) -> torch.Generator:
    """Make a random generator for a position in a run.

    Args:
        *position: as for `derive`.

    Returns:
        A CPU generator, independent of the global ones.

    Example:
        >>> first, again = (torch.rand(2, generator=generator(0, "noise")) for _ in range(2))
        >>> first.equal(again)
        True
    """
    return torch.Generator().manual_seed(derive(*position))


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators of Python, NumPy and torch.

    Args:
        seed: the seed for all of them.
        device: an accelerator whose generator is seeded as well as the CPU's.

    Example:
        >>> seed_all(0)
        >>> round(random.random(), 3)
        0.844
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def get_states(device: torch.device = CPU) -> dict[str, Any]:
    """Read the states of the global generators of Python, NumPy and torch.

    Args:
        device: an accelerator whose generator is read as well as the CPU's.

    Returns:
        The states by name, for `set_states`.

    Example:
        >>> list(get_states())
        ['python', 'numpy', 'cpu']
    """
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_states(states: dict[str, Any], device: torch.device = CPU) -> None:
    """Put the global generators back into saved states.

    Args:
        states: what `get_states` returned.
        device: an accelerator whose generator is set too, if `states` has one of its kind.

    Example:
        >>> states, first = get_states(), torch.rand(2)
        >>> set_states(states)
        >>> torch.rand(2).equal(first)
        True
    """
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators for the length of a `with` block, and then put them back.

    Args:
        seed: the seed inside the block.
        device: an accelerator whose generator is included as well as the CPU's.

    Example:
        >>> before = random.getstate()
        >>> with seeded(0):
        ...     round(random.random(), 3)
        0.844
        >>> random.getstate() == before
        True
    """
    states = get_states(device)
    seed_all(seed, device)
    try:
        yield
    finally:
        set_states(states, device)
