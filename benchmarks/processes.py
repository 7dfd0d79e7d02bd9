"""Running a benchmark on several ranks, and reading a process's memory on Linux."""

import os
import re
import subprocess
import sys
from pathlib import Path


def on_ranks(count: int, module: str, *arguments: str, **environment: str) -> str:
    """Returns what the ranks have printed."""
    launch = f"torch.distributed.run --nproc-per-node {count} --standalone --local-addr 127.0.0.1"
    command = [sys.executable, "-m", *launch.split(), "-m", module, *arguments]
    settings = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run(command, env=settings, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def resident(field: str) -> int:
    """In bytes: `VmRSS` is the memory now, and `VmHWM` its peak."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def restart_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
