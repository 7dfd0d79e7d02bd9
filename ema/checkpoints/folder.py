"""Reading and writing a checkpoint that is made of several others: shards, or a whole folder."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ema.checkpoints import lora, trainers
from ema.checkpoints.base import LazyCheckpoint, Resized
from ema.checkpoints.lazy import OutputTensors
from ema.checkpoints.listing import MAIN_LABELS, Listing
from ema.checkpoints.torch_file import TorchFile
from ema.checks import some


class _Composite(LazyCheckpoint):
    """Its `path` is the folder that holds the pieces and the side files."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._pieces: list[tuple[str, LazyCheckpoint]] = []

    def _add(self, piece: LazyCheckpoint, prefix: str = "", of_the_model: bool = True) -> None:
        self._pieces.append((prefix, piece))
        target = self.weights if of_the_model else self.extras
        target |= {prefix + name: tensor for name, tensor in piece.weights.items()}
        self.extras |= {prefix + name: tensor for name, tensor in piece.extras.items()}
        self.notes += piece.notes
        self.refusal = self.refusal or piece.refusal
        if self.step is None:
            self.step, self.epoch = piece.step, piece.epoch
            self.optimizer_steps = piece.optimizer_steps
        if not prefix:
            self.label, self.average_label = piece.label, piece.average_label
            self.has_no_raw = piece.has_no_raw

    @contextmanager
    def write_like(self, path: Path, resized: Resized) -> Iterator[OutputTensors]:
        def place_of(own: Path) -> Path:
            place = path / own.relative_to(self.path)
            place.parent.mkdir(parents=True, exist_ok=True)
            return place

        for file in self.side_files:
            shutil.copyfile(file, place_of(file))
        output: OutputTensors = {}
        with ExitStack() as stack:
            for prefix, piece in self._pieces:
                own = {n: resized[prefix + n] for n in piece.keys() if prefix + n in resized}  # noqa: SIM118
                tensors = stack.enter_context(piece.write_like(place_of(piece.path), own))
                lora.update_config_beside(place_of(piece.path), own)
                output |= {prefix + name: tensor for name, tensor in tensors.items()}
            yield output


class Shards(_Composite):
    """One state dict in several files, with Hugging Face's index."""

    def __init__(self, index: Path, shards: list[tuple[LazyCheckpoint, list[str]]]) -> None:
        """Each shard comes with the names that the index puts there."""
        super().__init__(index.parent)
        self.side_files = [index]
        for shard, listed in shards:
            if missing := [name for name in listed if name not in shard.weights]:
                problem = f"{shard.path} lacks {some(missing)}"
                raise ValueError(f"{problem}, which {index.name} puts there")
            self._add(shard)


class Folder(_Composite):
    """Models at any depth. The names of all but the main one start with their part, as `vae/`."""

    def __init__(self, path: Path, listing: Listing, parts: Mapping[str, LazyCheckpoint]) -> None:
        super().__init__(path)
        for label, part in parts.items():
            if part.keys():
                continue
            file = listing.parts.pop(label)
            is_optimizer = isinstance(part, TorchFile) and part.is_optimizer
            (listing.training_state if is_optimizer else listing.side_files).append(file)
        if not listing.parts:
            raise ValueError(f"{path} holds no weights; name the checkpoints, or their folder")
        self.side_files, self.notes = listing.side_files, _notes(listing)
        # A distributed checkpoint has the whole model. Files in its folder hold other state.
        models = ["model"] if listing.parts.get("model") == path else listing.trained
        for label in listing.parts:
            is_main = [label] == listing.main[:1]
            prefix = "" if is_main else re.sub(f"/({'|'.join(MAIN_LABELS)})$", "", label) + "/"
            self._add(parts[label], prefix, of_the_model=label in models)
        step, epoch, optimizer_steps = trainers.when_saved(path)
        if step is not None:
            self.step = step
        if epoch is not None:
            self.epoch = epoch
        self.optimizer_steps = optimizer_steps or self.optimizer_steps


def _notes(listing: Listing) -> list[str]:
    unread = [file for file in listing.side_files if file.suffix == ".pkl"]
    files = {
        "Left out, as training state": listing.training_state,
        # A copy of them would pass the last weights off as the average.
        "Left out, as other copies of the weights": listing.other_copies,
        "Not read, and copied from the last checkpoint": unread,
    }
    return [
        f"{what}: {some((path.name for path in paths), 8)}."
        for what, paths in files.items()
        if paths
    ]
