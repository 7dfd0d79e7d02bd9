"""Running the program, and reading what it leaves behind."""

import json
import logging
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import assert_same
from trainer.__main__ import main
from trainer.store import checkpoints, plots
from trainer.store.run import Run

ROOT = Path(__file__).resolve().parents[1]
SHORT = "train.steps=30 train.eval_every=10 train.log_every=4 checkpoint.every=10 train.device=cpu"
FAULTY = "task._target_=tests.faults.Faulty"


class Cli:
    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys
        self.draws_report = False  # report.png takes a quarter of a short run

    def __call__(self, line):
        """Returns what it printed."""
        return "".join(self._run(line))

    def json(self, line):
        """As in a pipe, which gets none of the warnings."""
        return json.loads(self._run(f"{line} --json").out)

    def _run(self, line):
        with self.monkeypatch.context() as patch:
            # Hydra sends the root logger to stdout, which must not outlast its command.
            patch.setattr(logging.root, "handlers", list(logging.root.handlers))
            patch.setattr(sys, "argv", ["trainer", *shlex.split(line)])
            patch.setattr(sys, "path", list(sys.path))
            if not re.search(r"hydra(\.mode|\.searchpath|=)|-cd|--config", line):
                # Hydra would compose everything once more, for a key that no built-in file sets.
                patch.setattr("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)
            if not self.draws_report:
                patch.setattr(plots, "draw_run", lambda *_: None)
            main()
        return self.capsys.readouterr()

    def train(self, folder, line=""):
        self.output = self(f"{SHORT} hydra.run.dir={folder} {line}")
        return Run(Path(folder))

    def fails(self, line):
        """Returns the message that it exited with."""
        with pytest.raises(SystemExit) as stop:
            self(line)
        self.output = "".join(self.capsys.readouterr())
        assert stop.value.code
        return str(stop.value.code)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def start(line, ranks=0, restarts=0, module="trainer", prefix=(), nodes="", **options):
    """A real process, or several under torchrun, on loopback. `nodes` are flags for torchrun."""
    launcher = []
    if ranks:
        launcher = (
            f"-m torch.distributed.run --nproc-per-node {ranks} --max-restarts {restarts}".split()
        )
        launcher += (nodes or f"--master-addr 127.0.0.1 --master-port {free_port()}").split()
    command = [*prefix, sys.executable, *launcher, "-m", module, *shlex.split(line)]
    options |= {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=280)
    finally:
        process.terminate()
    assert code is None or process.returncode == code, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def state(run):
    """The last checkpoint, less the lengths of the log files."""
    saved = checkpoints.load_shared(checkpoints.Checkpoints(run).latest(), {})
    return {name: part for name, part in saved.items() if name != "logs"}


def board(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0, "images": 0}).Reload()
    tags = events.Tags()
    scalars = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags["scalars"]}
    images = {
        t: [(e.step, e.encoded_image_string) for e in events.Images(t)] for t in tags["images"]
    }
    return scalars | images


def assert_same_run(first, second):
    assert_same(state(first), state(second))
    for name in ("metrics.jsonl", "summary.json"):
        assert (first.path / name).read_text() == (second.path / name).read_text()
    for name in json.loads((first.path / "summary.json").read_text())["metrics"]:
        assert board(first.path / name) == board(second.path / name) != {}
