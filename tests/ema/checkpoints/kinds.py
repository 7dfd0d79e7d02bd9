"""Each kind of checkpoint that is read. A function saves a model, and returns the path to give."""

import json
import warnings
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file


def saved_as(names, content=lambda index: {"weight": torch.full([2], float(index))}):
    """Saves a torch file under each of the names, which spaces separate."""
    for index, path in enumerate(paths := [Path(name) for name in names.split()]):
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(content(index), path)
    return paths


def torch_zip(model, folder):
    torch.save(model.state_dict(), folder / "weights.pt")
    return folder / "weights.pt"


def legacy_torch(model, folder):
    torch.save(model.state_dict(), folder / "weights.pth", _use_new_zipfile_serialization=False)
    return folder / "weights.pth"


def compressed_torch(model, folder):
    with (
        zipfile.ZipFile(torch_zip(model, folder)) as plain,
        zipfile.ZipFile(folder / "small.pt", "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name))
    return folder / "small.pt"


def training_checkpoint(model, folder):
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    torch.save({"model": model.state_dict(), "optimizer": optimizer}, folder / "all.ckpt")
    return folder / "all.ckpt"


def pickled_module(model, folder):
    torch.save(model, folder / "module.pt")
    return folder / "module.pt"


def safetensors(model, folder):
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder / "model.safetensors"


def folder_with_a_file(model, folder):
    return training_checkpoint(model, folder).parent


def partly_downloaded_folder(model, folder):
    """It has the index of the .bin shards, but only the safetensors."""
    places = dict.fromkeys(model.state_dict(), "pytorch_model-00001-of-00001.bin")
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    return safetensors(model, folder).parent


def index_of_shards(model, folder):
    state = model.state_dict()
    places = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(state)}
    for file in set(places.values()):
        save_file({name: t for name, t in state.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder / "model.safetensors.index.json"


def sharded_folder(model, folder):
    return index_of_shards(model, folder).parent


def distributed(model, folder):
    with warnings.catch_warnings(action="ignore"):  # that it runs in one process
        dcp.save({"app": {"model": model.state_dict()}}, checkpoint_id=folder)
    return folder


KINDS = [
    torch_zip,
    legacy_torch,
    compressed_torch,
    training_checkpoint,
    pickled_module,
    safetensors,
    folder_with_a_file,
    partly_downloaded_folder,
    index_of_shards,
    sharded_folder,
    distributed,
]
