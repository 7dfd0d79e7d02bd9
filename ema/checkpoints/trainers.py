"""Where each trainer keeps what in a checkpoint: one table, from the trainers' own source.

A place is the keys that lead to a value, joined by slashes. In a folder it starts with a file's
name. DeepSpeed and torchtitan have file formats of their own, whose readers know these facts.
ESPnet's files are bare state dicts, and need no row.
"""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ema.checkpoints import archives, json_files, names
from ema.checkpoints.mapped import MappedFile

Places = tuple[str, ...]


class Trainer(NamedTuple):
    marks: Places
    """What all its checkpoints have, and no others."""
    step: Places = ()
    """The count of optimizer steps. Of several places, the first that has a value counts."""
    epoch: Places = ("epoch",)
    weights: Places = ()
    """The trained weights or, if it saves none, their average."""
    submodules: Places = ()
    """Parts of the model that it saves beside those."""
    training_state: Places | None = None
    """What its loader does without. By default that is told by the names."""
    settings: Places = ()
    """What the run was started with."""
    fixed: tuple[str, ...] = ("lr", "learning_rate", "base_lr", "lr0", "seed", "batch_size")
    """The names of the settings that a resumed run keeps, unless its `history` shows it went on."""
    history: Places = ()
    """A list that only grows during a run."""
    first_step: int = 0
    """What `step` holds before training."""
    texts: str = ""
    """The ending that its text files share with its weights."""


TRAINERS = {
    "Hugging Face's Trainer": Trainer(
        marks=("trainer_state.json",),
        step=("trainer_state.json/global_step",),
        settings=(
            "trainer_state.json/max_steps",
            "trainer_state.json/train_batch_size",
            "training_args.bin",
        ),
        fixed=("max_steps", "train_batch_size", "learning_rate", "seed"),
        history=("trainer_state.json/log_history",),
    ),
    "Lightning and NeMo": Trainer(
        marks=("pytorch-lightning_version",),
        step=("global_step",),
        weights=("current_model_state", "state_dict"),  # the first, beside `WeightAveraging`
        training_state=("optimizer_states", "lr_schedulers"),
        settings=("hyper_parameters", "datamodule_hyper_parameters"),
    ),
    "timm": Trainer(  # it counts epochs alone
        marks=("arch", "version", "state_dict"),
        weights=("state_dict",),
        training_state=("optimizer", "amp_scaler"),
        settings=("args",),
    ),
    "fairseq": Trainer(
        marks=("optimizer_history",),
        step=("optimizer_history/-1/num_updates",),
        weights=("model",),
        training_state=("last_optimizer_state",),
        settings=("cfg", "args"),
    ),
    "OpenNMT": Trainer(
        marks=("model", "generator", "vocab"),
        step=("optim/training_step",),
        first_step=1,
        weights=("model",),
        submodules=("generator",),
        training_state=("optim",),
        settings=("opt",),
    ),
    "icefall": Trainer(
        marks=("batch_idx_train",),
        step=("batch_idx_train",),
        epoch=("cur_epoch",),
        weights=("model",),
        training_state=("optimizer", "scheduler", "grad_scaler", "sampler"),
        settings=("seed", "num_epochs", "base_lr"),
    ),
    "SpeechBrain": Trainer(
        marks=("CKPT.yaml",),
        step=("brain.ckpt/optimizer_step",),
        epoch=("counter.ckpt",),
        weights=("model.ckpt",),
        texts=".ckpt",
    ),
    "lerobot": Trainer(
        marks=("pretrained_model",),
        step=("training_state/training_step.json/step",),
        weights=("pretrained_model/model.safetensors",),
        settings=("pretrained_model/train_config.json",),
    ),
    "Ultralytics": Trainer(
        marks=("train_args",),
        step=("updates",),
        weights=("model", "ema"),
        training_state=("optimizer", "scaler"),
        settings=("train_args",),
    ),
}
ANY_OTHER = Trainer(
    marks=(),
    step=(*names.STEP_KEYS, "meta/iter"),  # the last is mmengine's
    epoch=("epoch", "meta/epoch"),
    settings=("args", "config", "cfg"),
    fixed=(),  # a loop of one's own may keep its current rate there
)
OPTIMIZERS_COUNT = tuple(
    f"{optimizer}/state/0/step"
    for optimizer in ("optimizer", "optimizer_state_dict", "optimizer.bin", "optimizer.pt")
)
"""Adam and its kin count their steps, whatever the trainer."""


def of(checkpoint: Any) -> Trainer:
    """The trainer that saved a folder, or a file's content."""

    def has(key: str) -> bool:
        if isinstance(checkpoint, Path):
            return (checkpoint / key).exists()
        return isinstance(checkpoint, Mapping) and key in checkpoint

    return next((row for row in TRAINERS.values() if all(map(has, row.marks))), ANY_OTHER)


def when_saved(checkpoint: Any) -> tuple[int | None, int | None, int | None]:
    """Its step, its epoch, and the count in its optimizer."""
    trainer = of(checkpoint)
    step = _count(checkpoint, trainer.step or ANY_OTHER.step)
    epoch = _count(checkpoint, trainer.epoch)
    if step is not None:
        return step - trainer.first_step, epoch, None
    return None, epoch, _count(checkpoint, OPTIMIZERS_COUNT)


def look_up(value: Any, place: str) -> Any:
    """None if nothing is there."""
    for key in place.split("/"):
        if isinstance(value, Path):
            value = content_of(value / key)
        elif isinstance(value, Mapping):
            value = value.get(int(key) if key.isdecimal() else key)
        elif isinstance(value, list) and key == "-1" and value:
            value = value[-1]
        else:
            return None
    return vars(value) if isinstance(value, Namespace) else value


def content_of(path: Path) -> Any:
    """For `look_up`. A folder stands for itself, and a file's tensors stay unread."""
    if not path.is_file():
        return path if path.is_dir() else None
    if path.suffix == ".json":
        return json_files.read(path)
    if archives.can_map(path):
        with suppress(ValueError):  # these are no weights, so an average can do without them
            return MappedFile(path).content
    with suppress(yaml.YAMLError):
        return yaml.safe_load(path.read_bytes()) if is_text(path) else None
    return None


def is_text(path: Path) -> bool:
    """As opposed to an archive or a pickle of torch."""
    with path.open("rb") as file:
        start = file.read(64)
    return bool(start) and start.isascii() and not start.startswith(b"PK") and b"\0" not in start


def _count(checkpoint: Any, places: Iterable[str]) -> int | None:
    counts = (names.as_count(look_up(checkpoint, place)) for place in places)
    return next((count for count in counts if count is not None), None)
