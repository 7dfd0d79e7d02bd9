"""The names of run and sweep folders, as the resolvers that conf/config.yaml uses."""

import os
import re
import secrets
import time
import unicodedata
from pathlib import Path

from omegaconf import OmegaConf

from trainer import ranks

# In the environment, which a launcher's workers inherit.
_LAUNCH = "EMA_TRAINER_LAUNCH"


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("launch", lambda: os.environ[_LAUNCH], replace=True)
    OmegaConf.register_new_resolver("slug", slug, replace=True)


def begin_launch() -> None:
    os.environ[_LAUNCH] = ranks.on_main(_launch_id)


def _launch_id() -> str:
    """Unique to this launch, but the same after torchrun restarts the ranks, which then resume."""
    fresh = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    # torchrun keeps <its folder>/attempt_N/<rank>/error.json for as long as it runs.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if not ranks.LAUNCHED or len(error_file.parents) < 4:
        return fresh
    note = error_file.parents[2] / "ema-trainer-launch"
    if not note.exists():
        note.write_text(fresh)
    return note.read_text()


def slug(overrides: str) -> str:
    """A short part of a folder's name that no value can turn into a path.

    >>> slug("ema=warmup,task.root=../../é"), slug("")
    ('ema=warmup_task.root=e', 'default')
    """
    plain = unicodedata.normalize("NFKD", str(overrides)).encode("ascii", "ignore").decode()
    kept = [
        part for part in plain.split(",") if not part.lstrip("+").startswith(("hydra", "sweep="))
    ]
    words = re.sub(r"[^\w.=-]+|\.{2,}", "_", "_".join(kept))
    return re.sub(r"_*=_*", "=", re.sub(r"_+", "_", words))[:80].strip("_.-") or "default"
