"""The names of run and sweep folders, as the resolvers that conf/config.yaml uses."""

import os
import re
import secrets
import time
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import ListConfig, OmegaConf

from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.store.run import Run

# In the environment, which a launcher's workers inherit.
LAUNCH, SWEPT = "EMA_TRAINER_LAUNCH", "EMA_TRAINER_SWEPT"
_LONGEST_VALUE = 24


def as_typed(overrides: ListConfig) -> list[str]:
    """A job's overrides without resolving them, which could reveal a secret."""
    unresolved: Any = OmegaConf.to_container(overrides)
    return unresolved


def job_folder(number: int, listed: ListConfig, full_name: str, sweep: str) -> str:
    """A job's number and the values that vary in its sweep, such as `3_lr=0.1_seed=2`."""
    overrides = as_typed(listed)
    swept = os.environ.get(SWEPT, "").split(",")
    ends = {key: key.rpartition(".")[2] for key in swept}
    names = {key: end if [*ends.values()].count(end) == 1 else key for key, end in ends.items()}
    values = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    parts = [slug(f"{names[k]}={_shortened(v)}") for k, v in values.items() if k in names]
    short = f"{number}_{'_'.join(parts)[:200]}"
    # A job with the same overrides keeps its folder, even if other keys were swept then.
    earlier = [file.parent for file in Path(sweep).glob(f"{number}_*/run.json")]
    for run in map(Run, earlier):
        with suppress(UserError):
            if all(o.startswith("sweep=") for o in {*run.origin()["overrides"]} ^ {*overrides}):
                return run.path.name
    return short if parts and Path(sweep, short) not in earlier else f"{number}_{slug(full_name)}"


def _shortened(value: str) -> str:
    """Paths differ at their ends, and a search draws numbers with more digits than matter."""
    if re.fullmatch(r"-?\d+\.\d{12,}(e-?\d+)?", value):
        return f"{float(value):.6g}"
    return value.replace(",", "_")[-_LONGEST_VALUE:]


def launch_id() -> str:
    """Unique to this launch, but the same after torchrun restarts the ranks, which then resume."""
    fresh = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}"
    # torchrun keeps <its folder>/attempt_N/<rank>/error.json for as long as it runs.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if not ranks.LAUNCHED or len(error_file.parents) < 4:
        return ranks.on_main(lambda: fresh)
    # Each node keeps a note, since rank 0 may come back on one that is new.
    note = error_file.parents[2] / "ema-trainer-launch"
    noted = ranks.on_all(lambda: note.read_text() if note.exists() else "")
    agreed = ranks.on_main(lambda: next(filter(None, noted), fresh))
    if ranks.LOCAL_RANK == 0:
        note.write_text(agreed)
    return agreed


def slug(overrides: str) -> str:
    """A short part of a folder's name that no value can turn into a path.

    >>> slug("ema=warmup,task.root=../../é"), slug("")
    ('ema=warmup_task.root=e', 'default')
    """
    plain = unicodedata.normalize("NFKD", str(overrides)).encode("ascii", "ignore").decode()
    kept = [part for part in plain.split(",") if not re.match(r"\+*(hydra|sweep=)", part)]
    words = re.sub(r"[^\w.=-]+|\.{2,}", "_", "_".join(kept))
    return re.sub(r"_*=_*", "=", re.sub(r"_+", "_", words))[:80].strip("_.-") or "default"


RESOLVERS: Any = {"launch": lambda: os.environ[LAUNCH], "slug": slug, "job_folder": job_folder}
