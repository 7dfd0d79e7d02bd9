"""Checkpoints with several sets of weights."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import ema
from ema.checkpoints import open_checkpoint, signs
from tests.ema.checkpoints.kinds import saved_as
from tests.helpers import assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.usefixtures("in_an_empty_folder"),
]


def state(value, prefix=""):
    return {
        f"{prefix}weight": torch.full([2, 2], 1.0 * value),
        f"{prefix}bias": torch.full([2], 1.0 * value),
    }


def values(content):
    tensors = (value for _, value in signs.walk(content) if isinstance(value, torch.Tensor))
    return {float(tensor.mean()) for tensor in tensors if tensor.dim()}


LAYOUTS = {  # by the average's name, a checkpoint of raw and averaged weights
    "state_dict_ema": lambda raw, avg: {"state_dict": state(raw), "state_dict_ema": state(avg)},
    "model_avg": lambda raw, avg: {
        "model": state(raw),
        "model_avg": state(avg),
        "batch_idx_train": raw,
    },
    "params_ema": lambda raw, avg: {"params": state(raw), "params_ema": state(avg)},
    "teacher": lambda raw, avg: {"student": state(raw, "module."), "teacher": state(avg)},
    "extra_state/ema": lambda raw, avg: {"model": state(raw), "extra_state": {"ema": state(avg)}},
    "state_dict": lambda raw, avg: {"state_dict": state(avg), "current_model_state": state(raw)},
    "ema_net": lambda raw, avg: {"state_dict": state(raw, "net.") | state(avg, "ema_net.module.")},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_whichever_set_a_library_loads_is_the_average_that_was_asked_for(name):
    paths = saved_as("1.pt 2.pt 3.pt", lambda index: LAYOUTS[name](index, 10 * index))
    for wanted, expected in {None: 1, "raw": 1, name: 10}.items():
        average = ema.average_checkpoints(paths, weights=wanted)
        average.save(like := f"{expected}-{wanted is None}.pt")
        average.save(flat := f"{expected}-{wanted is None}.safetensors")
        assert values([torch.load(like), load_file(flat), average.weights]) == {expected}
        assert torch.load(like).keys() == LAYOUTS[name](0, 0).keys()
        assert name in str(average.notes)
    with pytest.raises(ValueError, match=f"no weights called nothing; set `weights` to .*{name}"):
        ema.average_checkpoints(paths, weights="nothing")


@pytest.mark.parametrize("kind", ["files", "distributed"])
@pytest.mark.parametrize("take_average", [False, True])
def test_an_average_elsewhere_in_a_folder(tmp_path, kind, take_average):
    for step in (1, 3):
        if kind == "distributed":
            dcp.save({"model": state(step), "ema": state(10 * step)}, checkpoint_id=f"step-{step}")
            continue
        for part, value in {"unet": step, "unet_ema": 10 * step}.items():
            (folder := tmp_path / f"step-{step}" / part).mkdir(parents=True)
            save_file(state(value), folder / "diffusion_pytorch_model.safetensors")
    name = {"files": "unet_ema", "distributed": "ema"}[kind] if take_average else None
    ema.average_checkpoints("step-*", weights=name).save("out")
    out = open_checkpoint(tmp_path / "out")
    tensors = [tensor.load() for tensor in (out.weights | out.extras).values()]
    assert len(tensors) == 4 and values(tensors) == {20 if take_average else 2}


def test_other_models_are_averaged_on_their_own_and_never_dropped_without_a_word():
    def content(index):
        others = {"generator": state(10 * index), "target": state(100 * index)}
        return {"model": state(index), **others}

    paths = saved_as("1.pt 2.pt 3.pt", content)
    (average := ema.average_checkpoints(paths)).save("out.pt")
    assert_same(torch.load("out.pt"), content(1))
    assert_same(average.weights, state(1))
    assert "left out of a file of the weights alone: generator, target" in str(average.notes)
    ema.average_checkpoints(paths, weights="generator").save("out.safetensors")
    assert_same(load_file("out.safetensors"), state(10))


def test_each_of_two_models_goes_with_its_own_average():
    def content(index):
        sets = {"G": 1, "D": 2, "D_ema": 3, "G_ema": 4}
        return {key: state(factor * index) for key, factor in sets.items()}

    ema.average_checkpoints(saved_as("1.pt 2.pt 3.pt", content)).save("out.pt")
    assert [values(each) for each in torch.load("out.pt").values()] == [{1}, {2}, {2}, {1}]


@pytest.mark.parametrize(
    ("one", "other"), [("fc", "ema"), ("fc", "fc_avg"), ("student", "teacher")]
)
def test_a_layer_is_no_average_of_another(one, other):
    def content(index):
        return state(index, f"{one}.") | state(10 * index, f"{other}.")

    assert_same(ema.average_checkpoints(saved_as("1.pt 2.pt 3.pt", content)).weights, content(1))


@pytest.mark.parametrize(("last", "student"), [(3, 1), (1, 2)])
def test_a_frozen_teacher_stays(last, student):
    paths = saved_as("1.pt 2.pt 3.pt", lambda index: LAYOUTS["teacher"](index, 7))
    ema.average_checkpoints(paths, last=last).save("out.pt")
    assert_same(torch.load("out.pt"), LAYOUTS["teacher"](student, 7))


def test_a_set_that_the_last_checkpoint_lacks_is_named():
    paths = saved_as("1.pt 2.pt", lambda i: {"model": state(i)} | ({} if i else {"head": state(5)}))
    assert "the last checkpoint lacks them: head/weight" in str(
        ema.average_checkpoints(paths).notes
    )


@pytest.mark.parametrize("name", ["model_avg", "params_ema", "teacher"])
def test_read_checkpoint_goes_by_the_same_names(name):
    content, model = LAYOUTS[name](1, 2), torch.nn.Linear(2, 2)
    torch.save(content, "both.pt")
    torch.save({name: content[name]}, "alone.pt")
    both, alone = (ema.read_checkpoint(path, model) for path in ("both.pt", "alone.pt"))
    assert_same(
        [both.raw, both.weights, alone.raw, alone.weights], [state(1), state(2), None, state(2)]
    )
