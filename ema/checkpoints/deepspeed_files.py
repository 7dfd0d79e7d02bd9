"""The files of a DeepSpeed checkpoint.

A save folder has a subfolder, or tag, for each save, and a file `latest` that names the last.
"""

import re
from pathlib import Path

LATEST, SCRIPTS = "latest", ("zero_to_fp32.py", "zero_to_torch.py")
SAVE_WHOLE = "load it in DeepSpeed, call engine.save_16bit_model(FOLDER), and use those folders"

_MODEL = re.compile(r"(zero_pp_rank_\d+_)?mp_rank_\d+_model_states\.pt")
_OF_A_RANK = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_\d+_?(model|optim)_states\.pt")
_EACH_FILE = "average each *model_states.pt with its like, as in `average 'RUN/*/{}' -o OUT.pt`"
_UNSUPPORTED = (  # a name in the tag, what it shows, and what to do
    ("zero", "a universal checkpoint", "use the tag that it was converted from"),
    ("offloaded_tensors", "a run that offloads to NVMe", SAVE_WHOLE),
    (r".*expert_\d+_mp_rank.*", "expert parallelism", _EACH_FILE),
    (r"layer_\d+.*-model_states\.pt", "pipeline parallelism", _EACH_FILE),
    (r"mp_rank_(?!00_).*", "tensor parallelism", _EACH_FILE),
    (r"zero_pp_rank_\d+_mp_rank_(?!00_).*model_states\.pt", "tensor parallelism", SAVE_WHOLE),
)


def is_deepspeed(folder: Path) -> bool:
    """Whether it is a tag, such as `global_step30`, even one that lacks some of its files."""
    if not folder.is_dir():
        return False
    return any(_MODEL.fullmatch(p.name) or _OF_A_RANK.fullmatch(p.name) for p in folder.iterdir())


def latest_tag(folder: Path) -> Path | None:
    """The tag that a save folder's `latest` names, if that is there."""
    if not (folder / LATEST).is_file():
        return None
    with (folder / LATEST).open(errors="replace") as file:
        name = file.read(1000).strip()
    return next((p for p in folder.iterdir() if p.name == name and is_deepspeed(p)), None)


def refuse_partition(file: Path) -> None:
    if _OF_A_RANK.fullmatch(file.name):
        raise ValueError(f"{file} is one rank's part of a ZeRO checkpoint; name {file.parent}")


def refuse_unsupported(tag: Path) -> None:
    for pattern, cause, fix in _UNSUPPORTED:
        for path in sorted(tag.iterdir()):
            if re.fullmatch(pattern, path.name):
                raise unsupported(path, cause, fix.format(path.name))


def unsupported(path: Path, cause: str, fix: str = SAVE_WHOLE) -> ValueError:
    return ValueError(f"{path} comes from {cause}, which is not supported; {fix}")


def model_file(tag: Path, rank: int | None) -> Path:
    """Under ZeRO-3 each rank has one. The other stages have one for all, whose rank is None."""
    prefix = "" if rank is None else f"zero_pp_rank_{rank}_"
    return _existing(tag / f"{prefix}mp_rank_00_model_states.pt")


def is_stage_3(tag: Path) -> bool:
    return any(tag.glob("zero_pp_rank_*_model_states.pt"))


def optimizer_file(tag: Path, rank: int) -> Path:
    prefix = "bf16_" if any(tag.glob("bf16_zero_pp_rank_*")) else ""
    return _existing(tag / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")


def has_optimizer_files(tag: Path) -> bool:
    return any(tag.glob("*zero_pp_rank_*_optim_states.pt"))


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(
            f"{path} is missing, and holds a part of the weights; copy it from the node that "
            "saved it, or leave that checkpoint out"
        )
    return path
