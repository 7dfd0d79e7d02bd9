"""Where a command may write: over a user's file only with --force, and never over a run's."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trainer.config.values import texts
from trainer.errors import UserError
from trainer.store.run import OWN_NAMES, Run

FILES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
"""The endings that make the average of a run a file, and not its library's folder."""

_CONFIGS = ("config.json", "adapter_config.json", "model_index.json")
_WEIGHTS = ("*.safetensors", "*.bin", "*/diffusion_pytorch_model*")
_SHARDS = ("model-*-of-*.safetensors", "pytorch_model*.bin*")
MODEL_FILES = (*_CONFIGS, "model.safetensors*", "adapter_model.*", *_SHARDS)
"""Patterns of the files that a library loads a model from."""


def check(typed: Path, flag: str, runs: Iterable[Run], replace: bool | None) -> None:
    """`runs` are those that the command reads. `replace` is its --force, or None if it has none."""
    path = typed.expanduser()
    in_use = path.is_file() or (path.is_dir() and any(path.iterdir()))
    if need := _why_needed(path, list(runs), in_use):
        raise UserError(f"{flag} is {typed}, {need}; choose another name")
    if in_use and not replace:
        other = "remove it" if replace is None else "add --force"
        raise UserError(f"{flag} is {typed}, which exists; choose another name, or {other}")
    if in_use and path.is_dir() and not (_holds(path, _CONFIGS) and _holds(path, _WEIGHTS)):
        raise UserError(f"{flag} is {typed}, a folder of other files; choose another name")


def _holds(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _why_needed(path: Path, runs: list[Run], in_use: bool) -> str | None:
    """The end of a sentence, if a run or the working directory would suffer from a write there."""
    places = {path.resolve(), path.parent.resolve() / path.name}  # a link, and what it points to
    for place in places:
        for part in (place, *place.parents):
            if part.name in OWN_NAMES and (part.parent / "run.json").is_file():
                return f"among the own files of the run {Run(part.parent)}"
    if in_use and path.is_dir():
        if inside := Run.find(path):
            return f"which holds the run {inside[0]}"
        if Path.cwd().is_relative_to(path.resolve()):
            return "which holds the working directory"
    if in_use:
        runs = [*runs, *_neighbours(runs)]
    for run in runs:
        for key, needed in _named_paths(run):
            # Even a new file in a model's folder may be loaded in place of its weights.
            is_model = key.startswith("model.") or key == "task.tokenizer"
            within = (in_use or is_model) and any(each.is_relative_to(needed) for each in places)
            if within or any(needed.is_relative_to(each) for each in places):
                return f"which the run {run} needs as its {key}"
    return None


def _neighbours(runs: list[Run]) -> Iterator[Run]:
    """Other runs may share a base or data, and no list of all runs exists."""
    yield from Run.find(Path("outputs"))
    for folder in {run.path.parent for run in runs}:
        yield from (Run(file.parent) for file in folder.glob("*/run.json"))


def _named_paths(run: Run) -> Iterator[tuple[str, Path]]:
    with suppress(UserError):  # a damaged run needs nothing
        config, launched = run.config(), run.launch_folder()
        for key, text in texts({"model": config.model, "task": config.task}):
            with suppress(OSError, RuntimeError, ValueError):  # it is no path
                path = (launched / Path(text.removeprefix("local-dir:")).expanduser()).resolve()
                # A folder that gets the name of a model on the Hub would take its place.
                if (path.exists() and path != launched) or key == "task.tokenizer":
                    yield key, path
