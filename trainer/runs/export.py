"""Writing a run's weights to a file that plain PyTorch opens, or to their library's folder."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from ema.files import atomic_output, save_tensors
from trainer.errors import UserError, as_config_error
from trainer.runs import adapters, instructions
from trainer.runs.libraries import SAVERS, library_of
from trainer.runs.weights import State, Weights
from trainer.store import metadata, outputs
from trainer.store.checkpoints import save_file
from trainer.store.metadata import Metadata
from trainer.train.state import load_into


def write(weights: Weights, state: State, path: Path, origin: Metadata, final: Path) -> list[str]:
    """A file or a folder, by its name. Returns how to open it once it has been moved to `final`."""
    if path.suffix in outputs.FILES:
        write_file(weights, state, path, None, origin)
        return []
    opening = write_folder(weights, state, path.resolve(), None, False, origin, final.resolve())
    return [f"Open it with {opening.format(final)}"]


def write_file(
    weights: Weights, state: State, path: Path, dtype: str | None, origin: Metadata
) -> None:
    """`origin` names the weights and their step."""
    carried = _carried(weights, ask_task=False) | origin
    if dtype:
        state = {key: _cast(key, value, dtype) for key, value in state.items()}
    others = [key for key, value in state.items() if not isinstance(value, torch.Tensor)]
    if others and path.suffix == ".safetensors":
        raise UserError(f"{others[0]} is no tensor, which safetensors cannot hold; use a .pt file")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_tensors(path, state, {"format": "pt", **metadata.as_header(carried)})
    else:
        save_file(metadata.attached(state, carried), path)


def write_folder(
    weights: Weights,
    state: State,
    path: Path,
    dtype: str | None,
    merge: bool,
    origin: Metadata,
    final: Path | None = None,
) -> str:
    """Returns how to open it, with {} for the folder. `final` is where it will be moved to."""
    model: Any = weights.new_model().get_submodule(weights.part)
    adapters.fit_rank(model, state)
    library = library_for_a_folder(model)
    if merge and library != "peft":
        raise UserError("--merge is for a PEFT model, and this one has no adapters; drop it")
    # transformers' pipeline would open such an adapter with its base's labels.
    merge = merge or (library == "peft" and model.active_peft_config.task_type == "SEQ_CLS")
    if library == "peft" and not merge:
        _refuse_changes_to_the_base(model, state)
    load_into(model, state)
    if merge:
        model = _merged(model)
    if dtype:
        for key, value in model.state_dict().items():
            _cast(key, value, dtype)
        torch.nn.Module.to(model, getattr(torch, dtype))
    carried, library = _carried(weights, ask_task=True) | origin, library_of(model) or library
    final = final or path
    name = str(final.relative_to(Path.cwd())) if final.is_relative_to(Path.cwd()) else final.name
    with (
        as_config_error("export"),
        atomic_output(path, _replace_model) as folder,
        weights.run.as_launched(),
    ):
        folder.mkdir()
        opening = SAVERS[library](model, carried, folder)
        if instructions.write(library, carried, folder, name):
            opening += "\nTo get the run's scores, prepare pictures with the code in its README.md"
        listed = carried | {"files": sorted(_files(folder))}
        (folder / metadata.FILE).write_text(json.dumps(listed, indent=2) + "\n")
    return opening


def library_for_a_folder(model: torch.nn.Module) -> str:
    if (library := library_of(model)) is None:
        problem = (
            f"the model is of none of the libraries whose folders we write ({', '.join(SAVERS)})"
        )
        raise UserError(f"{problem}; end -o in .safetensors or .pt")
    return library


def _replace_model(folder: Path, path: Path) -> None:
    """Of a folder that exists, only the model is replaced, since people keep notes beside one."""
    if not path.exists():
        folder.rename(path)
        return
    # A library would load what is left of the earlier model, such as its chat template.
    exported = metadata.read(path).get("files", ())
    stale = {file for name, file in _files(path).items() if name in exported}
    stale |= {file for pattern in outputs.MODEL_FILES for file in path.glob(pattern)}
    for file in stale:
        file.unlink()
    shutil.copytree(folder, path, copy_function=os.replace, dirs_exist_ok=True)


def _files(folder: Path) -> dict[str, Path]:
    found = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file for file in found}


def _carried(weights: Weights, ask_task: bool) -> Metadata:
    return weights.metadata(ask_task) | metadata.of_splits(weights.run)


def _merged(model: Any) -> Any:
    model = model.float()  # bfloat16 would round much of what was learned away
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for layer in (m.base_layer for m in model.modules() if hasattr(m, "base_layer")):
        if uses[layer.weight] > 1:  # or its adapter would be merged into the tied layer too
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
            model.config.tie_word_embeddings = False
    return model.merge_and_unload()


def _refuse_changes_to_the_base(model: Any, state: State) -> None:
    """An adapter's folder cannot hold them. `model` must still be as it was built."""
    own = model.state_dict()
    adapters = f".{model.active_adapter}"
    for key, value in state.items():
        if adapters not in key and key in own and not value.to(own[key].dtype).equal(own[key]):
            raise UserError(f"training changed {key}, which is in no adapter; add --merge")


def _cast(key: str, value: Any, dtype: str) -> Any:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    cast = value.to(getattr(torch, dtype))
    if (cast.isinf() & value.isfinite()).any():
        raise UserError(f"{key} overflows in {dtype}; use --dtype bfloat16")
    return cast
