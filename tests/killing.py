"""Once imported, and while a file `kill` exists, rank 0 dies after any optimizer's 17th step."""

import os
import signal
from collections import Counter
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

steps = Counter()


def count(optimizer, *_):
    steps[optimizer] += 1
    if steps[optimizer] == 17 and os.environ.get("RANK", "0") == "0" and Path("kill").exists():
        Path("kill").unlink()
        os.kill(os.getpid(), signal.SIGKILL)


register_optimizer_step_post_hook(count)
