"""Reading and writing a folder of `torch.distributed.checkpoint`.

Each rank saves its shard of a tensor as a `torch.save` archive, or all of them as safetensors, and
`.metadata` tells where. torch's own reader unpickles that without limits, and loads whole shards.
"""

import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from pathlib import Path
from typing import IO, Any

import torch

from ema import unpickling
from ema.checkpoints import archives, json_files, names, safetensors_file, signs
from ema.checkpoints.base import LazyCheckpoint, Resized
from ema.checkpoints.errors import cut_short, refusing_damage
from ema.checkpoints.lazy import Chunk, FileTensor, LazyTensor, OutputTensors, meta_like, shape_of
from ema.checkpoints.sharded import ShardedTensor, chunk_at

_DATA = "__0_0.distcp"


class DistributedFolder(LazyCheckpoint):
    """`stored` has every tensor under its key in the folder, the optimizer's too."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        metadata = _metadata(path)
        self.stored = _tensors(path, metadata)
        self._paths = paths = _paths_without_training_state(metadata, self.stored)
        kept = [key for key in self.stored if key in paths]
        model = [key for key in kept if not _is_extra(paths[key])]
        self._names = {key: key for key in kept}
        parents = {paths[key][:-1] for key in model if self.stored[key].like.dim()}
        if len(parents) == 1:  # they are one state dict, so they get its names
            model = [key for key in model if paths[key][:-1] in parents]
            self._names |= {key: str(paths[key][-1]) for key in model}
        self.weights = {self._names[key]: self.stored[key] for key in model}
        self.extras = {key: self.stored[key] for key in sorted({*kept} - {*model})}
        counts = {keys[-1]: key for key, keys in paths.items() if keys[-1] in names.STEP_KEYS}
        self.step = names.step_in({n: self._count(metadata, key) for n, key in counts.items()})

    def _count(self, metadata: Any, key: str) -> Any:
        if key not in self.stored:
            return _value(self.path, metadata, key)
        return self.stored[key].load() if self.stored[key].like.numel() == 1 else None

    def load(self) -> Any:
        """The weights under `state_dict`, and any average as it was saved, also in an optimizer."""
        metadata = _metadata(self.path)
        content: dict[Any, Any] = {}
        for key, path in _paths(metadata).items():
            if _is_extra(path):
                inner = reduce(lambda outer, part: outer.setdefault(part, {}), path[:-1], content)
                tensor = self.stored.get(key)
                inner[path[-1]] = tensor.load() if tensor else _setting(self.path, metadata, key)
        return _with_lists(content) | {"state_dict": super().load(), "global_step": self.step}

    @contextmanager
    def write_like(self, path: Path, resized: Resized) -> Iterator[OutputTensors]:
        """Copies the shards that are kept into one file, where they are then overwritten."""
        self._refuse_other_shapes(resized)
        metadata, places = _metadata(self.path), {}
        path.mkdir(parents=True, exist_ok=True)
        with (path / _DATA).open("wb") as file:
            for index, place in metadata.storage_data.items():
                if index.fqn in self._paths:
                    start = file.tell()
                    _copy(self.path, metadata, index, place, file)
                    length = file.tell() - start
                    places[index] = replace(place, relative_path=_DATA, offset=start, length=length)
        metadata.storage_data, metadata.storage_meta = places, None
        for table in (metadata.state_dict_metadata, metadata.planner_data or {}):
            for key in table.keys() - self._paths.keys():
                del table[key]
        (path / names.DISTRIBUTED).write_bytes(pickle.dumps(metadata))
        yield {self._names[key]: tensor for key, tensor in _tensors(path, metadata).items()}
        for index, place in places.items():
            if index.fqn in self._names:
                with _archive(path, place, "rb+") as archive:
                    archives.update_checksums(archive)


@dataclass(frozen=True, eq=False)
class _Shard:
    folder: Path
    place: Any
    """torch's record of its file, offset and length."""
    chunk: Chunk
    key: str
    read_header: Callable[[Path, int], Any]

    @cached_property
    def tensor(self) -> LazyTensor:
        file = self.folder / self.place.relative_path
        if _is_safetensors(self.folder, self.place):
            tensor = self.read_header(file, self.place.offset)[0].get(self.key)
            if tensor is None or list(tensor.like.shape) != shape_of(self.chunk):
                raise ValueError(cut_short(file))
            return tensor
        with _archive(self.folder, self.place) as archive, refusing_damage(file):
            byte_order = archives.byte_order(archive)
        if byte_order != sys.byteorder:
            raise ValueError(
                f"{file} is {byte_order}-endian; make one file of it with `python -m "
                f"torch.distributed.checkpoint.format_utils dcp_to_torch {self.folder} OUT.pt`"
            )
        like = _load(self.folder, self.place, "meta")
        with _archive(self.folder, self.place) as archive:
            offset = self.place.offset + archives.first_storage(archive)
        offset += like.storage_offset() * like.element_size()
        return FileTensor(file, meta_like(like), offset)


