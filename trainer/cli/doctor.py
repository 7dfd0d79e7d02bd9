"""Check that averaging and training are right on this machine, and how fast an update is."""

import os
import platform
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from importlib import metadata
from typing import Any

from trainer import console
from trainer.errors import UserError, describe


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("python -m trainer doctor", description=__doc__)
    parser.add_argument(
        "--device", default="auto", help="cpu, mps, cuda or cuda:N; by default as for training"
    )
    options = parser.parse_args(arguments)

    from pydantic import TypeAdapter, ValidationError

    from trainer import doctor
    from trainer.config.values import Device
    from trainer.parallel.runtime import find_device

    try:
        device = find_device(TypeAdapter(Device).validate_python(options.device), "--device")
    except ValidationError:
        raise UserError(f"--device is {options.device}; use cpu, mps, cuda or cuda:N") from None
    console.say(f"{_machine(device)}\n")
    checks, rows = doctor.checks(device), []
    with console.ProgressBar(len(checks), unit="check") as bar:
        bar.leave = False
        for name, check in checks.items():
            rows.append([name, *_outcome(check)])
            bar.update()
    console.say(console.table(["check", "result", "measured"], rows, text_columns=2))
    if failed := sum(result == "FAILED" for _, result, _ in rows):
        sys.exit(f"\n{failed} of {len(rows)} checks failed; please put this page in a bug report")


def _outcome(check: Callable[[], str]) -> tuple[str, str]:
    from trainer.doctor import Failed, Slow

    try:
        return "ok", check()
    except Slow as slow:
        return "slow", str(slow)
    except Exception as error:  # the other checks may still tell why
        said = str(error) if isinstance(error, Failed) else describe(error)
        return "FAILED", " ".join(said.split())[:300]


def _machine(device: Any) -> str:
    import psutil
    import torch

    try:
        version = metadata.version("ema-trainer")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        backend = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        kind = f"{card.name}, {card.total_memory / 1e9:.0f} GB, {backend}"
    else:
        kind = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    host = f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB"
    software = (
        f"ema-trainer {version}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    return f"{software}\n{platform.platform()}, {host}\n{device} ({kind})"
