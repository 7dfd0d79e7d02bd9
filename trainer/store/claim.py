"""Who may write a run's folder: one process at a time, and only with the run's own settings."""

import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from filelock import FileLock, Timeout

from trainer.config.schema import Config, flatten
from trainer.config.secrets import checksums, concealed, is_secret_key
from trainer.errors import UserError, describe
from trainer.parallel import ranks
from trainer.store import provenance
from trainer.store.run import EVENTS, OWN_NAMES, SPLITS_FILE, VERSION, Run

# These change how a run is carried out, and not what it is.
FREE_KEYS = (
    *("checkpoint.every", "checkpoint.keep", "task.workers", "task.root", "ema.device"),
    *("train.device", "train.parallel", "train.compile", "train.max_skips", "ema.swap_in_place"),
    *("loggers", "checkpoint.best_of_each", "train.blocks", "train.activation_checkpointing"),
    *("train.tf32", "train.deterministic", "train.timeout", "train.build_on_meta"),
)

Origin = dict[str, Any] | None


@contextmanager
def claimed(run: Run, config: Config, origin: Origin, keep: bool) -> Iterator[bool]:
    """Hold the folder against other writers. Yields whether this very run has finished.

    A failure goes into the summary. Unless `keep` is set, nothing stays of a new run whose settings
    turn out to be wrong.
    """
    with ExitStack() as held:
        finished = ranks.on_main(lambda: _claim(run, held, config, origin))
        try:
            yield finished
        except Exception as error:
            refused = isinstance(error, UserError | OSError) and origin is not None and not keep
            with suppress(OSError):
                if ranks.IS_MAIN and refused and not _started(run):
                    _clear(run, ".lock", "run.json", "config.yaml")
                elif ranks.IS_MAIN and (summary := run.summary()).get("status") != "finished":
                    failure = {"status": "failed", "error": describe(error)}
                    run.write_json("summary.json", summary | failure)
            raise


def _claim(run: Run, held: ExitStack, config: Config, origin: Origin) -> bool:
    try:
        # The wait outlasts the loader workers of a killed run, which inherit its lock.
        held.enter_context(FileLock(run.path / ".lock", timeout=6))
    except Timeout:
        fix = "stop it, or use another folder"
        raise UserError(f"another process is writing {run}; {fix}") from None
    taken = [name for name in OWN_NAMES if (run.path / name).exists()]
    if taken and not {"version", "overrides"} <= run.read_json("run.json").keys():
        raise UserError(f"{run} is no run but holds {taken[0]}; use another folder")
    if origin is not None and not _started(run):
        identity: dict[str, Any] = {"version": VERSION, "id": secrets.token_hex(8)}
        identity["environment"] = checksums(config.plain(), identity["id"])
        run.write_json("run.json", {**identity, **origin, **provenance.at_launch()})
        run.save_config(config)
        _clear(run)
        return False
    before, finished = run.config(), run.summary().get("status") == "finished"
    _refuse_changes(run, before, config, resuming=origin is None)
    if finished and origin is not None and config.train.steps != before.train.steps:
        raise UserError(
            f"{run} has finished with train.steps={before.train.steps}; use another folder, "
            f"or: {run.command('resume')} train.steps={config.train.steps}"
        )
    ends = {(settings.train.steps, settings.train.patience) for settings in (before, config)}
    return finished and len(ends) == 1


def _started(run: Run) -> bool:
    """Whether anything was logged or saved."""
    saved = any((run.path / name).exists() for name in ("checkpoints", "snapshots"))
    return saved or any(file.stat().st_size for file in run.path.glob("metrics.jsonl"))


def _clear(run: Run, *more: str) -> None:
    """Remove what a run that never started has written."""
    for name in ("summary.json", "metrics.jsonl", "model.json", SPLITS_FILE, *more):
        (run.path / name).unlink(missing_ok=True)
    for events in list(run.path.glob(f"*/{EVENTS}*.ema-trainer")):
        events.unlink()
        with suppress(OSError):
            events.parent.rmdir()


def _refuse_changes(run: Run, before: Config, after: Config, resuming: bool) -> None:
    old, new = flatten(concealed(before.plain())), flatten(after.plain())
    # Only `resume` may point to data that has moved; a new command means other data.
    free = {*FREE_KEYS} - ({"task.root"} if not resuming else set())
    free.add("train.epochs")  # it counts through train.steps
    if after.train.steps > before.train.steps:
        free.add("train.steps")
    if resuming and (after.train.patience or math.inf) > (before.train.patience or math.inf):
        free.add("train.patience")
    if resuming and before.model["_target_"].startswith("tasks.models.language."):
        free |= {"model.name", "task.tokenizer"}  # a checkpoint knows its base and its tokens
    changes = [
        f"{key} from {old.get(key)} to {new.get(key)}"
        for key in old | new
        if key not in free and not is_secret_key(key) and old.get(key) != new.get(key)
    ]
    if changes:
        fix = "keep the setting, or start a new run" if resuming else "use another folder"
        raise UserError(f"this would change {', '.join(changes[:4])} in the run {run}; {fix}")
