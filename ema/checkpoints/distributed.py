"""A folder of `torch.distributed.checkpoint`, which our own checkpoints are too."""

import pickle
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ema import unpickling
from ema.checkpoints import archives, files, layouts, names, signs
from ema.checkpoints.lazy import (
    Box,
    InFile,
    Room,
    Saved,
    Stored,
    cut_short,
    hollow,
    shape_of,
)
from ema.checks import some
from ema.engine.naming import clean_name

_DATA = "__0_0.distcp"


@dataclass(frozen=True, eq=False)
class _Chunk:
    """A box of a tensor, which one rank saved as an archive of its own."""

    path: Path
    start: int
    length: int
    box: Box

    @cached_property
    def stored(self) -> InFile:
        with archives.Part(self.path, self.start, self.length) as part:
            tensor, offset = _load(part, self.path, "meta"), archives.first_storage(part)
        offset += self.start + tensor.storage_offset() * tensor.element_size()
        return InFile(self.path, hollow(tensor), offset)


@dataclass(frozen=True, eq=False)
class _Chunked:
    path: Path
    like: Tensor
    chunks: list[_Chunk]

    def read(self, box: Box) -> Tensor:
        values = torch.empty(shape_of(box), dtype=self.like.dtype, device="cpu")
        for chunk, in_chunk, in_box in self._overlaps(box):
            values[in_box] = chunk.read(in_chunk)
        return values

    def write(self, box: Box, values: Tensor) -> None:
        for chunk, in_chunk, in_box in self._overlaps(box):
            chunk.write(in_chunk, values[in_box])

    def _overlaps(self, box: Box) -> Iterator[tuple[InFile, Box, Box]]:
        for chunk in self.chunks:
            pairs = zip(box, chunk.box, strict=True)
            common = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
            if all(start < stop for start, stop in common):
                yield chunk.stored, _within(chunk.box, common), _within(box, common)


def is_ours(folder: Path) -> bool:
    return all(
        (folder / name).is_file() for name in (names.DISTRIBUTED, "manifest.json", "state.pt")
    )


def read(folder: Path) -> Saved:
    metadata = _metadata(folder)
    stored = _tensors(folder, metadata)
    if is_ours(folder):
        return _own(folder, stored)
    # The keys that led to each entry of the nested state dict that was saved.
    paths = {
        key: (metadata.planner_data or {}).get(key, (key,)) for key in metadata.state_dict_metadata
    }
    optimizers = {p[: p.index("param_groups")] for p in paths.values() if "param_groups" in p[1:]}
    paths = {
        k: path
        for k, path in paths.items()
        if not any(map(names.is_training_key, path[:-1]))
        and not any(path[: len(prefix)] == prefix for prefix in optimizers)
        and (k in stored or not names.is_training_key(path[-1]))
    }
    kept = {key: tensor for key, tensor in stored.items() if key in paths}
    extras = {
        key
        for key in kept
        if paths[key][0] == "train_state" or any(map(signs.names_an_average, paths[key][:-1]))
    }
    parents = {paths[key][:-1] for key in kept.keys() - extras if kept[key].like.dim()}
    renamed = {key: key for key in kept}
    if len(parents) == 1:  # one state dict, whose own names they get
        extras |= {key for key in kept if paths[key][:-1] not in parents}
        renamed |= {key: str(paths[key][-1]) for key in kept.keys() - extras}
    counts = {path[-1]: key for key, path in paths.items() if path[-1] in names.STEP_KEYS}
    step = names.step_in({name: _value(folder, metadata, key) for name, key in counts.items()})
    tensors = {renamed[key]: tensor for key, tensor in kept.items()}
    return Saved(folder, tensors, partial(_like, folder, set(paths), renamed), extras, step)


def _own(folder: Path, stored: dict[str, Stored]) -> Saved:
    """The raw weights of one of our runs."""
    model = {clean_name(name): tensor for name, tensor in layouts.under(stored, "model/").items()}
    saved = Saved(folder, model, _refuse_to_imitate)
    with files.naming(folder):
        saved.step = names.step_in(files.read_json(folder / "manifest.json"))
        entries = files.load_beside(folder / "state.pt")["model"]
    if lacking := [name for name in map(clean_name, entries) if name not in model]:
        what = f"The run's checkpoints hold no tensor for {some(lacking, 2)}, as for a frozen base"
        saved.notes.append(f"{what}. A file of the average lacks them too; a folder has them.")
    return saved


@contextmanager
def _like(source: Path, keys: set[str], renamed: Mapping[str, str], folder: Path) -> Iterator[Room]:
    metadata, places = _metadata(source), {}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _DATA).open("wb") as file:
        for index, place in metadata.storage_data.items():
            if index.fqn in keys:
                places[index] = replace(place, relative_path=_DATA, offset=file.tell())
                with archives.Part(
                    source / place.relative_path, place.offset, place.length
                ) as part:
                    shutil.copyfileobj(part, file)
    metadata.storage_data, metadata.storage_meta = places, None
    for table in (metadata.state_dict_metadata, metadata.planner_data or {}):
        for key in table.keys() - keys:
            del table[key]
    (folder / names.DISTRIBUTED).write_bytes(pickle.dumps(metadata))
    yield {renamed[key]: tensor for key, tensor in _tensors(folder, metadata).items()}
    for place in (place for index, place in places.items() if index.fqn in renamed):
        with archives.Part(folder / _DATA, place.offset, place.length, "rb+") as part:
            archives.update_checksums(part)


def _refuse_to_imitate(path: Path) -> NoReturn:
    raise ValueError(
        "a run's checkpoint is no use without its run; write a .safetensors or .pt file"
    )


def _metadata(folder: Path) -> Any:
    path = folder / names.DISTRIBUTED
    with files.naming(path), files.refusing_damage():
        metadata = unpickling.load_metadata(path)
        places = list(metadata.storage_data.values())
    size = cache(lambda name: files.inside(path, name).stat().st_size)
    for place in places:
        if place.transform_descriptors:
            raise ValueError(f"{folder} is compressed; save it again without extensions")
        if place.offset + place.length > size(place.relative_path):
            raise ValueError(cut_short(folder / place.relative_path))
    return metadata


def _tensors(folder: Path, metadata: Any) -> dict[str, Stored]:
    places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
    tensors: dict[str, Stored] = {}
    for key, entry in metadata.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            like = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
            chunks = []
            for chunk in filter(lambda chunk: chunk.sizes.numel(), entry.chunks):
                place = places[key, chunk.offsets]
                box = tuple(
                    slice(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes, strict=True)
                )
                chunks.append(_Chunk(folder / place.relative_path, place.offset, place.length, box))
            if sum(chunk.sizes.numel() for chunk in entry.chunks) < like.numel():
                raise ValueError(f"{folder} holds only a part of {key}; save it from every rank")
            tensors[key] = _Chunked(folder, like, chunks)
    return tensors


def _value(folder: Path, metadata: Any, key: str) -> Any:
    place = next(place for index, place in metadata.storage_data.items() if index.fqn == key)
    path = folder / place.relative_path
    with archives.Part(path, place.offset, place.length) as part:
        return _load(part, path, "cpu")


def _load(part: Any, path: Path, device: str) -> Any:
    with files.naming(path), files.refusing_damage():
        return torch.load(part, map_location=device, weights_only=True)


def _within(box: Box, common: list[tuple[int, int]]) -> Box:
    pairs = zip(box, common, strict=True)
    return tuple(slice(start - part.start, stop - part.start) for part, (start, stop) in pairs)
