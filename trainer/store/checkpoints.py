"""Checkpoints, version 4: one format for one process, DDP and FSDP2. See docs/formats.md."""

import functools
import json
import shutil
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from ema.files import atomic_write
from trainer import console
from trainer.errors import UserError
from trainer.parallel import ranks
from trainer.store import pickles, writer
from trainer.store.metrics import figures
from trainer.store.run import Run
from trainer.torch_private import copy_module_versions, pytree

VERSION = 4
_MANIFEST, _PLACEHOLDER = "manifest.json", "dcp://"
_OF_THE_USERS_CODE = ("model", "optimizer", "lr_schedule", "phases", "ema")


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self.run, self.folder = run, run.path / "checkpoints"

    def save(self, shared: dict[str, Any], own: dict[str, Any], best: list[str], keep: int) -> None:
        """Written aside and then renamed, so that a crash leaves no half checkpoint.

        `best` names the files of best weights that belong to it.
        """
        progress, partial = shared["progress"], self.folder / ".partial"
        tensors, skeleton = _take_out_tensors(shared)
        manifest = {"version": VERSION, "step": progress["step"], "world_size": ranks.WORLD_SIZE}
        manifest["best"] = best
        try:
            ranks.on_main(lambda: _begin(partial, skeleton))
            ranks.on_all(lambda: save_file(own, partial / f"rank-{ranks.RANK}.pt"))
            with _quiet_dcp():
                writer.save(tensors, partial, **_among_ranks())
            names = ranks.on_main(lambda: sorted(file.name for file in partial.iterdir()))
            manifest["files"] = _checksums(partial, names, all_ranks=True)
            ranks.on_main(lambda: self._publish(partial, manifest, keep))
        except OSError:
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def latest(self, resuming: bool = False) -> Path | None:
        """The newest whole checkpoint.

        When `resuming`, every rank must call this: they share the checking, and rank 0 renames
        damaged checkpoints. Otherwise it only reads, and one rank may call it alone.
        """
        candidates = ranks.on_main(self._newest_first) if resuming else self._newest_first()
        for index, path in enumerate(candidates):
            if not (problem := damage(path, all_ranks=resuming)):
                if resuming:
                    ranks.on_main(functools.partial(_set_aside, candidates[:index]))
                return path
            if path == candidates[-1]:
                fix = "restore one, or delete its checkpoints folder to start over"
                raise UserError(f"no checkpoint of {self.run} is whole ({problem}); {fix}")
            older = candidates[index + 1].name
            console.warn(f"{path.name} is damaged ({problem}); falling back to {older}")
        return None

    def exist(self) -> bool:
        return bool(self._newest_first())

    def newest_task_state(self) -> dict[str, Any]:
        """Rank 0's, to look at only: it has stand-ins for the task's objects."""
        files = (path / "rank-0.pt" for path in self._newest_first() if not damage(path))
        state = next((pickles.load(file)["task"] for file in files), None)
        return state if isinstance(state, dict) else {}

    def newest_is_damaged(self) -> bool:
        """Every rank must call this."""
        return any(damage(path, all_ranks=True) for path in ranks.on_main(self._newest_first)[:1])

    def save_best(self, state: dict[str, Any], name: str) -> None:
        self.folder.mkdir(exist_ok=True)
        save_file(state, self.folder / name)

    def drop_bests(self, but: list[str]) -> None:
        """A resume may go back to any kept checkpoint, and needs the best weights of its time."""
        needed: set[str | None] = set(but)
        for path in self._newest_first():
            best = _manifest(path).get("best")
            needed.update(best if isinstance(best, list) else [best])  # one, before version 3
        for file in self.folder.glob("best-*.pt"):
            if file.name not in needed:
                file.unlink()

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), reverse=True)

    def _publish(self, partial: Path, manifest: dict[str, Any], keep: int) -> None:
        with atomic_write(partial / _MANIFEST) as file:
            file.write_text(json.dumps(manifest, indent=1))
        partial.rename(self.folder / f"step-{manifest['step']:010d}")
        for old in self._newest_first()[keep:]:
            shutil.rmtree(self.folder / ".old", ignore_errors=True)
            shutil.rmtree(old.rename(self.folder / ".old"))
        self.drop_bests(but=manifest["best"])


