"""An average that a run saved beside its weights gets the same values in the output as they do."""

import copy

import ema_pytorch
import pytest
import torch
import torch_ema
from diffusers.training_utils import EMAModel
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import ema
from ema.checkpoints import signs
from tests.ema.checkpoints.kinds import saved_as
from tests.ema.checkpoints.test_layouts import LAYOUTS, in_order, parameters, prefixed
from tests.helpers import net, snapshot

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*share no starting point"),
    pytest.mark.usefixtures("in_an_empty_folder"),
]


def of_torch_ema(model):
    return torch_ema.ExponentialMovingAverage(model.parameters(), 0.9).state_dict()


def of_ema_pytorch(raw, average):
    return ema_pytorch.EMA(raw, ema_model=average).state_dict()


BESIDE_THE_MODEL = [
    lambda r, a: of_torch_ema(a),
    lambda r, a: EMAModel(a.parameters()).state_dict(),
    lambda r, a: {"decay": 0.9, "ema_parameters": in_order(a)},
    lambda r, a: ema.StateDictEMA(a, 0.9).state_dict(),
    of_ema_pytorch,
]
CONTENTS = [
    *(lambda r, a, of=of: {"model": snapshot(r), "ema": of(r, a)} for of in BESIDE_THE_MODEL),
    of_ema_pytorch,
    # LSGM's average is in its optimizer, which the output does not have.
    *(content for name, content, has_raw, *_ in LAYOUTS if has_raw and name != "lsgm"),
]


def layers():
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))


def matrices(content):
    tensors = (value for _, value in signs.walk(content) if isinstance(value, torch.Tensor))
    return [tensor for tensor in tensors if tensor.dim() > 1]


def moved(model):
    model = copy.deepcopy(model)
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def mean(models):
    return [sum(each) / len(models) for each in zip(*map(in_order, models), strict=True)]


def run_of(model, content):
    """Saves three checkpoints, and returns their raw models and their averages."""
    raws, averages = ([moved(model) for _ in range(3)] for _ in range(2))
    saved_as("1.pt 2.pt 3.pt", lambda index: content(raws[index], averages[index]))
    return raws, averages


@pytest.mark.parametrize("content", CONTENTS)
def test_in_every_known_layout(content):
    raws, _ = run_of(net(), content)
    ema.average_checkpoints(".", steps=[1, 2, 3]).save("out.pt")
    found = ema.read_checkpoint("out.pt", net())
    for state in (found.raw, found.weights or found.raw):  # an average in the optimizer is gone
        assert_close(list(parameters(state).values()), mean(raws))


def test_a_list_can_be_asked_for_and_has_a_tied_weight_once():
    model = layers()
    model[2].weight = model[0].weight
    _, averages = run_of(model, lambda r, a: {"model": snapshot(r), "ema": of_torch_ema(a)})
    ema.average_checkpoints(".", steps=[1, 2, 3], weights="ema/shadow_params").save("out.pt")
    model.load_state_dict((out := torch.load("out.pt"))["model"])
    assert_close([in_order(model), out["ema"]["shadow_params"]], [mean(averages)] * 2)


def test_a_list_of_the_whole_state_dict():
    run_of(net(), lambda r, a: {"model": snapshot(r), "ema": list(snapshot(a).values())})
    ema.average_checkpoints(".", steps=[1, 2, 3]).save("out.pt")
    out = torch.load("out.pt")
    assert_close(out["ema"], list(out["model"].values()))


@pytest.mark.parametrize("last", [1, 3])
def test_a_list_of_the_trained_weights_alone(last):
    def content(raw, average):
        return {"model": snapshot(raw), "ema": in_order(average[1])}

    model = layers().requires_grad_(False)
    model[1].requires_grad_(True)
    raws, _ = run_of(model, content)
    ema.average_checkpoints(".", steps=[1, 2, 3], last=last).save("out.pt")
    assert_close(torch.load("out.pt")["ema"], mean(raws[-last:])[2:4])


