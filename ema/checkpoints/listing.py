"""What each file in a checkpoint's folder is for, going by the names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ema.checkpoints import archives, json_files, names, signs, trainers
from ema.checkpoints.distributed import is_distributed

MAIN_LABELS = ("model", "diffusion_pytorch_model", "adapter_model")
"""What transformers, diffusers and PEFT call a folder's weights."""

_OF_FSDP = ("model_fsdp", "model_fsdp_0")  # Accelerate's copy of the model, to resume from
_SETTINGS = "training_args.bin"  # a pickle of transformers, which holds no weights
_NOT_OF_THE_MODEL = re.compile(r"\..*|checkpoint-.+|checkpoints|runs|wandb")


@dataclass
class Listing:
    parts: dict[str, Path] = field(default_factory=dict)
    """The weights of each model in the folder: a file, an index of shards or a distributed
    checkpoint. The key is a label such as `model` or `vae/diffusion_pytorch_model`."""
    side_files: list[Path] = field(default_factory=list)
    training_state: list[Path] = field(default_factory=list)
    other_copies: list[Path] = field(default_factory=list)
    """The same weights in another format."""
    known_main: list[str] = field(default_factory=list)
    """The part in which the folder's trainer is known to keep the model."""

    @property
    def trained(self) -> list[str]:
        """The parts that are not averages, unless all are."""
        raw = [label for label in self.parts if not signs.names_an_average(label)]
        return raw or list(self.parts)

    @property
    def main(self) -> list[str]:
        """The parts that could be meant by the folder as a whole."""
        if len(self.trained) == 1:
            return self.trained
        return self.known_main or [label for label in self.trained if label in MAIN_LABELS]


def list_folder(folder: Path) -> Listing:
    listing = Listing(training_state=list(filter(names.is_training_file, sorted(folder.iterdir()))))
    paths = list(_walk(folder))
    shards = {shard for path in paths if names.is_index(path) for shard in json_files.shards(path)}
    copies, trainer = defaultdict(list), trainers.of(folder)
    for path in paths:
        if path in shards:
            continue
        if names.is_other_format(path):
            listing.other_copies.append(path)
        elif _is_side_file(path, trainer):
            listing.side_files.append(path)
        elif names.is_index(path) or path.is_dir() or holds_weights(path):
            copies[_label(path, folder)].append(path)
        else:
            listing.side_files.append(path)
    for label, alike in copies.items():
        alike.sort(key=lambda path: (".safetensors" not in path.name, path.name))
        listing.parts[label] = alike[0]
        listing.other_copies += alike[1:]
    if listing.parts.keys() & MAIN_LABELS:
        listing.other_copies += [listing.parts.pop(each) for each in _OF_FSDP if each in copies]
    known = [folder / place for place in trainer.weights]
    listing.known_main = [label for label, part in listing.parts.items() if part in known]
    return listing


def holds_weights(path: Path) -> bool:
    """Whether a file or folder does, as far as the names tell."""
    if path.name.startswith("."):
        return False
    if path.is_dir():
        return any(map(holds_weights, _contents(path))) or is_distributed(path)
    has_suffix = path.suffix in names.SUFFIXES
    return has_suffix and path.name != _SETTINGS and not names.is_training_file(path)


def _is_side_file(path: Path, trainer: trainers.Trainer) -> bool:
    """Though it is named like weights."""
    if path.suffix == ".pkl":  # such as a tokenizer
        return not archives.is_uncompressed(path)
    return bool(trainer.texts) and path.suffix == trainer.texts and trainers.is_text(path)


def _label(path: Path, folder: Path) -> str:
    """The same for the same weights, whether they are .bin, .safetensors or sharded."""
    if path == folder:
        return "model"
    name = re.sub(r"\.(safetensors|bin|index|json)\b|^pytorch_", "", path.name)
    return path.with_name(name).relative_to(folder).as_posix()


def _walk(folder: Path) -> Iterator[Path]:
    """Its files at any depth, with a distributed checkpoint as one."""
    if is_distributed(folder):
        yield folder
    for path in _contents(folder):
        if path.is_dir():
            yield from _walk(path)
        elif path.suffix != ".distcp":
            yield path


def _contents(folder: Path) -> list[Path]:
    wanted = (path for path in sorted(folder.iterdir()) if not names.is_training_file(path))
    return [path for path in wanted if not _NOT_OF_THE_MODEL.fullmatch(path.name)]
