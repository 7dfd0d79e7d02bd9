"""What is particular to each strategy."""

import collections
import copy
import gc
import subprocess
import sys
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import ema
from tests.helpers import assert_same, net, ones, train_step


def test_the_library_imports_neither_hydra_nor_the_trainer():
    code = "import ema, sys; assert not {'hydra', 'tasks', 'trainer'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_registry():
    @ema.register("biases")
    def biases(model, **options):
        return ema.StateDictEMA(model, include="*.bias", **options)

    assert ema.create("biases", net(), decay=0.5).names == ["ema-0.5"]
    with pytest.raises(ValueError, match="state_dict, parameter_list"):
        ema.create("nope", net())
    with pytest.raises(ValueError, match="exists"):
        ema.register("rollout")(biases)
    with pytest.raises(ValueError, match="pass a torch optimizer"):
        ema.create("optimizer_state", net())


def test_a_tree_comes_back_as_the_same_tree():
    pair = collections.namedtuple("Pair", "a b")
    tree = {"x": [torch.zeros(1), pair(torch.zeros(2), torch.tensor(1))], 3: ("text", None)}
    avg = ema.StateDictEMA(tree, 0.5)
    tree["x"][0] = torch.ones(1)
    tree["x"][1].a.fill_(2)
    avg.update()
    expected = {"x": [torch.tensor([0.5]), pair(torch.ones(2), torch.tensor(1))], 3: ("text", None)}
    assert_same(avg.weights(), expected)
    assert isinstance(avg.weights()["x"][1], pair)
    with avg.applied():
        assert_same(tree, expected)


@pytest.mark.parametrize("tree", [{"model": net()}, net().parameters(), {}, 5])
def test_what_is_no_tree_of_tensors_is_refused(tree):
    with pytest.raises(ValueError, match=r"(cannot|nothing to) average"):
        ema.StateDictEMA(tree)


@pytest.mark.parametrize("kind", [ema.ParameterListEMA, ema.RolloutEMA])
def test_iterables(kind):
    model = net()
    listed, named = kind(model.parameters(), 0.5), kind(model.named_parameters(), 0.5)
    before = model[0].bias.detach().clone()
    model.double()[0].bias.data += 2
    listed.update()
    named.update()
    torch.testing.assert_close(listed.weights()[1], before.double() + 1)
    assert_same(listed.weights(), list(named.weights().values()))
    listed.copy_to(other := net().double())
    assert_same(other[0].bias.data, named.weights()["0.bias"])
    list(used := model.parameters())
    with pytest.raises(ValueError, match="used up"):
        kind(used)


def test_only_trainable_parameters_are_held():
    model = net().requires_grad_(False)
    model[3].requires_grad_(True)
    avg = ema.ParameterListEMA(model, 0.5)
    assert list(avg.state_dict()["averages"]["ema-0.5"]) == ["3.weight", "3.bias"]
    assert list(avg.weights()) == list(model.state_dict())


