"""`torchrun -m tests.ema.sharded MODULE FOLDER [CHECK ...]`"""

import importlib
import logging
import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch.distributed as dist

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would be compiled
deepspeed.logger.setLevel(logging.ERROR)
deepspeed.init_distributed("gloo")

module, folder, *chosen = sys.argv[1:]
checks = vars(importlib.import_module(f"tests.ema.sharded.{module}"))
for name in chosen or [name for name in checks if name.startswith("check_")]:
    checks[name](Path(folder, name))
dist.barrier()
print("all checks ran")
