"""A checkpoint that is a folder: files of weights at any depth, and the files beside them."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from ema.checkpoints import archives, distributed, files, names, safetensors_file, signs, torch_file
from ema.checkpoints.huggingface import ADAPTER_SCALE
from ema.checkpoints.lazy import Room, Saved
from ema.checks import some

_MAIN = ("model", "diffusion_pytorch_model", "adapter_model")
_SETTINGS = "training_args.bin"  # a pickle of transformers, which holds no weights
_NOT_OF_THE_MODEL = re.compile(r"\..*|checkpoint-\d+|runs|wandb")


def read(path: Path) -> Saved:
    """Any checkpoint: a file or a folder."""
    if path.is_dir():
        return distributed.read(path) if distributed.is_ours(path) else _folder(path)
    return safetensors_file.read(path) if files.is_safetensors(path) else torch_file.read(path)


def holds_weights(path: Path) -> bool:
    """As far as the names tell."""
    if path.name.startswith("."):
        return False
    if path.is_dir():
        return any(map(holds_weights, _contents(path))) or _is_distributed(path)
    return (
        path.suffix in names.SUFFIXES
        and path.name != _SETTINGS
        and not names.is_training_file(path)
    )


def _folder(folder: Path) -> Saved:
    parts, beside, notes = _sorted_out(folder)
    if not parts:
        raise ValueError(f"{folder} holds no weights; name the checkpoints, or their folder")
    trained = [label for label in parts if not signs.names_an_average(label)] or list(parts)
    main = next((label for label in trained if label in _MAIN or not trained[1:]), None)
    prefixed: list[tuple[str, Saved]] = []
    saved = Saved(folder, {}, partial(_like, folder, beside, prefixed), notes=notes)
    for label, pieces in parts.items():
        prefix = "" if label == main else re.sub(f"/({'|'.join(_MAIN)})$", "", label) + "/"
        for piece in pieces:
            prefixed.append((prefix, piece))
            saved.tensors |= {prefix + name: tensor for name, tensor in piece.tensors.items()}
            extras = piece.extras if label in trained else piece.tensors
            saved.extras |= {prefix + name for name in extras}
            saved.notes += piece.notes
            if saved.step is None:
                saved.step, saved.epoch = piece.step, piece.epoch
    if (state := folder / "trainer_state.json").is_file():
        saved.step = names.step_in(_json(state))
    if (adapter := folder / "adapter_config.json").is_file():
        config = _json(adapter)
        saved.settings = {name: config.get(name) or None for name in ADAPTER_SCALE}
    if kept := [label for label in parts if label not in trained]:
        saved.notes.append(f"{some(kept)} holds an average already, and was averaged on its own.")
    return saved


def _sorted_out(folder: Path) -> tuple[dict[str, list[Saved]], list[Path], list[str]]:
    """The weights by part of the model, the files to copy, and notes on the others."""
    paths = list(_walk(folder))
    indexes = {path: _shards(path) for path in paths if re.search(r"\.index\..*json$", path.name)}
    shards = {shard for listed in indexes.values() for shard in listed}
    by_label, beside, left_out, unread = defaultdict(list), [], [], []
    training = [path.name for path in sorted(folder.iterdir()) if names.is_training_file(path)]
    for path in (path for path in paths if path not in shards):
        if names.is_other_format(path):  # a copy would pass the last weights off as the average
            left_out.append(path.name)
        elif path.suffix == ".pkl" and not archives.is_plain(path):  # such as a tokenizer
            beside.append(path)
            unread.append(path.name)
        elif path in indexes or path.is_dir() or holds_weights(path):
            # The same weights have the same label, whether they are .bin, .safetensors or sharded.
            name = re.sub(r"\.(safetensors|bin|index|json)\b|^pytorch_", "", path.name)
            by_label[
                "model" if path == folder else path.with_name(name).relative_to(folder).as_posix()
            ].append(path)
        else:
            beside.append(path)
    parts = {}
    for label, copies in by_label.items():
        path, *others = sorted(
            copies, key=lambda path: (".safetensors" not in path.name, path.name)
        )
        left_out += [other.name for other in others]
        if path in indexes:
            beside.append(path)
            parts[label] = [_shard(shard, listed, path) for shard, listed in indexes[path].items()]
        elif (piece := distributed.read(path) if path.is_dir() else read(path)).tensors:
            parts[label] = [piece]
        elif piece.is_optimizer:
            training.append(path.name)
        else:
            beside.append(path)
    said = {
        "Left out, as training state": training,
        "Left out, as other copies of the weights": left_out,
        "Not read, and copied from the last checkpoint": unread,
    }
    return parts, beside, [f"{what}: {some(found, 8)}." for what, found in said.items() if found]


def _walk(folder: Path) -> Iterator[Path]:
    """Its files at any depth, with a distributed checkpoint as one."""
    if _is_distributed(folder):
        yield folder
    for path in _contents(folder):
        if path.is_dir():
            yield from _walk(path)
        elif path.suffix != ".distcp":
            yield path


def _contents(folder: Path) -> list[Path]:
    wanted = (path for path in sorted(folder.iterdir()) if not names.is_training_file(path))
    return [path for path in wanted if not _NOT_OF_THE_MODEL.fullmatch(path.name)]


def _is_distributed(folder: Path) -> bool:
    return (folder / names.DISTRIBUTED).is_file()


def _shard(path: Path, listed: list[str], index: Path) -> Saved:
    shard = read(path)
    if missing := [name for name in listed if name not in shard.tensors]:
        raise ValueError(f"{path} lacks {some(missing)}, which {index.name} puts there")
    return shard


def _shards(index: Path) -> dict[Path, list[str]]:
    with files.naming(index.parent):
        return files.shards(index)


def _json(path: Path) -> dict[str, object]:
    with files.naming(path.parent):
        return files.read_json(path)


@contextmanager
def _like(
    source: Path, beside: list[Path], pieces: list[tuple[str, Saved]], folder: Path
) -> Iterator[Room]:
    def place_of(path: Path) -> Path:
        (target := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        return target

    for path in beside:
        shutil.copyfile(path, place_of(path))
    with ExitStack() as stack:
        yield {
            prefix + name: tensor
            for prefix, piece in pieces
            for name, tensor in stack.enter_context(piece.lay_out(place_of(piece.path))).items()
        }
