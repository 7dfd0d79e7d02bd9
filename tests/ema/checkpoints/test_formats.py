"""Rarer forms of the formats: each is read right, or refused for its true cause."""

import json
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

import ema
from ema.checkpoints.reader import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SMALL_FLOATS = [torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fnuz]


def state(value):
    return {"weight": torch.arange(12.0).view(4, 3) * value, "bias": torch.full([3], 1.0 * value)}


def average(tmp_path, save, suffix="", output=None):
    """Of what `save(value, path)` writes for 1 and 3."""
    paths = [tmp_path / f"step-{value}{suffix}" for value in (1, 3)]
    for value, path in zip((1, 3), paths, strict=True):
        save(value, path)
    ema.average_checkpoints(paths).save(out := tmp_path / (output or f"out{suffix}"))
    return out


def test_a_big_endian_torch_file(tmp_path, monkeypatch):
    def save(value, path):
        tensors = state(value)
        for tensor in tensors.values():
            tensor.untyped_storage().byteswap(tensor.dtype)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "byteorder", "big")
            torch.save(tensors, path)
        torch.testing.assert_close(torch.load(path), state(value))

    torch.testing.assert_close(torch.load(average(tmp_path, save, ".pt")), state(2))


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
@pytest.mark.parametrize("source", [".pt", ".safetensors"])
@pytest.mark.parametrize("target", [".pt", ".safetensors"])
def test_small_floats_pass_through_unless_they_change(tmp_path, dtype, source, target):
    codes = torch.arange(6, dtype=torch.uint8).view(2, 3)

    def save(value, path, change=0):
        tensors = state(value) | {"base": (codes + change * value).view(dtype)}
        (torch.save if source == ".pt" else save_file)(tensors, path)

    out = average(tmp_path, save, source, f"out{target}")
    loaded = (torch.load if target == ".pt" else load_file)(out)
    base = loaded.pop("base")
    assert base.dtype == dtype and base.view(torch.uint8).equal(codes)
    torch.testing.assert_close(loaded, state(2))
    with pytest.raises(ValueError, match="seems to be quantized"):
        average(tmp_path, lambda value, path: save(value, path, 1), source, f"other{target}")


def test_six_bit_floats_pass_through_unless_they_change(tmp_path):
    def save(value, path, change=0):  # torch has no such type, so this is written byte by byte
        base = {"dtype": "F6_E3M2", "shape": [2, 4], "data_offsets": [4, 10]}
        bias = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
        header = json.dumps({"bias": bias, "base": base}).encode()
        data = torch.tensor([1.0 * value]).numpy().tobytes() + bytes([7 + change * value] * 6)
        path.write_bytes(len(header).to_bytes(8, "little") + header + data)

    out = average(tmp_path, save, ".safetensors")
    with safe_open(out, "pt") as file:
        assert file.get_slice("base").get_dtype() == "F6_E3M2"
        assert file.get_tensor("bias").item() == 2
    assert out.read_bytes().endswith(bytes([7] * 6))
    with pytest.raises(ValueError, match="seems to be quantized"):
        average(tmp_path, lambda v, path: save(v, path, 1), ".safetensors", "other.safetensors")


def test_a_distributed_checkpoint_in_safetensors_form(tmp_path):
    def save(value, path):
        writer = dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS)
        content = {"model": state(value), "step": torch.tensor(value), "name": "run"}
        dcp.save(content, storage_writer=writer)

    loaded = {"model": state(0), "name": ""}
    dcp.load(loaded, checkpoint_id=average(tmp_path, save))
    torch.testing.assert_close(loaded["model"], state(2))
    assert loaded["name"] == "run"
    assert open_checkpoint(tmp_path / "step-3").step == 3


class RowsOfRank(dcp.DefaultSavePlanner):
    """Plans what one of two ranks would save, so that torch writes its file in this process."""

    def __init__(self, rank):
        super().__init__()
        self.rank = rank

    def create_global_plan(self, plans):
        plans, metadata = super().create_global_plan(plans)
        for place, item in enumerate(plans[0].items):
            whole = item.tensor_data
            offsets = torch.Size([self.rank * whole.size[0], 0])
            chunk = dcp.ChunkStorageMetadata(offsets, whole.size)
            data = TensorWriteData(chunk, whole.properties, whole.size)
            plans[0].items[place] = dcp.WriteItem(item.index, WriteItemType.SHARD, tensor_data=data)
        return plans, metadata


def save_by_rank(value, path):
    path.mkdir()
    for rank, rows in enumerate(state(value)["weight"].chunk(2)):
        writer = dcp.HuggingFaceStorageWriter(str(path / "own"), save_distributed=True)
        dcp.save({"weight": rows.clone()}, storage_writer=writer, planner=RowsOfRank(rank))
        (file,) = (path / "own").iterdir()
        file.rename(path / file.name.replace("shard-00001", f"shard-0000{rank + 1}"))
        (path / "own").rmdir()


def test_safetensors_shards_of_each_rank(tmp_path):
    loaded, out = {"weight": torch.zeros(4, 3)}, average(tmp_path, save_by_rank)
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(out)))
    assert loaded["weight"].equal(state(2)["weight"])
    assert (
        ema.read_checkpoint(out, torch.nn.Linear(3, 4, False)).raw["weight"].equal(loaded["weight"])
    )
    min(out.iterdir()).unlink()
    with pytest.raises(ValueError, match="only a part of weight"):
        open_checkpoint(out)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_newer_pickle_protocol_is_named(tmp_path, protocol, zipped):
    path = tmp_path / "model.pt"
    torch.save(state(1), path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=f"saved with pickle protocol {protocol}.*torch.load"):
        open_checkpoint(path)


def test_dill_is_named_only_where_it_matters(tmp_path):
    dill, path = pytest.importorskip("dill"), tmp_path / "model.pt"
    torch.save(state(1), path, pickle_module=dill)
    assert open_checkpoint(path).weights.keys() == {"weight", "bias"}
    torch.save({"model": state(1), "schedule": lambda step: 1}, path, pickle_module=dill)
    with pytest.raises(ValueError, match="saved with dill"):
        open_checkpoint(path)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "__0_0.distcp"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_placeholder_for_the_weights_is_named(tmp_path, name, text, cause):
    if name.endswith(".distcp"):
        dcp.save(state(1), checkpoint_id=tmp_path)
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name} .*{cause}"):
        open_checkpoint(tmp_path)
