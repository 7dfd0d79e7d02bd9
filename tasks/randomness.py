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
    """A 32-bit seed, unrelated to that of any other position."""
    return int.from_bytes(hashlib.blake2s(repr(position).encode(), digest_size=4).digest())


def generator(*position: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*position))


def seed_all(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def get_states(device: torch.device = CPU) -> dict[str, Any]:
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_states(states: dict[str, Any], device: torch.device = CPU) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    states = get_states(device)
    seed_all(seed, device)
    try:
        yield
    finally:
        set_states(states, device)