@pytest.mark.parametrize(
    "content",
    [
        lambda r, a, other: {"state_dict": other | prefixed("unet.", r), "ema": snapshot(a)},
        lambda r, a, other: {"state_dict": other | prefixed("unet.", r) | prefixed("ema.", a)},
        lambda r, a, other: {"vae": other, "unet": snapshot(r), "ema": snapshot(a)},
        lambda r, a, other: {"vae": other, "unet": snapshot(r), "ema": of_torch_ema(a)},
        lambda r, a, other: {"vae": other, "unet": snapshot(r), "ema": of_ema_pytorch(r, a)},
    ],
)
def test_an_average_of_one_of_several_models(content):
    other = prefixed("vae.", layers())
    raws, _ = run_of(layers(), lambda raw, average: content(raw, average, other))
    ema.average_checkpoints(".", steps=[1, 2, 3]).save("out.pt")
    found, expected = matrices(torch.load("out.pt")), mean(raws)[::2]
    assert_close(found, matrices(other) + expected * (len(found) // 3 - 1))


def test_an_average_inside_a_tiny_model():
    raws, _ = run_of(net(), lambda r, a: prefixed("unet.", r) | prefixed("ema.module.", a))
    found = matrices(ema.average_checkpoints(".", steps=[1, 2, 3]).weights)
    assert_close(found, matrices(mean(raws)) * 2)


def test_a_frozen_copy_is_not_what_an_average_is_of():
    def content(raw, average):
        return prefixed("reference.", start) | prefixed("unet.", raw) | prefixed("ema.", average)

    raws, _ = run_of(start := layers(), content)
    found = matrices(ema.average_checkpoints(".", steps=[1, 2, 3]).weights)
    assert_close(found, in_order(start)[::2] + mean(raws)[::2] * 2)


@pytest.mark.parametrize("wanted", [None, "ema"])
@pytest.mark.parametrize("other", ["teacher", "ref_model", "discriminator"])
def test_no_other_model_is_taken_for_the_raw_weights(other, wanted):
    def content(raw, average):
        model = moved(unrelated) if other == "discriminator" else start
        saved.append({"ema": snapshot(average), other: snapshot(model)})
        return saved[-1]

    start, unrelated, saved = layers(), layers(), []
    run_of(start, content)
    ema.average_checkpoints(".", steps=[1, 2, 3], weights=wanted).save("out.pt")
    expected = [sum(each) / 3 for each in zip(*map(matrices, saved), strict=True)]
    assert_close(matrices(torch.load("out.pt")), expected)


def test_a_frozen_teacher_inside_an_average_stays():
    def content(raw, average):
        both = prefixed("student.", average) | prefixed("teacher.", teacher)
        return {"model": snapshot(raw), "ema": both}

    _, averages = run_of(teacher := layers(), content)
    ema.average_checkpoints(".", steps=[1, 2, 3], weights="ema").save("out.pt")
    assert_close(matrices(torch.load("out.pt")), mean(averages)[::2] * 2 + in_order(teacher)[::2])


@pytest.mark.parametrize(
    "layer",
    [
        lambda body: layers(),
        lambda body: copy.deepcopy(body[0]),
        lambda body: nn.ParameterList([p.clone() for p in body[0].parameters()]),
    ],
)
def test_a_layer_called_ema_is_no_average(layer):
    model = nn.ModuleDict({"body": (body := layers()), "ema": layer(body)})
    raws, _ = run_of(model, lambda raw, _: snapshot(raw))
    ema.average_checkpoints(".", steps=[1, 2, 3]).save("out.pt")
    assert_close(list(torch.load("out.pt").values()), mean(raws))


def test_sparse_weights_beside_a_list_are_refused_as_such():
    def content(raw, average):
        return {"model": snapshot(raw) | {"x": torch.eye(2).to_sparse()}, "ema": in_order(average)}

    run_of(layers(), content)
    with pytest.raises(ValueError, match="x is sparse"):
        ema.average_checkpoints(".")


def test_adams_moments_are_no_average_of_the_weights():
    def content(raw, _):
        return {"model": snapshot(raw), "exp_avg": list(map(torch.randn_like, in_order(raw)))}

    raws, _ = run_of(layers(), content)
    ema.average_checkpoints(".", steps=[1, 2, 3]).save("out.pt")
    assert_close(list(torch.load("out.pt")["model"].values()), mean(raws))


@pytest.mark.parametrize("key", ["model", "unet"])
@pytest.mark.parametrize("order", [(0, 2, 4, 1, 3, 5), (2, 3, 0, 1, 4, 5), (0, 1, 2, 3)])
def test_a_list_in_an_unknown_order_is_not_passed_off_as_the_average(key, order):
    def content(raw, average):
        return {key: snapshot(raw), "ema": [in_order(average)[index] for index in order]}

    raws, averages = run_of(layers(), content)
    average = ema.average_checkpoints("?.pt", steps=[1, 2, 3])
    with pytest.raises(ValueError, match=r"ema in 3.pt .* cannot be matched.* `weights` to ema"):
        average.save("out.pt")
    average.save("out.safetensors")
    flat = {name.removeprefix("unet."): t for name, t in load_file("out.safetensors").items()}
    assert_close(flat, dict(zip(snapshot(raws[0]), mean(raws), strict=True)))
    ema.average_checkpoints("?.pt", steps=[1, 2, 3], weights="ema").save("out.pt")
    assert_close(torch.load("out.pt")["ema"], [mean(averages)[index] for index in order])