@pytest.mark.parametrize("given", [lambda model: model, nn.Module.named_parameters])
def test_the_model_is_not_kept_alive(given):
    model = net()
    avg = ema.ParameterListEMA(given(model))
    avg.update()
    weight = avg.weights()["0.weight"]
    alive, memory = weakref.ref(model[0].weight), StorageWeakRef(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert alive() is None and memory.expired()
    assert_same(copy.deepcopy(avg).weights()["0.weight"], weight)
    avg.copy_to(other := net())
    assert_same(other[0].weight.data, weight)
    assert avg.state_dict()["step"] == 1
    with pytest.raises(RuntimeError, match="no longer exist"):
        avg.update()


CONTAINERS = {
    "list": lambda a, b: nn.ModuleList([a, b]),
    "sequence": lambda a, b: nn.Sequential(a, nn.ReLU(), b),
    "nested": lambda a, b: nn.ModuleDict({"a": a, "rest": nn.ModuleList([b])}),
    "parameters": lambda a, b: nn.ParameterList([a.weight, b.weight]),
}


@pytest.mark.parametrize("kind", [ema.ParameterListEMA, ema.RolloutEMA])
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_a_container_that_nobody_keeps(kind, container):
    a, b = ones(), ones()
    avg = kind(container(a, b), 0.5)
    gc.collect()
    b.weight.data.fill_(3)
    avg.update()
    with avg.applied():
        expected = container(a, b).state_dict()
        assert_same([avg.weights(), avg.module().state_dict()], [expected, expected])
        assert b.weight[0, 0] == 2
    b.double()
    avg.update()
    assert list(avg.weights().values())[-1][0, 0] == 2.5


def test_a_view_of_a_container_that_nobody_keeps():
    a, b = ones(), ones()
    avg = ema.ParameterListEMA(nn.Sequential(a, b), 0.5)
    view = avg.view()
    b.weight.data.fill_(3)
    for expected in (18, 22.5):
        avg.update()
        assert view(torch.ones(3)).tolist() == [expected] * 3


def test_the_parts_of_a_container_are_not_kept_alive():
    a, b = ones(), ones()
    avg = ema.ParameterListEMA(nn.Sequential(a, b), 0.5)
    b.weight.data.fill_(3)
    avg.update()
    assert avg.module()(torch.ones(3)).tolist() == [18] * 3
    memory = StorageWeakRef(b.weight.untyped_storage())
    del a, b
    gc.collect()
    assert memory.expired()
    assert avg.weights()["1.weight"][0, 0] == 2


def test_rollout_hard_sync_touches_only_the_first_average():
    model = ones()
    avg, seen = ema.RolloutEMA(model, [1.0, 0.5], sync_every=3), []
    for value in range(2, 9):
        model.weight.data.fill_(value)
        avg.update()
        seen.append(avg.weights()["weight"][0, 0].item())
    assert avg.acts and seen == [1, 1, 4, 4, 4, 7, 7]
    assert avg.weights("ema-0.5")["weight"][0, 0] == 7 + 2**-7
    assert ema.RolloutEMA(model, sync_every=3).decays == {"ema-1": 1.0}


@pytest.mark.parametrize("fused", [False, True])
def test_one_update_for_each_real_step(fused):
    model, scaler = net(), torch.GradScaler("cpu")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    avg = ema.OptimizerEMA(optimizer, model)
    for factor in (1, float("inf"), 1):
        for _ in range(4):
            scaler.scale(model(torch.randn(8, 4)).mean() * factor).backward()
            avg.update()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert avg.step == 2


def test_a_subclass_that_calls_its_parent_updates_once_at_the_end():
    class Clamped(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data.fill_(3)

    torch.optim.SGD(ones().parameters())  # which makes torch wrap the parent's step too
    optimizer = Clamped(ones().parameters())
    avg = ema.OptimizerEMA(optimizer, decay=0.5)
    optimizer.step()
    assert avg.step == 1 and avg.weights()[0][0, 0] == 2


@pytest.mark.parametrize("method", ["step", "second_step"])
def test_an_optimizer_that_steps_another_updates_once(method):
    class SAM(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base_optimizer = torch.optim.SGD(self.param_groups)

        def second_step(self):
            self.base_optimizer.step()

        def step(self):
            self.second_step()

    optimizer = SAM(ones().parameters())
    avg = ema.OptimizerEMA(optimizer)
    getattr(optimizer, method)()
    assert avg.step == 1


def test_a_compiled_step_updates():
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    avg, step = (
        ema.OptimizerEMA(optimizer, model, decay=0),
        torch.compile(optimizer.step, backend="eager"),
    )
    for _ in range(3):
        model(torch.randn(8, 4)).square().mean().backward()
        step()
    assert avg.step == 3
    assert_same(avg.weights(), model.state_dict())


def adam(model):
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1:].parameters()}]
    optimizer = torch.optim.Adam(groups)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


