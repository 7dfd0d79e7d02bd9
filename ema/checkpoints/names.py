"""What the names of a checkpoint's files and entries tell."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".pkl")
DISTRIBUTED = ".metadata"
STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num")

_TRAINING_KEY = re.compile(
    r"(\w+_)?(optim|optimi[sz]ers?)(_\w+|[A-Z]\w*)?|(lr_|param_)?schedulers?(_state\w*)?"
    r"|(amp_|grad_)?scaler(_state\w*)?|dataloader|rng_states?"
)
# Those of transformers, Accelerate and DeepSpeed.
_TRAINING_FILE = re.compile(
    r"(optim|optimi[sz]er|scheduler|scaler|sampler|rng_state|dl_state_dict)([-_.].*)?\.(pt|pth|bin)"
    r"|random_states.*\.pkl|optimizer(_\d+)?|optimizer\.safetensors|custom_checkpoint_.*"
    r"|trainer_state\.json|global_step\d+|latest|zero_to_fp32\.py"
)
_OTHER_FORMATS = re.compile(r".*\.(onnx(_data)?|gguf|h5|msgpack|ot|tflite|npz)|openvino_.*")


def is_training_key(key: object) -> bool:
    """
    >>> [is_training_key(key) for key in ("optimizer_states", "optimizerG", "model", "optimal")]
    [True, True, False, False]
    """
    return bool(_TRAINING_KEY.fullmatch(str(key)))


def is_training_file(path: Path) -> bool:
    of_our_callback = path.name == "ema.pt" and path.with_name("trainer_state.json").exists()
    return of_our_callback or bool(_TRAINING_FILE.fullmatch(path.name))


def is_index(path: Path) -> bool:
    """Whether it lists shards, as `model.safetensors.index.json` does, with a variant or not."""
    return bool(re.search(r"\.index\..*json$", path.name))


def is_other_format(path: Path) -> bool:
    return bool(_OTHER_FORMATS.fullmatch(path.name))


def step_in(entries: Mapping[Any, Any]) -> int | None:
    counts = (as_count(entries.get(key)) for key in STEP_KEYS)
    return next((count for count in counts if count is not None), None)


def as_count(value: object) -> int | None:
    """A step or an epoch, however a file holds it.

    >>> import torch
    >>> [as_count(value) for value in (5, "5", 5.0, torch.tensor([5]), 0.5, "five", True)]
    [5, 5, 5, 5, None, None, None]
    """
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 <= value < math.inf and value == int(value) else None


def numbers(name: str) -> dict[str, int]:
    """The whole numbers in a name, each under the word before it.

    >>> numbers("run2/epoch=3-step=1.5k-loss=0.25.ckpt")
    {'run': 2, 'epoch': 3, 'step': 1500}
    """
    found: dict[str, int] = {}
    for word, digits, thousands in re.findall(
        r"([a-z]*)[-_=. ]?(\d+(?:\.\d+)*)(k\b)?", name.lower()
    ):
        if digits.count(".") <= bool(thousands):
            number = round(float(digits) * 1000) if thousands else int(digits)
            found[f"{word} {len(found)}" if word in found else word] = number
    return found


def in_numeric_order(path: Path) -> list[Any]:
    """A key for sorting, which puts checkpoint-500 before checkpoint-1000."""
    parts = re.split(r"(\d+)", str(path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
