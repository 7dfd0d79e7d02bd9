"""Reading averages: applied, copy_to, store and restore, module."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import ema
from tests.helpers import assert_same, net, ones, snapshot, train_step

pytestmark = pytest.mark.usefixtures("any_size", "either_way")


@pytest.fixture(params=[False, True], ids=["backup", "in place"])
def either_way(request, monkeypatch):
    monkeypatch.setitem(ema.Average.applied.__kwdefaults__, "in_place", request.param)
    return request.param


@pytest.fixture
def moved(rig):
    r = rig(net(), [0.5, 0.9])
    r.model(torch.randn(8, 4))
    r.wander()
    return r


def test_everything_comes_back_after_nesting_and_an_exception(moved):
    avg, model = moved.avg, moved.model
    raw, state, (fast, slow) = snapshot(model), avg.state_dict(), map(avg.weights, avg.names)
    with pytest.raises(ZeroDivisionError), avg.applied():
        assert_same(snapshot(model), fast)
        with avg.applied("ema-0.9"):
            assert_same(snapshot(model), slow)
            assert_same(avg.weights(), fast)
        assert_same(snapshot(model), fast)
        assert_same(avg.state_dict(), state)
        model(torch.randn(8, 4))  # in training mode, so it writes to the statistics
        raise ZeroDivisionError
    assert_same(snapshot(model), raw)
    assert_same(avg.state_dict(), state)


def test_updating_while_applied_is_an_error(moved):
    other = ema.StateDictEMA(moved.model)
    own = (moved.step, moved.avg.sync, moved.avg.copy_to, moved.avg.store)
    for action in (*own, other.update, other.copy_to):
        with moved.avg.applied(), pytest.raises(RuntimeError, match="leave applied"):
            action()
    moved.step()


def test_a_cast_inside_changes_nothing(moved):
    moved.model(torch.randn(8, 4)).sum().backward()
    raw, state = snapshot(moved.model), moved.avg.state_dict()
    with moved.avg.applied():
        moved.model.half()
    moved.avg.module().half()
    for tensor in moved.avg.weights().values():
        tensor.zero_()
    assert_same(snapshot(moved.model), raw)
    assert_same(moved.avg.state_dict(), state)
    assert moved.model[0].weight.grad.dtype == torch.float32


def test_writing_to_applied_weights_is_harmless_or_loud(moved, either_way):
    raw, state = snapshot(moved.model), moved.avg.state_dict()

    def write():
        with moved.avg.applied(), torch.no_grad():
            moved.model[0].weight.zero_()

    if not either_way:
        write()
        assert_same(moved.avg.state_dict(), state)
    else:
        with pytest.raises(RuntimeError, match=r"0\.weight changed in place"):
            write()
    assert_same(snapshot(moved.model), raw)


@pytest.mark.parametrize("write", ["fused step", "through data"])
def test_a_write_that_autograd_does_not_count_is_harmless_or_loud(either_way, write):
    model = ones()
    avg, optimizer = ema.StateDictEMA(model), torch.optim.AdamW(model.parameters(), fused=True)
    model.weight.data.fill_(2)
    loud = pytest.raises(RuntimeError, match="weight changed in place")
    with loud if either_way else nullcontext(), avg.applied():
        if write == "fused step":
            train_step(model, optimizer, torch.ones(3))
        else:
            model.weight.data.neg_()
    assert model.weight.eq(2).all()
    assert either_way or avg.weights()["weight"].eq(1).all()


def test_an_embedding_that_renormalises_itself(rig):
    r = rig(nn.Embedding(5, 4, max_norm=0.1))
    r.wander()
    before = r.avg.weights()
    with r.avg.applied():
        r.model(torch.arange(5))
    assert_same(r.avg.weights(), before)


def test_a_weight_tied_to_its_transpose(rig):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 4))
    model[1].weight = nn.Parameter(model[0].weight.data.t())
    r = rig(model)
    r.wander()
    raw, weights = snapshot(model), r.avg.weights()
    with r.avg.applied():
        assert_same(snapshot(model), weights)
    assert_same(snapshot(model), raw)


def test_inside_autocast(rig):
    r = rig(ones(), 0.5)
    r.fill(3)
    r.step()
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [r.model(torch.ones(1, 3))[0, 0].item()]
        with r.avg.applied():
            outputs.append(r.model(torch.ones(1, 3))[0, 0].item())
        outputs.append(r.model(torch.ones(1, 3))[0, 0].item())
    assert outputs == [9, 6, 9]


def test_inside_cached_parametrizations(rig):
    r = rig(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    r.wander()
    raw, averaged = r.model.weight, r.avg.module().weight
    with nn.utils.parametrize.cached():
        assert_same(r.model.weight, raw)
        with r.avg.applied():
            assert_same(r.model.weight, averaged)
        assert_same(r.model.weight, raw)


def test_between_a_forward_and_its_backward(moved):
    model, inputs = moved.model, torch.randn(8, 4)
    twin = copy.deepcopy(model)
    outputs = model(inputs)
    with moved.avg.applied(), torch.no_grad():
        reference = model(inputs)
    (outputs - reference).square().sum().backward()
    (twin(inputs) - moved.avg.module().train()(inputs)).square().sum().backward()
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_backward_across_the_edge_is_refused(moved):
    with moved.avg.applied():
        loss = moved.model(torch.randn(8, 4)).square().sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_store_and_restore(moved):
    avg, raw = moved.avg, snapshot(moved.model)
    with pytest.raises(RuntimeError, match="call store"):
        avg.restore()
    avg.store()
    avg.copy_to(moved.model.parameters())
    with pytest.raises(RuntimeError, match="call restore"):
        moved.step()
    avg.copy_to()
    assert_same(snapshot(moved.model), avg.weights())
    for action in (moved.step, avg.store):
        with pytest.raises(RuntimeError, match="call restore"):
            action()
    avg.restore()
    assert_same(snapshot(moved.model), raw)


def test_copy_to_other_targets(moved):
    weights = moved.avg.weights("ema-0.9")
    for wrap in (lambda m: m, nn.DataParallel, nn.Module.parameters, nn.Module.named_parameters):
        moved.avg.copy_to(wrap(other := net()), "ema-0.9")
        assert all(torch.equal(p, weights[name]) for name, p in other.named_parameters())
    other = net()
    other[3] = nn.Linear(6, 3)
    before = snapshot(other)
    with pytest.raises(ValueError, match=r"3\.weight has shape \(3, 6\)"):
        moved.avg.copy_to(other)
    assert_same(snapshot(other), before)
    with pytest.raises(ValueError, match="differ in"):
        moved.avg.copy_to(ones())


def test_module_is_separate_frozen_and_current(moved):
    moved.model.temperature = 2
    twin = moved.avg.module()
    assert twin.temperature == 2 and not twin.training and moved.model.training
    assert not any(parameter.requires_grad for parameter in twin.parameters())
    assert_same(snapshot(twin), moved.avg.weights())


def test_an_unknown_name(moved):
    with pytest.raises(ValueError, match=r"there are ema-0\.5, ema-0\.9"):
        moved.avg.weights("ema-0.99")


def test_a_graph_from_a_block_is_refused_after_a_step_and_in_the_next_block(moved):
    def loss():
        with moved.avg.applied():
            return moved.model[3](torch.randn(8, 6, requires_grad=True)).sum()

    first, second = loss(), loss()
    with moved.avg.applied("ema-0.9"), pytest.raises(RuntimeError, match="inplace operation"):
        first.backward()
    with torch.no_grad():
        moved.model[3].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        second.backward()


def test_a_copy_and_a_state_made_inside_hold_the_averages(moved):
    state = moved.avg.state_dict()
    with moved.avg.applied("ema-0.9"):
        moved.model(torch.randn(8, 4))
        twin = copy.deepcopy(moved.avg)
        assert_same(moved.avg.state_dict(), state)
    assert_same(twin.state_dict()["averages"], state["averages"])


def test_it_decorates_a_function(moved):
    raw, read = snapshot(moved.model), moved.avg.applied()(lambda: snapshot(moved.model))
    assert_same([read(), read(), snapshot(moved.model)], [*[moved.avg.weights()] * 2, raw])
