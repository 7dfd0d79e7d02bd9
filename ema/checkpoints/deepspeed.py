"""Reading and writing a checkpoint of DeepSpeed, at any stage of ZeRO.

A model file has the state dict, under `module`, in the type that the model computes in. From stage
1 on, each rank's optimizer file has its partition of the float32 master weights. At stage 3 the
parameters in `module` are empty, and each rank's model file has its pieces of the frozen ones.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ema import unpickling
from ema.checkpoints import archives, names, partitions, signs
from ema.checkpoints import deepspeed_files as files
from ema.checkpoints.base import LazyCheckpoint, Resized
from ema.checkpoints.deepspeed_files import is_deepspeed
from ema.checkpoints.lazy import CopiedTensor, LazyTensor, OutputTensors, chunks
from ema.checkpoints.mapped import MappedFile
from ema.checks import some

__all__ = ["DeepSpeedFolder", "is_deepspeed"]

_ZERO = "optimizer_state_dict"  # ZeRO's own state, in an optimizer file
_MASTERS = ("single_partition_of_fp32_groups", "fp32_flat_groups")  # in that: up to stage 2, and 3
_INNER = ("base_optimizer_state", "optimizer_state_dict")  # in that too: the moments
_FROZEN = "frozen_param_fragments"


class DeepSpeedFolder(LazyCheckpoint):
    """One tag. Its `path` is the tag, or the save folder if the user named that."""

    def __init__(self, tag: Path, path: Path | None = None) -> None:
        super().__init__(path or tag)
        self.tag, saved = tag, _Tag(tag)
        self.weights, self.extras = saved.weights(), saved.extras()
        self.step = names.as_count(saved.state.get("global_steps"))
        if self.path != tag:  # such as a Hugging Face config and tokenizer
            beside = filter(Path.is_file, sorted(self.path.iterdir()))
            self.side_files = [p for p in beside if not names.is_training_file(p)]
        self.notes = ["Left out, as training state: the optimizer's moments."]
        if lost := [name for name in saved.module if name not in self.weights]:
            self.notes.append(f"Left out, as ZeRO-3 did not save their values: {some(lost)}.")

    def load(self) -> Any:
        """The weights under `state_dict`, beside the tensors that the program saved with them."""
        state = _first_model_file(self.tag).content
        own = {keys[0]: state[keys[0]] for keys in _client_tensors(state)}
        return own | {"state_dict": super().load(), "global_step": self.step}

    @contextmanager
    def write_like(self, path: Path, resized: Resized) -> Iterator[OutputTensors]:
        """Makes a save folder with this one tag."""
        self._refuse_other_shapes(resized)
        tag = path / self.tag.resolve().name
        tag.mkdir(parents=True)
        scripts = map(self.tag.resolve().with_name, files.SCRIPTS)
        for file in filter(Path.is_file, {*self.side_files, *scripts}):
            shutil.copyfile(file, path / file.name)
        (path / files.LATEST).write_text(tag.name)
        saved = _Tag(self.tag)
        for source in [*saved.models, *saved.optimizers]:
            _write_without_weights(source, tag / source.path.name)
        output = _Tag(tag)
        yield output.extras() | output.weights()
        for file in tag.iterdir():
            with file.open("rb+") as archive:
                archives.update_checksums(archive)


class _Tag:
    """The files of a tag, and each place in them that holds a tensor of the model."""

    def __init__(self, path: Path) -> None:
        files.refuse_unsupported(path)
        self.path, self.is_stage_3 = path, files.is_stage_3(path)
        self.models, self.optimizers = [_first_model_file(path)], []
        self.state = self.models[0].content
        self.module = {k: v for k, v in self.state["module"].items() if isinstance(v, Tensor)}
        # Below stage 3 `module` is whole, so people delete the optimizer's files to save space.
        if self.state.get("param_shapes") and (self.is_stage_3 or files.has_optimizer_files(path)):
            self.optimizers = [MappedFile(files.optimizer_file(path, 0))]
            ranks = range(1, _count_ranks(self.optimizers[0]))
            self.optimizers += [MappedFile(files.optimizer_file(path, rank)) for rank in ranks]
            if self.is_stage_3:
                self.models += [MappedFile(files.model_file(path, rank)) for rank in ranks]
        elif self.is_stage_3:
            raise files.unsupported(self.models[0].path, "ZeRO-3 without an optimizer")

    def weights(self) -> dict[str, LazyTensor]:
        try:
            places = [*self._masters(), *self._frozen(), *self._in_modules()]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(
                f"the files of {self.path} do not fit together, as if they were of different "
                "saves or of a version of DeepSpeed before 0.6; leave that checkpoint out"
            ) from None
        first_name, copies = self._ties(), defaultdict(list)
        for name, tensor in places:
            copies[first_name.get(name, name)].append(tensor)
        whole = {name: _as_one(tensors) for name, tensors in copies.items()}
        in_order = dict.fromkeys([*self.module, *whole])
        return {
            name: whole[key] for name in in_order if (key := first_name.get(name, name)) in whole
        }

    def extras(self) -> dict[str, LazyTensor]:
        copies = defaultdict(list)
        for file in self.models:
            for keys, tensor in _client_tensors(file.content).items():
                copies["/".join(map(str, keys))].append(file.lazy(tensor))
        return {name: _as_one(tensors) for name, tensors in copies.items()}

    def _masters(self) -> Iterator[tuple[str, LazyTensor]]:
        if not self.optimizers:
            return
        by_rank = [map(file.lazy, _master_groups(file.content)) for file in self.optimizers]
        gaps = self.optimizers[0].content[_ZERO].get("param_alignment_paddings")
        groups = zip(self.state["param_shapes"], *by_rank, strict=True)
        for index, (shapes, *parts) in enumerate(groups):
            if self.is_stage_3:
                yield from partitions.cut_apart(shapes, parts).items()
            else:
                own = gaps[index] if gaps else [0] * len(shapes)
                yield from partitions.cut_together(shapes, parts, own).items()

    def _frozen(self) -> Iterator[tuple[str, LazyTensor]]:
        for name, shape in (self.state.get("frozen_param_shapes") or {}).items():
            parts = [file.lazy(file.content[_FROZEN][name]) for file in self.models]
            if self.is_stage_3 and parts[0].like.numel():
                yield from partitions.cut_apart({name: shape}, parts).items()
            else:
                yield name, parts[0]

    def _in_modules(self) -> Iterator[tuple[str, LazyTensor]]:
        """Rank 0's buffers count, as in `zero_to_fp32`."""
        buffers = set(self.state.get("buffer_names") or ())
        for name, tensor in self.module.items():
            if not self.is_stage_3 or tensor.numel() or name in buffers:
                for file in self.models:
                    yield name, file.lazy(file.content["module"][name])

    def _ties(self) -> dict[str, str]:
        """For a tied tensor's name, the first name that it has."""
        first: dict[LazyTensor, str] = {}
        filled = {name: self.models[0].lazy(t) for name, t in self.module.items() if t.numel()}
        ties = {name: first.setdefault(tensor, name) for name, tensor in filled.items()}
        return ties | dict(self.state.get("shared_params") or {}) if self.is_stage_3 else ties


