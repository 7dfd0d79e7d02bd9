"""A run's folder, version 5. docs/formats.md describes it."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from trainer import console
from trainer.config.paths import put_last
from trainer.config.schema import Config, parse
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.store.metrics import parse_row

VERSION = 5
SPLITS_FILE, SCORES_FILE = "splits.npz", "test_scores.npz"
OWN_NAMES = (
    *("metrics.jsonl", "checkpoints", "snapshots", "raw", "config.yaml", "summary.json"),
    *("run.json", "model.json", SPLITS_FILE, SCORES_FILE, "report.png"),
    *("posthoc", "posthoc.json", "posthoc.png"),
)
EVENTS = "events.out.tfevents."  # how TensorBoard wants its files' names to start


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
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
        padded = partial(re.sub, r"(?<![^/])\d+(?=_)", lambda job: job[0].zfill(9))  # 9 before 10
        files = sorted(folder.rglob("run.json"), key=lambda file: padded(file.as_posix()))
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
        if (version := origin.get("version")) not in range(1, VERSION + 1):
            raise UserError(f"{self} has format version {version}; upgrade ema-trainer")
        return origin

    @property
    def version(self) -> int:
        """The version that the run began with, which decides what its settings mean."""
        return self.read_json("run.json").get("version", VERSION)

    @property
    def older_format(self) -> bool:
        """Whether it began before runs split by content, and recorded their splits."""
        return self.version < 3

    @property
    def unchecked(self) -> bool:
        """Whether it began before chats, labels and models were checked."""
        return self.version < 4

    def launch_folder(self) -> Path:
        """Where its relative paths start, which is here if that folder is gone."""
        folder = Path(next(iter(self.origin()["folders"]), os.curdir))
        return (folder if folder.is_dir() else Path.cwd()).resolve()

    def record_id(self, weights: str) -> str:
        """A tracker's id for these weights, which survives a resume or a move of the folder."""
        own = self.read_json("run.json").get("id", str(self.path))  # version 1 has none
        return hashlib.sha256(f"{own}/{weights}".encode()).hexdigest()[:16]

    def config(self) -> Config:
        self.origin()
        try:
            return parse(yaml.safe_load((self.path / "config.yaml").read_bytes()))
        except yaml.YAMLError:
            raise UserError(f"{self}/config.yaml is damaged; restore it from a backup") from None
        except UserError as error:
            raise UserError(f"{self}/config.yaml: {error}") from None

    def summary(self) -> dict[str, Any]:
        """Empty before the run has begun. A damaged one is no loss: the checkpoint has it all."""
        try:
            return self.read_json("summary.json")
        except UserError:
            error = f"its summary.json is damaged; {self.command('resume')} writes it again"
            return {"status": "damaged", "error": error}

    def active_average(self) -> str | None:
        """The average that training read, if any. Older summaries do not say."""
        if "active" in (summary := self.summary()):
            return summary["active"]
        read = (settings := self.config().ema).strategy == "rollout" or settings.switch_every
        names = (row["weights"] for row in self.rows() if row["split"] == "ema")
        return next(names, None) if read else None

    def rows(self, note_damage: bool = False) -> list[dict[str, Any]]:
        """The whole lines of metrics.jsonl."""
        file = self.path / "metrics.jsonl"
        lines = file.read_bytes().splitlines() if file.exists() else []
        rows = {n: parse_row(line) for n, line in enumerate(lines, start=1) if line.strip()}
        if note_damage and (damaged := [number for number, row in rows.items() if row is None]):
            more = f", and so are {len(damaged) - 1} more" if damaged[1:] else ""
            console.warn(f"line {damaged[0]} of {self}/metrics.jsonl is cut, and is dropped{more}")
        return list(filter(None, rows.values()))

    def rewind_rows(self, step: int) -> None:
        """Keep only the rows from before this step."""
        kept = [row for row in self.rows(note_damage=True) if row["step"] < step]
        self._write("metrics.jsonl", "".join(f"{to_json(row)}\n" for row in kept))

    def read_json(self, name: str) -> dict[str, Any]:
        file = self.path / name
        with suppress(ValueError):
            if isinstance(content := json.loads(file.read_bytes()) if file.exists() else {}, dict):
                return content
        raise UserError(f"{file} is damaged; restore it from a backup")

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self._write(name, to_json(content, indent=2) + "\n")

    @contextmanager
    def as_launched(self) -> Iterator[None]:
        """Relative paths and the user's modules are found as they were when the run began."""
        put_last(*self.origin()["folders"])
        with chdir(self.launch_folder()):
            yield

    def save_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.plain(), sort_keys=False, allow_unicode=True)
        self._write("config.yaml", text)

    def save_model_card(self, facts: dict[str, Any], part: str, metadata: dict[str, Any]) -> None:
        """What an export needs to know of the task, so that it can do without the data."""
        card: dict[str, Any] = {"part": part, "metadata": metadata}
        with suppress(TypeError, ValueError):  # a user's facts may be any objects
            card["facts"] = json.loads(json.dumps(facts))
        self.write_json("model.json", card)

    def _write(self, name: str, text: str) -> None:
        from ema.files import atomic_write  # here, so that reading a run needs no torch

        with atomic_write(self.path / name) as file:
            file.write_text(text, encoding="utf-8")


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, which has null where a number is not finite."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)
