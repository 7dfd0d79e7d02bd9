import gc
import os
import signal
import socket

# Tests run side by side, and bit-equality across processes needs one thread count.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n.startswith("lo"))

import pytest
import torch

from tests.cli import Cli
from tests.helpers import save_tiny_lm

collect_ignore = ["killing.py"]  # importing it hooks every optimizer
collect_ignore_glob = ["ema/sharded/[vz]*.py"]  # these need DeepSpeed, and patch Accelerate

torch.set_num_threads(1)
gc.set_threshold(20_000)  # composing a config alone would start hundreds of collections
# A shell starts its background jobs with Ctrl-C ignored, and many tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """Otherwise each full collection walks the million objects of the imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The command line, run in this process from an empty folder."""
    monkeypatch.chdir(tmp_path)
    return Cli(monkeypatch, capsys)


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("model"))
