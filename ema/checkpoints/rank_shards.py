"""Reading and writing what torch's `HuggingFaceStorageWriter` leaves with `save_distributed`.

Each rank has its own safetensors files, whose metadata tells where each shard lies. There is no
index, and no record of a whole tensor's shape.
"""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from ema.checkpoints import names
from ema.checkpoints.base import LazyCheckpoint, Resized
from ema.checkpoints.lazy import Chunk, LazyTensor, OutputTensors
from ema.checkpoints.safetensors_file import SafetensorsFile
from ema.checkpoints.sharded import ShardedTensor, chunk_at


class _Shard(NamedTuple):
    chunk: Chunk
    tensor: LazyTensor


class RankShards(LazyCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._files = [SafetensorsFile(file) for file in rank_shards(path)]
        shards = defaultdict(list)
        for file in self._files:
            for name, shard in _shards(file).items():
                shards[name].append(shard)
        self.weights = {name: _whole(path, name, own) for name, own in shards.items()}
        others = sorted({*filter(Path.is_file, path.iterdir())} - {*rank_shards(path)})
        self.side_files = [file for file in others if not names.is_training_file(file)]

    @contextmanager
    def write_like(self, path: Path, resized: Resized) -> Iterator[OutputTensors]:
        self._refuse_other_shapes(resized)
        path.mkdir(parents=True, exist_ok=True)
        for side_file in self.side_files:
            shutil.copyfile(side_file, path / side_file.name)
        with ExitStack() as stack:
            for file in self._files:
                stack.enter_context(file.write_like(path / file.path.name, {}))
            yield RankShards(path).weights


def rank_shards(folder: Path) -> list[Path]:
    return sorted(folder.glob("shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors"))


def _shards(file: SafetensorsFile) -> dict[str, _Shard]:
    try:
        places = json.loads(file.metadata["DCP_SHARDING_INFO"])
        return {
            name: _Shard(chunk_at(places[name]["saved_offsets"], tensor.like.shape), tensor)
            for name, tensor in file.weights.items()
        }
    except (KeyError, TypeError, ValueError):
        problem = f"{file.path} does not tell where its shards lie"
        raise ValueError(f"{problem}; save it again with HuggingFaceStorageWriter") from None


def _whole(folder: Path, name: str, shards: list[_Shard]) -> LazyTensor:
    axes = zip(*(shard.chunk for shard in shards), strict=True)
    shape = [max(part.stop for part in parts) for parts in axes]
    like = torch.empty(shape, dtype=shards[0].tensor.like.dtype, device="meta")
    if sum(shard.tensor.like.numel() for shard in shards) < like.numel():
        raise ValueError(f"{folder} holds only a part of {name}; copy every rank's files into it")
    return ShardedTensor(folder, like, shards)
