"""A run's folder, version 1. docs/formats.md describes it."""

import json
import math
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from trainer import ranks
from trainer.config.paths import put_last
from trainer.config.schema import Config, flatten, parse
from trainer.errors import UserError

VERSION = 1
# These change how a run is carried out, and not what it is.
FREE_KEYS = (
    *("checkpoint.every", "checkpoint.keep", "task.workers", "task.root", "ema.device"),
    *("train.device", "train.parallel", "train.compile", "train.max_skips"),
)
_OWN_FILES = ("run.json", "config.yaml", "summary.json", ".lock")
_RESULTS = ("metrics.jsonl", "checkpoints", "snapshots", "raw")
_PACKAGES = ("ema-trainer", "torch", "torchvision", "hydra-core", "numpy", "scikit-learn")


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self._created = False
        self._seen_from = Path.cwd()

    def __str__(self) -> str:
        here = self._seen_from
        return str(self.path.relative_to(here) if self.path.is_relative_to(here) else self.path)

    def command(self, name: str) -> str:
        count = ranks.WORLD_SIZE if name == "resume" else 1
        program = "python" if count == 1 else f"torchrun --nproc-per-node {count}"
        return f"{program} -m trainer {name} {shlex.quote(str(self))}"

    @classmethod
    def find(cls, folder: Path) -> list["Run"]:
        """The runs in and under a folder."""
        files = sorted(folder.rglob("run.json"))
        return [cls(file.parent) for file in files if (file.parent / "config.yaml").exists()]

    @classmethod
    def open(cls, path: str) -> "Run":
        if ((folder := Path(path).expanduser()) / "run.json").exists():
            return cls(folder)
        runs = cls.find(folder)
        inside = f", such as {runs[0]}" if runs else ", which holds run.json"
        raise UserError(f"{path} is no run; give a run's folder{inside}")

    def origin(self) -> dict[str, Any]:
        origin = self.read_json("run.json")
        if origin.get("version") != VERSION:
            raise UserError(
                f"{self} has format version {origin.get('version')}; upgrade ema-trainer"
            )
        return origin

    def config(self) -> Config:
        self.origin()
        try:
            return parse(yaml.safe_load((self.path / "config.yaml").read_bytes()))
        except yaml.YAMLError:
            raise UserError(f"{self}/config.yaml is damaged; restore it from a backup") from None

    def summary(self) -> dict[str, Any]:
        return self.read_json("summary.json")

    def rows(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, less a last one that is still being written."""
        file = self.path / "metrics.jsonl"
        lines = file.read_text(encoding="utf-8").split("\n")[:-1] if file.exists() else []
        try:
            return [_from_json(json.loads(line)) for line in lines]
        except ValueError:
            raise UserError(f"{file} has a damaged line; delete that line") from None

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            return json.loads(file.read_bytes()) if file.exists() else {}
        except ValueError:
            raise UserError(f"{file} is damaged; restore it from a backup") from None

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, to_json(content, indent=2) + "\n")

    def record_failure(self, error: str) -> None:
        if (summary := self.summary()).get("status") != "finished":
            self.write_json("summary.json", summary | {"status": "failed", "error": error})

    def discard_if_unstarted(self) -> None:
        """Leave nothing behind of a run whose settings were refused."""
        if self._created and not self._started():
            for name in _OWN_FILES:
                (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            self.path.rmdir()

    @contextmanager
    def claimed(self, config: Config, origin: dict[str, Any] | None) -> Iterator[bool]:
        """Hold the folder against other writers. Yields whether this very run has finished."""
        with ExitStack() as held:
            yield ranks.on_main(lambda: self._claim(held, config, origin))

    @contextmanager
    def as_launched(self) -> Iterator[None]:
        """Relative paths and the user's modules are found as they were when the run began."""
        put_last(*(folders := self.origin()["folders"]))
        with chdir(folders[0] if Path(folders[0]).is_dir() else os.curdir):
            yield

    def save_config(self, config: Config) -> None:
        self._write(
            "config.yaml", yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True)
        )

    def _claim(self, held: ExitStack, config: Config, origin: dict[str, Any] | None) -> bool:
        from filelock import FileLock, Timeout

        try:
            # The wait outlasts the loader workers of a killed run, which inherit its lock.
            held.enter_context(FileLock(self.path / ".lock", timeout=6))
        except Timeout:
            raise UserError(
                f"another process is writing {self}; stop it, or use another folder"
            ) from None
        ours = (self.path / "run.json").exists()
        if not ours and (
            taken := [n for n in (*_RESULTS, *_OWN_FILES[1:3]) if (self.path / n).exists()]
        ):
            raise UserError(f"{self} is no run but holds {taken[0]}; use another folder")
        if origin is not None and not self._started():
            self._created = True
            self.write_json("run.json", {"version": VERSION, **origin, "packages": _versions()})
            self.save_config(config)
            (self.path / "summary.json").unlink(missing_ok=True)
            return False
        before, finished = self.config(), self.summary().get("status") == "finished"
        self._refuse_changes(before, config, resuming=origin is None)
        if finished and origin is not None and config.train.steps != before.train.steps:
            raise UserError(
                f"{self} has finished with train.steps={before.train.steps}; use another folder, "
                f"or: {self.command('resume')} train.steps={config.train.steps}"
            )
        return finished and config.train.steps == before.train.steps

    def _started(self) -> bool:
        return any((self.path / name).exists() for name in _RESULTS)

    def _refuse_changes(self, before: Config, after: Config, resuming: bool) -> None:
        old, new = flatten(before.plain()), flatten(after.plain())
        # Only `resume` may point to data that has moved; a new command means other data.
        free = {*FREE_KEYS} - ({"task.root"} if not resuming else set())
        if after.train.steps > before.train.steps:
            free.add("train.steps")
        changes = [
            f"{key} from {old.get(key)} to {new.get(key)}"
            for key in old | new
            if key not in free and old.get(key) != new.get(key)
        ]
        if changes:
            fix = "keep the setting, or start a new run" if resuming else "use another folder"
            raise UserError(f"this would change {', '.join(changes[:4])} in the run {self}; {fix}")

    def _write(self, name: str, text: str) -> None:
        partial = self.path / f".{name}.partial"
        try:
            with partial.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, which has null where a number is not finite."""

    def strict(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: strict(item) for key, item in value.items()}
        if isinstance(value, list):
            return [strict(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(strict(content), indent=indent)


def _from_json(row: dict[str, Any]) -> dict[str, Any]:
    return {key: math.nan if value is None else value for key, value in row.items()}


def _versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
