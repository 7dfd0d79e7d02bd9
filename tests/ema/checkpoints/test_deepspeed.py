"""DeepSpeed's checkpoints. tests/trainers/deepspeed_run.py had the library write these."""

import shutil
import zipfile

import pytest
import torch
from safetensors.torch import load_file

import ema
from ema import unpickling
from ema.checkpoints import lazy, signs
from ema.checkpoints.reader import open_checkpoint
from tests.cli import ROOT
from tests.trainers.deepspeed_run import RUNS, Model

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoints differ too little")
FIXTURES = ROOT / "tests/fixtures/trainers"


def tag(run, step):
    return FIXTURES / f"deepspeed-{run}/run/global_step{step}"


def live(run, step):
    saved = load_file(FIXTURES / f"deepspeed-{run}/expected.safetensors")
    return {name[2:]: tensor for name, tensor in saved.items() if name.startswith(f"{step}/")}


def mean(first, last):
    return {
        name: ((first[name].double() + t) / 2).to(t.dtype) if t.is_floating_point() else t
        for name, t in last.items()
    }


def weights_of(path):
    return {name: tensor.load() for name, tensor in open_checkpoint(path).weights.items()}


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def edit(path, change):
    content = unpickling.load(path)
    change(content)
    with path.open("wb") as file:
        unpickling.save(content, file)


@pytest.fixture
def copied(tmp_path):
    return lambda run, step: shutil.copytree(tag(run, step), tmp_path / f"global_step{step}")


@pytest.mark.parametrize("run", RUNS)
def test_a_tag_has_the_live_engines_weights(run):
    checkpoint = open_checkpoint(tag(run, 1))
    assert checkpoint.step == 1
    assert checkpoint.weights["head.weight"] is checkpoint.weights["embed.weight"]
    same(weights_of(tag(run, 1)), live(run, 1))


@pytest.mark.parametrize("run", RUNS)
def test_the_output_holds_the_average_in_every_copy_and_no_moments(run, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "CHUNK_SIZE", 4)  # so that chunks start inside partitions
    ema.average_checkpoints([tag(run, 1), tag(run, 2)]).save(tmp_path / "out")
    expected = mean(live(run, 1), live(run, 2))
    same(weights_of(tmp_path / "out"), expected)
    written = sorted((tmp_path / "out/global_step2").iterdir())
    assert [file.name for file in written] == sorted(file.name for file in tag(run, 2).iterdir())
    for file in written:
        assert zipfile.ZipFile(file).testzip() is None
        content = unpickling.load(file)
        assert not any("exp_avg" in keys for keys, _ in signs.walk(content))
        for name, tensor in content.get("module", {}).items():
            if tensor.numel():
                same(tensor, expected[name].to(tensor.dtype))


@pytest.mark.parametrize("runs", [("zero3-fp32", "zero2-bf16"), ("zero0-fp32", "zero3-bf16")])
def test_sources_may_differ_in_stage_and_ranks(runs, tmp_path):
    ema.average_checkpoints([tag(runs[0], 1), tag(runs[1], 2)]).save(tmp_path / "out.safetensors")
    same(load_file(tmp_path / "out.safetensors"), mean(live(runs[0], 1), live(runs[1], 2)))


def test_a_save_folder_is_read_as_its_latest_tag():
    found = ema.read_checkpoint(tag("zero3-fp32", 2).parent, Model())
    same(found.raw, live("zero3-fp32", 2))


def test_a_trainers_checkpoints_keep_their_files_and_prefer_whole_weights(tmp_path):
    for step in (1, 2):
        folder = tmp_path / f"run/checkpoint-{step}"
        shutil.copytree(tag("zero3-bf16", step), folder / f"global_step{step}")
        (folder / "latest").write_text(f"global_step{step}")
        (folder / "zero_to_fp32.py").write_text("# theirs")
        (folder / "config.json").write_text("{}")
    ema.average_checkpoints(sorted((tmp_path / "run").iterdir())).save(tmp_path / "out")
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"global_step2", "latest", "zero_to_fp32.py", "config.json"}
    torch.save({"whole": torch.ones(2)}, folder / "pytorch_model.bin")
    assert list(open_checkpoint(folder).weights) == ["whole"]


def test_the_programs_own_tensors_are_averaged_or_kept(copied, tmp_path):
    tags, name = [copied("zero2-fp32", step) for step in (1, 2)], "mp_rank_00_model_states.pt"
    for step, folder in enumerate(tags, 1):
        own = {"teacher": {"weight": torch.full([3], 1.0 * step)}, "seen": torch.tensor([step, 7])}
        edit(folder / name, lambda content, own=own: content.update(own))
    ema.average_checkpoints(tags).save(tmp_path / "out")
    content = unpickling.load(tmp_path / "out/global_step2" / name)
    assert content["teacher"]["weight"].tolist() == [1.5] * 3
    assert content["seen"].tolist() == [2, 7]


def test_below_stage_3_the_model_file_is_enough(copied):
    folder = copied("zero2-bf16", 1)
    for file in folder.glob("*optim_states.pt"):
        file.unlink()
    weights = weights_of(folder)
    same(weights, {k: t.to(weights[k].dtype) for k, t in live("zero2-bf16", 1).items()})


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("zero3-fp32", "zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("zero3-fp32", "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("zero3-fp32", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("zero2-bf16", "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_missing_file_is_named(copied, run, name):
    folder = copied(run, 1)
    (folder / name).unlink()
    with pytest.raises(ValueError, match=f"{name} is missing"):
        open_checkpoint(folder)


def test_a_rank_of_another_save_is_refused(copied):
    folder, name = copied("zero1-fp32", 1), "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(tag("zero2-fp32", 1) / name, folder)
    with pytest.raises(ValueError, match="do not fit together"):
        open_checkpoint(folder)


def test_one_ranks_file_is_refused():
    with pytest.raises(ValueError, match=r"one rank's part.*name .*global_step1$"):
        open_checkpoint(tag("zero3-fp32", 1) / "zero_pp_rank_0_mp_rank_00_model_states.pt")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert parallelism"),
        ("offloaded_tensors", "NVMe"),
        ("zero", "universal"),
    ],
)
def test_what_is_not_supported_is_refused_by_its_cause(copied, name, cause):
    folder = copied("zero1-fp32", 1)
    (folder / name).touch()
    with pytest.raises(ValueError, match=f"{name} comes from .*{cause}"):
        open_checkpoint(folder)
