"""`ema.compat` against torch_ema."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch_ema
from torch import nn
from torch.testing import assert_close

import ema
from tests.helpers import assert_same, net, snapshot, train_step

OURS = ema.compat.ExponentialMovingAverage
KINDS = OURS, torch_ema.ExponentialMovingAverage


def in_order(model):
    return [p.detach() for p in model.parameters()]


@pytest.mark.parametrize("warm", [False, True])
def test_compat_is_torch_ema(warm):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ours, theirs = (kind(model.parameters(), 0.9, use_num_updates=warm) for kind in KINDS)
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))
    for step in range(12):
        train_step(model, optimizer)
        if step == 4:
            ours.decay = theirs.decay = 0.5
        if step == 6:
            states = ours.state_dict(), copy.deepcopy(theirs.state_dict())
            ours, theirs = (kind(model.parameters(), 0.1) for kind in KINDS)
            ours.load_state_dict(states[1])
            theirs.load_state_dict(states[0])
        if step == 8:
            ours.shadow_params[0].zero_()
            theirs.shadow_params[0].zero_()
            ours = copy.deepcopy(ours)
        ours.update(model.parameters() if step % 2 else None)
        theirs.update()
        assert_close(ours.state_dict(), theirs.state_dict())
    raw = snapshot(model)
    with ours.average_parameters(), ours.average_parameters():
        assert_close(in_order(model), theirs.shadow_params)
    ours.store()
    ours.copy_to()
    ours.restore()
    assert_same(snapshot(model), raw)


def test_compat_averages_half_precision_in_float32():
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    avg = ema.compat.ExponentialMovingAverage([weight], 0.9999, use_num_updates=False)
    avg.to(dtype=torch.bfloat16)
    weight.data.fill_(2)
    for _ in range(2000):
        avg.update()
    assert avg.shadow_params[0][0].item() == pytest.approx(1.1813, abs=1e-4)


def test_a_state_stays_as_it_was_saved():
    model = net()
    avg = OURS(model.parameters(), 0.5)
    state, before = avg.state_dict(), copy.deepcopy(avg.shadow_params)
    advance(avg, model)
    assert_close(state["shadow_params"], before)


def advance(avg, model):
    for parameter in model.parameters():
        parameter.data.add_(1)
    avg.update()


def holds_the_list_and_a_tensor(avg, model):
    held = avg.shadow_params, avg.shadow_params[0]
    advance(avg, model)
    return held


def holds_them_across_a_load(avg, model):
    before, state = avg.shadow_params, copy.deepcopy(avg.state_dict())
    advance(avg, model)
    avg.load_state_dict(state)
    return before, state, holds_the_list_and_a_tensor(avg, model)


def holds_them_across_a_move(avg, model):
    first = avg.shadow_params[0]
    avg.to("cpu")
    advance(avg, model)
    avg.store()
    avg.to(dtype=torch.float64)
    return first, avg.collected_params[0].itemsize, holds_the_list_and_a_tensor(avg, model)


def edits_them(avg, model):
    advance(avg, model)
    avg.shadow_params[0].mul_(2)
    avg.shadow_params[1].data.fill_(3)
    advance(avg, model)
    avg.shadow_params[2].data = torch.full_like(avg.shadow_params[2], 5)
    advance(avg, model)
    avg.shadow_params[3] = mine = torch.zeros_like(avg.shadow_params[3])
    return mine


def assigns_them(avg, model):
    advance(avg, model)
    avg.shadow_params = mine = [p.detach().clone() for p in model.parameters()]
    return mine, avg.shadow_params is mine, vars(avg)["shadow_params"] is mine


def averages_into_another_model(avg, model):
    other = copy.deepcopy(model)
    avg.shadow_params = list(other.parameters())
    return other.state_dict(), other[0].weight.dtype == model[0].weight.dtype


def copies_it(avg, model):
    advance(avg, model)
    shallow, deep = copy.copy(avg), copy.deepcopy(avg)
    advance(shallow, model)
    advance(deep, model)
    advance(deep, model)
    return [(each.shadow_params, each.num_updates) for each in (shallow, deep)]


def uses_it_inside_a_block(avg, model):
    advance(avg, model)
    with avg.average_parameters():
        avg.update()
        avg.collected_params[0].data.zero_()
        return snapshot(model)


def replaces_the_parameters(avg, model):
    advance(avg, model)
    model[0].weight.data = torch.zeros_like(model[0].weight)
    advance(avg, model)
    model[3].bias = nn.Parameter(torch.zeros_like(model[3].bias))
    avg._params_refs = [weakref.ref(p) for p in model.parameters()]
    return avg._get_parameters(None)


def loads_another_shape_and_mends_it(avg, model):
    state = copy.deepcopy(avg.state_dict())
    state["shadow_params"][-1] = torch.arange(5, dtype=torch.float64)
    avg.load_state_dict(state)
    avg.shadow_params[-1] = avg.shadow_params[-1][:2]


def lets_the_warm_up_set_the_decay(avg, model):
    avg.decay, avg.num_updates = 2, 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "program",
    [
        holds_the_list_and_a_tensor,
        holds_them_across_a_load,
        holds_them_across_a_move,
        edits_them,
        assigns_them,
        averages_into_another_model,
        copies_it,
        uses_it_inside_a_block,
        replaces_the_parameters,
        loads_another_shape_and_mends_it,
        lets_the_warm_up_set_the_decay,
    ],
)
def test_a_program_sees_no_difference(program, dtype):
    start, seen = net().to(dtype), []
    for kind in KINDS:
        model = copy.deepcopy(start)
        avg = kind(model.parameters(), 0.5)
        held = program(avg, model)
        advance(avg, model)
        advance(avg, model)
        seen.append((held, avg.state_dict(), model.state_dict()))
    if dtype == torch.float32:
        assert_close(*seen)
    else:
        assert_close(*seen, check_dtype=False, atol=0.02, rtol=0)


def test_assigned_half_precision_averages_are_widened():
    model = net().bfloat16()
    avg = OURS(model.parameters(), 0.5)
    avg.shadow_params = [p.detach().clone() for p in model.parameters()]
    avg.update()
    assert {value.dtype for value in avg.shadow_params} == {torch.float32}


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle, through_torch_save])
def test_a_copy_made_with_the_model_follows_the_new_model(duplicate, order, dtype):
    model = net().to(dtype)
    avg = OURS(model.parameters(), 0.5)
    advance(avg, model)
    avg.store()
    new_model, new = duplicate((model, avg)[::order])[::order]
    before = snapshot(model), copy.deepcopy(avg.state_dict())
    advance(new, new_model)
    new.copy_to()
    assert_same((snapshot(model), avg.state_dict()), before)
    advance(avg, model)
    avg.copy_to()
    assert_same((snapshot(new_model), new.state_dict()), (snapshot(model), avg.state_dict()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_average_outlives_its_model(dtype):
    model = net().to(dtype)
    avg = OURS(model.parameters(), 0.5)
    avg.update()
    alone, memory = through_pickle(avg), weakref.ref(model[0].weight.untyped_storage())
    gc.collect()  # torch 2.9's save leaves a cycle that holds what it saved
    del model
    assert memory() is None
    alone.load_state_dict(avg.state_dict())
    with pytest.raises(ValueError, match="no longer exist"):
        alone.update()
    alone.copy_to((other := net()).parameters())
    assert_same(in_order(other), avg.shadow_params)


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_calls_a_subclass(kind):
    calls = []

    class Logged(kind):
        def store(self, parameters=None):
            calls.append("store")
            super().store(parameters)

        def restore(self, parameters=None):
            calls.append("restore")
            super().restore(parameters)

    model = net()
    with Logged(model.parameters(), 0.5).average_parameters():
        calls.append("body")
    assert calls == ["store", "body", "restore"]


def test_no_parameters_and_wrong_ones():
    with pytest.warns(UserWarning, match="parameters is empty"):
        avg = OURS([], 0.5)
    avg.update()
    assert avg.num_updates == 1
    with pytest.raises(ValueError, match="got 6 parameters for 0 averages"):
        avg.update(net().parameters())
    avg = OURS([torch.zeros(2, dtype=torch.bfloat16)], 0.5)
    with pytest.raises(ValueError, match=r"shape \(3,\), but its average has \(2,\)"):
        avg.update([torch.zeros(3, dtype=torch.bfloat16)])
