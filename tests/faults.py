"""A task that really causes faults, named by files in the working directory.

A file `kill-15` makes rank 0 die in batch 15, once; `term-15-1` signals rank 1 in that batch.
So a disturbed run and a clean one have the very same settings.
"""

import os
import resource
import signal
import time
from pathlib import Path

from tasks.classification import Classification

SIGNALS = {
    "kill": signal.SIGKILL,
    "term": signal.SIGTERM,
    "int": signal.SIGINT,
    "usr2": signal.SIGUSR2,
}


class Faulty(Classification):
    def setup(self, model, context):
        super().setup(model, context)
        if restarts := os.environ.get("TORCHELASTIC_RESTART_COUNT"):
            Path(f"restarts-{context.rank}").write_text(restarts)

    def loss(self, model, batch):
        self.signal(self.position)
        if self.asked("full", self.position):  # writes past this size now fail, as on a full disk
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (30_000, resource.getrlimit(resource.RLIMIT_FSIZE)[1])
            )
        if self.asked("stall", self.position):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(250)
        if self.asked("raise", self.position):
            raise RuntimeError("a bug in the task")
        if self.asked("missing", self.position):
            raise FileNotFoundError("a picture")
        poison = float("nan") if self.asked("nan", self.position) else 1
        loss = super().loss(model, (batch[0] * poison, batch[1]))
        if self.asked("gradient", self.position):
            loss.register_hook(lambda gradient: gradient * float("inf"))
        return loss

    def evaluate(self, model, split):
        self.evaluations = getattr(self, "evaluations", 0) + 1
        self.signal(f"eval{self.evaluations}")
        return super().evaluate(model, split)

    def signal(self, moment):
        for name, number in SIGNALS.items():
            if self.asked(name, moment):
                os.kill(os.getpid(), number)

    def asked(self, fault, moment):
        rank = self.context.rank
        file = Path(f"{fault}-{moment}-{rank}" if rank else f"{fault}-{moment}")
        if found := file.exists():
            file.unlink()
        return found


class Downloading(Faulty):
    def __init__(self, **settings):
        if not Path("downloaded").exists():
            time.sleep(15)
            Path("downloaded").touch()
        super().__init__(**settings)