def _first_model_file(tag: Path) -> MappedFile:
    file = MappedFile(files.model_file(tag, 0 if files.is_stage_3(tag) else None))
    if not isinstance(file.content, dict) or not isinstance(file.content.get("module"), dict):
        raise ValueError(f"{file.path} has no state dict under `module`; leave that checkpoint out")
    if file.content.get("mp_world_size", 1) > 1:
        raise files.unsupported(file.path, "tensor parallelism")
    return file


def _count_ranks(file: MappedFile) -> int:
    state = file.content.get(_ZERO) if isinstance(file.content, dict) else None
    if not isinstance(state, dict) or "partition_count" not in state:
        raise files.unsupported(file.path, "an optimizer that is not ZeRO's")
    count = state["partition_count"]
    counts = set(count) if isinstance(count, list) else {count}  # a list has one for each group
    if len(counts) > 1 or state.get("ds_zero_partition_groups"):
        raise files.unsupported(file.path, "expert parallelism")
    return counts.pop()


def _master_groups(content: Any) -> list[Tensor]:
    return [tensor for key in _MASTERS for tensor in content.get(_ZERO, {}).get(key, ())]


def _client_tensors(state: Any) -> dict[tuple[Any, ...], Tensor]:
    """What the program added to a model file and may be weights, such as an EMA of its own."""
    own = {k: v for k, v in state.items() if k not in ("module", _FROZEN)}
    found = signs.walk({k: v for k, v in own.items() if not names.is_training_key(k)})
    return {k: t for k, t in found if isinstance(t, Tensor) and t.dim() and t.is_floating_point()}


def _as_one(copies: list[LazyTensor]) -> LazyTensor:
    first = copies[0]
    alike = [copy for copy in dict.fromkeys(copies) if copy.like.shape == first.like.shape]
    return CopiedTensor(first.path, first.like, alike)


def _write_without_weights(source: MappedFile, path: Path) -> None:
    """The file less the moments, with zeros for the weights, so that no stale copy can remain."""
    content = source.content
    if "module" in content:
        # At stage 0 it is here. Its master weights have no names, and so cannot be used.
        content["optimizer"] = None
        weights = [*content["module"].values(), *(content.get(_FROZEN) or {}).values()]
    else:
        for key in content[_ZERO].keys() & _INNER:
            inner = content[_ZERO][key]
            content[_ZERO][key] = inner | {"state": {}} if isinstance(inner, dict) else []
        weights = _master_groups(content)
    with torch.serialization.skip_data(), path.open("wb") as file:
        unpickling.save(content, file)
    output, skipped = MappedFile(path), set(map(id, weights))
    written = dict(signs.walk(output.content))
    for keys, tensor in signs.walk(content):
        if isinstance(tensor, Tensor) and id(tensor) not in skipped:
            for chunk in chunks(tensor):
                output.lazy(written[keys]).write(chunk, source.lazy(tensor).read(chunk))