def is_distributed(folder: Path) -> bool:
    return (folder / names.DISTRIBUTED).is_file()


def _paths(metadata: Any) -> dict[str, tuple[Any, ...]]:
    """For each entry, the keys that led to it in the nested state dict that was saved."""
    nested, paths = metadata.planner_data or {}, {}
    for key in [*nested, *metadata.state_dict_metadata]:  # only the first keeps the order
        if key in metadata.state_dict_metadata:
            path = tuple(nested.get(key, (key,)))
            # A program may have flattened the dict itself, to keys such as "model/0.weight".
            paths[key] = path if len(path) > 1 else tuple(key.split("/"))
    return paths


def _with_lists(content: Any) -> Any:
    """A list was saved with its positions as keys."""
    if not isinstance(content, dict):
        return content
    items = {key: _with_lists(value) for key, value in content.items()}
    return list(items.values()) if items and list(items) == list(range(len(items))) else items


def _paths_without_training_state(
    metadata: Any, tensors: dict[str, LazyTensor]
) -> dict[str, tuple[Any, ...]]:
    paths = _paths(metadata)
    optimizers = {p[: p.index("param_groups")] for p in paths.values() if "param_groups" in p[1:]}
    return {
        key: path
        for key, path in paths.items()
        if not any(map(names.is_training_key, path[:-1]))
        and not any(path[: len(prefix)] == prefix for prefix in optimizers)
        and (key in tensors or not names.is_training_key(path[-1]))
    }


def _is_extra(path: tuple[Any, ...]) -> bool:
    return path[0] == "train_state" or any(map(signs.names_an_average, path[:-1]))


def _metadata(folder: Path) -> Any:
    path = folder / names.DISTRIBUTED
    with refusing_damage(path):
        metadata = unpickling.load_metadata(path)
        places = list(metadata.storage_data.values())
    size = cache(lambda name: json_files.named_by(path, name).stat().st_size)
    for place in places:
        if place.transform_descriptors:
            raise ValueError(f"{folder} is compressed; save it again without extensions")
        if place.offset + place.length > size(place.relative_path):
            raise ValueError(cut_short(folder / place.relative_path))
    return metadata


def _tensors(folder: Path, metadata: Any) -> dict[str, LazyTensor]:
    places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
    tensors: dict[str, LazyTensor] = {}
    read_header = cache(safetensors_file.read_header)  # one header serves all of a rank's shards
    for key, entry in metadata.state_dict_metadata.items():
        if not hasattr(entry, "chunks"):  # it is no tensor
            continue
        like = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        parts = [part for part in entry.chunks if part.sizes.numel()]
        if sum(part.sizes.numel() for part in parts) < like.numel():
            raise ValueError(f"{folder} holds only a part of {key}; save it from every rank")
        shards = [
            _Shard(folder, places[key, p.offsets], chunk_at(p.offsets, p.sizes), key, read_header)
            for p in parts
        ]
        tensors[key] = ShardedTensor(folder, like, shards)
    return tensors


def _is_safetensors(folder: Path, place: Any) -> bool:
    """In that form a tensor's place is the start of the header that lists it."""
    return safetensors_file.is_safetensors(folder / place.relative_path, place.offset)


def _copy(folder: Path, metadata: Any, index: Any, place: Any, file: IO[bytes]) -> None:
    """A shard in safetensors form becomes an archive, as `dcp.load` can read no other."""
    entry = metadata.state_dict_metadata[index.fqn]
    if hasattr(entry, "chunks") and _is_safetensors(folder, place):
        sizes = next(part.sizes for part in entry.chunks if part.offsets == index.offset)
        with torch.serialization.skip_data():
            torch.save(torch.empty(sizes, dtype=entry.properties.dtype, device="cpu"), file)
    else:
        with _archive(folder, place) as archive:
            shutil.copyfileobj(archive, file)


def _value(folder: Path, metadata: Any, key: str) -> Any:
    place = next(place for index, place in metadata.storage_data.items() if index.fqn == key)
    return _load(folder, place, "cpu")


def _setting(folder: Path, metadata: Any, key: str) -> Any:
    """None for an object that cannot be read without running its code."""
    with suppress(ValueError):
        return _value(folder, metadata, key)
    return None


def _load(folder: Path, place: Any, device: str) -> Any:
    with _archive(folder, place) as archive, refusing_damage(folder / place.relative_path):
        return torch.load(archive, map_location=device, weights_only=True)


def _archive(folder: Path, place: Any, mode: str = "rb") -> Any:
    return archives.FileSlice(folder / place.relative_path, place.offset, place.length, mode)