@pytest.mark.filterwarnings("error")
def test_the_optimizer_is_untouched_and_carries_the_averages():
    models = [model := net().bfloat16(), copy.deepcopy(model)]
    (optimizer, scheduler), (bare, bare_scheduler) = map(adam, models)
    avg = ema.OptimizerEMA(optimizer, model)
    for inputs in torch.randn(3, 8, 4).bfloat16():
        train_step(model, optimizer, inputs)
        train_step(models[1], bare, inputs)
        scheduler.step()
        bare_scheduler.step()
    state = optimizer.state_dict()
    assert_same({key: state[key] for key in ("state", "param_groups")}, bare.state_dict())
    loaded = ema.OptimizerEMA(bare, models[1], decay=0.1)
    with pytest.warns(UserWarning, match="changes decay"):
        bare.load_state_dict(state)
    assert_same(loaded.state_dict(), avg.state_dict())
    assert loaded.weights()["0.weight"].dtype == torch.float32


def test_an_optimizer_state_without_averages_says_so():
    model = ones()
    optimizer = torch.optim.SGD(model.parameters())
    plain, avg = optimizer.state_dict(), ema.OptimizerEMA(optimizer, model)
    model.weight.data.fill_(5)
    with pytest.warns(UserWarning, match="holds no averages"):
        optimizer.load_state_dict(plain)
    assert avg.weights()["weight"][0, 0] == 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimizer_that_was_loaded_before_its_average_existed_says_so(kind):
    def start(saved=None):
        optimizer = kind((model := net()).parameters())
        if saved:
            optimizer.load_state_dict(saved)
        return model, optimizer, ema.OptimizerEMA(optimizer, model)

    model, optimizer, _ = start()
    train_step(model, optimizer)
    model, optimizer, _ = start(saved := optimizer.state_dict())
    with pytest.warns(UserWarning, match="create it before you load the optimizer"):
        train_step(model, optimizer)
    model, optimizer, average = start(saved)
    average.load_state_dict(saved)
    train_step(model, optimizer)
    assert average.step == 2


def test_one_average_object_for_each_optimizer():
    optimizer = torch.optim.SGD(ones().parameters())
    first = ema.OptimizerEMA(optimizer)
    with pytest.raises(ValueError, match="already"):
        ema.OptimizerEMA(optimizer)
    first.detach()
    second = ema.OptimizerEMA(optimizer)
    optimizer.step()
    assert (first.step, second.step) == (0, 1)


def test_optimized_tensors_outside_the_model():
    model, temperature = ones(), nn.Parameter(torch.ones(1))
    avg = ema.OptimizerEMA(torch.optim.SGD([model.weight, temperature]), model, decay=1)
    temperature.data.fill_(2)
    with avg.applied():
        assert temperature.item() == 1
    assert list(avg.weights()) == ["weight"]
    assert_same(avg.module().weight.data, model.weight.data)
    with pytest.raises(ValueError, match="none of the model's"):
        ema.OptimizerEMA(torch.optim.SGD([temperature]), model)


def test_zero_3_is_refused_by_name(rig):
    model = ones()
    model.weight.ds_id = 0  # DeepSpeed's mark on a partitioned parameter
    with pytest.raises(ValueError, match="ZeRO-3"):
        rig(model)


def test_a_strategy_says_what_it_can_do(strategy):
    abilities, model = ema.capabilities(strategy), net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for option, value in {"every": 2, "buffers": "copy", "sync_every": 2, "nothing": 1}.items():
        with nullcontext() if option in abilities.options else pytest.raises(TypeError):
            getattr(ema.create(strategy, model, optimizer, **{option: value}), "detach", int)()
    averaged = ema.create(strategy, model, optimizer, decay=0.9).state_dict()["averages"]["ema-0.9"]
    assert ("1.running_mean" not in averaged) == abilities.trainable_only


def test_what_a_users_strategy_can_do():
    ema.register("open")(lambda model, **options: None)
    ema.register("closed")(lambda model, decay, *, mine=1: None)
    ema.register("derived")(type("Derived", (ema.ParameterListEMA,), {}))
    assert ema.capabilities("open") == ema.Capabilities(None, None)
    assert ema.capabilities("closed") == ema.Capabilities({"decay", "mine"}, None)
    assert ema.capabilities("derived") == ema.capabilities("parameter_list")
