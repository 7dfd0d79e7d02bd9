"""When a run began, and with which code."""

import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib import metadata
from typing import Any

from trainer.store.run import Run

# Those that are imported under another name, or not at all.
_PACKAGES = ("ema-trainer", "hydra-core", "pillow", "scikit-learn")


def at_launch() -> dict[str, Any]:
    """The commit is that of the folder in which the run is started."""
    date = datetime.now().astimezone().isoformat(timespec="seconds")
    return {"date": date, "commit": _commit(), "packages": _versions()}


def add_packages(run: Run) -> None:
    """Call it once the task and the model are built, and have imported their libraries."""
    origin = run.origin()
    run.write_json("run.json", origin | {"packages": _versions() | origin["packages"]})


def _commit() -> str | None:
    """With "-dirty" if tracked files have changed since. None outside a repository."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.strip()
    return None


def _versions() -> dict[str, str]:
    imported = {name for name in list(sys.modules) if "." not in name and name[0] != "_"}
    names = sorted({*_PACKAGES, *imported} - sys.stdlib_module_names)
    found = {name: version for name in names if (version := _version(name))}
    return {"python": sys.version.split()[0], **found}


@cache
def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
