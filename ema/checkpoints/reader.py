"""Opening a path with the reader of its format. Every checkpoint is opened here."""

from pathlib import Path

from ema.checkpoints import json_files, names
from ema.checkpoints.base import LazyCheckpoint
from ema.checkpoints.deepspeed import DeepSpeedFolder
from ema.checkpoints.deepspeed_files import is_deepspeed, latest_tag, refuse_partition
from ema.checkpoints.distributed import DistributedFolder
from ema.checkpoints.folder import Folder, Shards
from ema.checkpoints.listing import holds_weights, list_folder
from ema.checkpoints.rank_shards import RankShards, rank_shards
from ema.checkpoints.safetensors_file import SafetensorsFile, is_safetensors
from ema.checkpoints.torch_file import TorchFile
from ema.checks import some


def open_checkpoint(path: Path) -> LazyCheckpoint:
    """A file, or a folder with all the models in it. None of a file's code is run."""
    if not path.is_dir():
        return open_part(path)
    if tag := _deepspeed_tag(path):
        return DeepSpeedFolder(tag, path)
    if _has_only_rank_shards(path):
        return RankShards(path)
    listing = list_folder(path)
    return Folder(path, listing, {label: open_part(part) for label, part in listing.parts.items()})


def open_part(path: Path) -> LazyCheckpoint:
    """One model's weights: a file, an index of shards, a distributed checkpoint or a tag."""
    if path.is_dir():
        if is_deepspeed(path):
            return DeepSpeedFolder(path)
        return RankShards(path) if rank_shards(path) else DistributedFolder(path)
    if not names.is_index(path):
        return _open_file(path)
    shards = json_files.shards(path)
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise ValueError(f"{path} names {some(missing)}, which the folder lacks")
    return Shards(path, [(_open_file(shard), listed) for shard, listed in shards.items()])


def main_part(folder: Path) -> Path:
    """The part that a folder stands for where only one model is wanted."""
    if tag := _deepspeed_tag(folder):
        return tag
    if _has_only_rank_shards(folder):
        return folder
    listing = list_folder(folder)
    if len(listing.main) == 1:
        return listing.parts[listing.main[0]]
    if not listing.parts:
        contents = some(sorted(path.name for path in folder.iterdir()), most=10) or "nothing"
        problem = f"{folder} holds no weights, but {contents}"
        raise ValueError(f"{problem}; name the file or the folder that holds them")
    models = (listing.parts[label].relative_to(folder) for label in listing.main or listing.parts)
    raise ValueError(f"{folder} holds several models ({some(models)}); name one of them")


def _deepspeed_tag(folder: Path) -> Path | None:
    """The folder itself if it is a tag, or its latest tag if it has no other weights."""
    if is_deepspeed(folder):
        return folder
    others = (path for path in folder.iterdir() if not is_deepspeed(path))
    return tag if (tag := latest_tag(folder)) and not any(map(holds_weights, others)) else None


def _has_only_rank_shards(folder: Path) -> bool:
    shards = set(rank_shards(folder))
    return bool(shards) and not any(map(holds_weights, {*folder.iterdir()} - shards))


def _open_file(path: Path) -> LazyCheckpoint:
    refuse_partition(path)
    return SafetensorsFile(path) if is_safetensors(path) else TorchFile(path)