def load_shared(
    path: Path,
    parameters: Mapping[str, Tensor],
    without: Collection[str] = (),
    resuming: bool = False,
) -> dict[str, Any]:
    """A tensor that belongs to one of `parameters` is sharded and laid out like it.

    When `resuming`, every rank must call this. Otherwise one rank may call it alone.
    """
    file = path / "state.pt"
    saved = pickles.load_to_resume(file, _OF_THE_USERS_CODE) if resuming else pickles.load(file)
    if not resuming:
        pickles.refuse_objects(saved["model"], file)
    if _manifest(path)["version"] == 1:
        saved = _from_version_1(saved, Run(path.parents[1]))
    if _manifest(path)["version"] < 3:
        pairs = saved["progress"]["pending_metrics"]
        saved["progress"]["pending_metrics"] = [{"loss": a, "grad_norm": b} for a, b in pairs]
    skeleton = {name: part for name, part in saved.items() if name not in without}
    stored: Any = (reader := pickles.Reader(path)).read_metadata().state_dict_metadata

    def empty_for(key: str) -> Tensor:
        shape, dtype = stored[key].size, stored[key].properties.dtype
        for like in (parameters[part] for part in key.split("/") if part in parameters):
            if not is_lazy(like) and like.shape == shape:
                # Averages come through the host, where they may be meant to stay.
                stays = isinstance(like, DTensor) and not key.startswith(("ema/", "recorder/"))
                device = None if stays else "cpu"
                return torch.empty_like(like, dtype=dtype, device=device)
        return torch.empty(shape, dtype=dtype)

    tensors = {key: empty_for(key) for key in map(_key, pytree.tree_leaves(skeleton)) if key}
    with _quiet_dcp():
        readers = _among_ranks() if resuming else {"no_dist": True}
        dcp.load(tensors, storage_reader=reader, **readers)
    state = pytree.tree_map(lambda leaf: tensors.get(_key(leaf), leaf), skeleton)
    copy_module_versions(saved["model"], state["model"])
    return state


def load_own(path: Path) -> dict[str, Any]:
    """This rank's state. At another world size it is rank 0's, without its random states."""
    same = _manifest(path)["world_size"] == ranks.WORLD_SIZE
    own = pickles.load_to_resume(path / f"rank-{ranks.RANK if same else 0}.pt", ["task"])
    return own if same else {"task": own["task"]}


def save_file(content: Any, path: Path) -> None:
    # Through a file object, so that a full disk is an OSError and not an error about zip offsets.
    with atomic_write(path) as partial, partial.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            raise _os_error(error) or error from None


def _from_version_1(saved: dict[str, Any], run: Run) -> dict[str, Any]:
    progress = saved.pop("tally")
    progress["pending_metrics"] = progress.pop("unlogged")
    # It lacks the task's figures for its own step's row, so that row stays as it was logged.
    for row in run.rows():
        if (row["step"], row["split"]) == (progress["step"], "train"):
            progress["diagnostics"] = figures(row)
    # It does not list the buffers. Tell them from what was trained, by its state or its name.
    trained, state = saved["optimizer"]["state"], saved.get("ema", {"averages": {}, "aliases": {}})
    averaged = {name: name for average in state["averages"].values() for name in average}
    averaged |= {alias: name for alias, name in state["aliases"].items() if name in averaged}
    buffers = [n for n in saved["model"] if n not in trained and not n.endswith(("weight", "bias"))]
    return saved | {"progress": progress, "buffers": buffers, "averaged": averaged}


def _take_out_tensors(state: dict[str, Any]) -> tuple[dict[str, Tensor], Any]:
    """The tensors by path, and the rest with placeholders, so that loading needs no template."""
    tensors = {}

    def take(path: tuple[Any, ...], leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_quantized:
            return leaf
        key = "/".join(str(getattr(part, "key", part)) for part in path)
        tensors[key] = leaf.detach()
        return _PLACEHOLDER + key

    skeleton = pytree.tree_map_with_path(take, state)
    copy_module_versions(state["model"], skeleton["model"])
    return tensors, skeleton


def _among_ranks() -> dict[str, Any]:
    return {"process_group": ranks.patient_group} if ranks.WORLD_SIZE > 1 else {"no_dist": True}


def _key(leaf: Any) -> str:
    """The key that a placeholder stands for; empty for any other leaf."""
    is_placeholder = isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER)
    return leaf.removeprefix(_PLACEHOLDER) if is_placeholder else ""


@contextmanager
def _quiet_dcp() -> Iterator[None]:
    """Quiets torch about running in one process, and unwraps its errors."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            yield
        except dcp.CheckpointException as failure:
            error, _ = next(iter(failure.failures.values()))
            # Between ranks only the error's text survives, and writing is all that can fail.
            raise _os_error(error) or OSError(str(error)) from None


def _os_error(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def _begin(partial: Path, skeleton: Any) -> None:
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    save_file(skeleton, partial / "state.pt")


def _set_aside(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
        path.rename(aside)


def _checksums(folder: Path, names: list[str], all_ranks: bool) -> dict[str, int]:
    def of_files(own: list[str]) -> dict[str, int]:
        return {name: _checksum(folder / name) for name in own if (folder / name).is_file()}

    if not all_ranks:
        return of_files(names)
    parts = ranks.on_all(lambda: of_files(names[ranks.RANK :: ranks.WORLD_SIZE]))
    return {name: value for part in parts for name, value in part.items()}


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            value = zlib.crc32(chunk, value)
    return value


def _manifest(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((path / _MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def damage(path: Path, all_ranks: bool = False) -> str | None:
    """What is wrong with a checkpoint, if anything. `all_ranks` call this, and share the work."""
    manifest = _manifest(path)
    if manifest.get("version", VERSION) not in range(1, VERSION + 1):
        raise UserError(f"{path} has format version {manifest['version']}; upgrade ema-trainer")
    if not {"version", "files", "world_size"} <= manifest.keys():
        return f"{_MANIFEST} is unreadable"
    found = _checksums(path, list(manifest["files"]), all_ranks)
    bad = [name for name, value in manifest["files"].items() if found.get(name) != value]
    return f"{bad[0]} is missing or fails its checksum" if bad else None
