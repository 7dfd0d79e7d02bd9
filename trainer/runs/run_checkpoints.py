"""A run's own checkpoints as sources for `average`. The library knows nothing of a run's folder."""

import glob
import json
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import ema
from ema.checkpoints import DistributedFolder, LazyCheckpoint, open_checkpoint
from trainer.errors import UserError
from trainer.store.run import Run


class RunCheckpoint(LazyCheckpoint):
    """The raw weights in one of a run's checkpoints."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        stored = DistributedFolder(path).stored
        model = {k.removeprefix("model/"): t for k, t in stored.items() if k.startswith("model/")}
        self.weights = ema.unwrapped_state_dict(model)
        try:
            self.step = json.loads((path / "manifest.json").read_bytes())["step"]
            entries = ema.unwrapped_state_dict(open_checkpoint(path / "state.pt").load()["model"])
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged; leave it out") from None
        if any(".lora_" in name for name in self.weights) and (run := run_of(path)):
            self.lora_config = _lora_config(run)
        if lacking := [name for name in entries if name not in self.weights]:
            self.notes.append(
                f"The run's checkpoints hold no tensor for {len(lacking)} entries, such as "
                f"{lacking[0]}, as for a frozen base. A file of the average lacks them too; "
                "a folder has them."
            )

    def write_like(self, path: Path, resized: object) -> NoReturn:
        raise UserError("a run's checkpoint is no use without its run; write a .safetensors file")


def read(path: Path) -> LazyCheckpoint:
    """The reader that the library is given."""
    return RunCheckpoint(path) if _is_ours(path) else open_checkpoint(path)


def runs_in(sources: list[str]) -> list[Run]:
    """The runs that the sources are or hold, in the order given. Empty if any is something else."""
    runs: dict[Path, Run] = {}
    for source in sources:
        path = Path(source).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
        found = [Run.find(match) for match in matches if match.is_dir()]
        if not any(found):
            return []
        runs |= {run.path: run for each in found for run in each}
    return list(runs.values())


def refuse_too_few(run: Run) -> None:
    if len([path for path in run.path.glob("checkpoints/step-*") if _is_ours(path)]) > 1:
        return
    fix = "train with a lower checkpoint.every and a higher checkpoint.keep"
    if (run.path / "snapshots").is_dir():
        fix = f"give {run}/snapshots, or run {run.command('posthoc')}"
    raise UserError(f"{run} has fewer than two checkpoints; {fix}")


def run_of(checkpoint: Path) -> Path | None:
    run = checkpoint.absolute().parent.parent
    return run if (run / "run.json").is_file() and _is_ours(checkpoint) else None


def refuse_damage(paths: list[Path]) -> None:
    """A run's checkpoints have checksums. Checking reads them whole, so pass only those in use."""
    for path in filter(run_of, paths):
        from trainer.store import checkpoints  # here, as it takes long to import

        if damage := checkpoints.damage(path):
            raise UserError(f"{path} is damaged ({damage}); leave it out")


@cache
def _lora_config(folder: Path) -> dict[str, Any]:
    """Of any builder but ours, only its model can tell how it scales its adapters."""
    config = Run(folder).config()
    if config.model.get("_target_") == "tasks.models.language.lora" and "alpha" in config.model:
        return {"lora_alpha": config.model["alpha"]}
    from trainer.runs import adapters  # here, as these take long to import
    from trainer.runs.weights import Weights

    return adapters.config_of(Weights(Run(folder), config).new_model())


def _is_ours(path: Path) -> bool:
    return all((path / name).is_file() for name in (".metadata", "manifest.json", "state.pt"))
