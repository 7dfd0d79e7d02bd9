import contextlib
import copy
import functools
import gc
import io
import itertools
import signal
import types
import weakref
from collections import deque

import numpy as np
import peft
import pytest
import timm
import torch
from torch import nn

import ema
from tests.ema.conftest import one_strategy
from tests.helpers import assert_same, net, snapshot, train_step

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def assert_current(view, avg, *inputs, name=None):
    inputs = inputs or (X,)
    for _ in range(2):
        assert_same(view(*inputs), avg.module(name)(*inputs))


def memory(tensors):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"every": 2}, {"dtype": torch.bfloat16}, {"exclude": "0.*"}]
)
@one_strategy
def test_a_view_is_always_current(rig, any_size, dtype, options):
    run = rig(net().to(dtype), [0.5, 0.9], **options)
    views, x = {name: run.avg.view(name) for name in run.avg.names}, X.to(dtype)
    saved = run.avg.state_dict()
    for change in (
        lambda: run.wander(1),
        lambda: run.model(x),  # moves BatchNorm's statistics
        lambda: run.wander(3),
        lambda: run.avg.sync("ema-0.9"),
        lambda: run.avg.load_state_dict(saved),
        run.step,
        lambda: run.avg.to(torch.float64),
        run.wander,
    ):
        change()
        for name, view in views.items():
            assert_current(view, run.avg, x, name=name)


def test_a_view_follows_the_model_through_casts_and_surgery():
    model = net()
    avg = ema.StateDictEMA(model, 0.5)
    view = avg.view()
    first = view[0]
    assert_current(view, avg)
    model.double()
    assert_current(view, avg, X.double())
    model.float().append(nn.Tanh())
    assert_current(view, avg)
    model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=True)
    avg.update()
    assert_current(view, avg)
    assert_same(first(X), avg.module()[0](X))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_view_inside_applied_keeps_to_its_own_average(rig, in_place):
    run = rig(net(), [0.5, 0.9])
    run.wander()
    view = run.avg.view("ema-0.9")
    expected = view(X)
    for name in run.avg.names:
        with run.avg.applied(name, in_place=in_place):
            assert_same(view(X), expected)
            with run.avg.applied("ema-0.9", in_place=in_place):
                assert_same(view(X), expected)
        assert_same(view(X), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_teacher_trains_its_student_as_a_hand_kept_copy_does(strategy, autocast):
    def train(by_hand):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        avg = ema.create(strategy, model, optimizer, decay=0.75)
        teacher = copy.deepcopy(model).eval().requires_grad_(False) if by_hand else avg.view()
        with torch.autocast("cpu", enabled=autocast):  # one region, so its cache is at stake
            for _ in range(5):
                output, target = model(X), teacher(X + 1)
                assert not target.requires_grad
                optimizer.zero_grad()
                (output - target).square().mean().backward()
                optimizer.step()
                torch.clear_autocast_cache()
                avg.update()
                if by_hand:
                    for kept, live in zip(teacher.parameters(), model.parameters(), strict=True):
                        kept.lerp_(live.detach(), 0.25)
        return snapshot(model)

    assert_same(train(True), train(False))


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4)
        self.write = write
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.write(self)
        self.calls += 1
        return super().forward(x) + self.calls


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m.weight.data.mul_(2),
        lambda m: m.weight.clamp_(-0.1, 0.1),
        lambda m: m.weight.detach().zero_(),
        lambda m: m.weight[0].zero_(),
        lambda m: m.weight.T.add_(1),
        lambda m: m.weight.view(-1).add_(1),
        lambda m: m.weight.__setitem__(0, 1.0),
        lambda m: nn.init.ones_(m.bias),
        lambda m: nn.init.eye_(m.weight),
        lambda m: torch.clamp_(m.weight, -0.1, 0.1),
        lambda m: torch._foreach_mul_([m.weight, m.bias], 2),
        lambda m: setattr(m.weight, "data", m.weight * 2),
        lambda m: setattr(m, "calls", m.calls + 5),
        lambda m: nn.functional.embedding(torch.arange(4), m.weight, max_norm=0.1),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_a_forward_pass_that_writes_harms_neither_average_nor_model(rig, write, frozen):
    model = Writing(write)
    model.weight.requires_grad_(not frozen)
    run = rig(model)
    view = run.avg.view()
    for _ in range(2):
        run.wander()
        before = run.avg.state_dict(), snapshot(model)
        assert_current(view, run.avg)
        assert_same((run.avg.state_dict(), snapshot(model)), before)


def test_a_write_that_cannot_be_seen_coming_is_reported():
    writes = iter([False, True])
    view = ema.StateDictEMA(Writing(lambda m: next(writes) and m.weight[0].zero_())).view()
    view(X)
    with pytest.raises(RuntimeError, match="a view wrote to weight"):
        view(X)


def test_a_global_that_holds_the_model_reaches_the_average(rig):
    scope = {}

    class Global(nn.Linear):
        forward = eval("lambda _, x: x @ model.weight", scope)

    run = rig(scope.setdefault("model", Global(4, 4)))
    run.wander()
    assert_same(run.avg.view()(X), X @ run.avg.weights()["weight"])


def test_a_way_to_the_raw_weights_is_refused():
    model = Writing(None)
    model.write = lambda _, weight=model.weight: weight.sum()
    view = ema.StateDictEMA(model).view()
    for _ in range(2):
        with pytest.raises(RuntimeError, match="reached the raw weight, which something holds"):
            view(X)
    model.write, model.turned = lambda m: m.turned.sum(), model.weight.detach().t()
    with pytest.raises(RuntimeError, match="reached the raw weight"):
        view(X)
    view = ema.StateDictEMA(other := nn.Linear(4, 4)).view()
    assert_same(view(other.weight), other(other.weight).detach())  # as an input it is fine


class Tempered(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.temperature, self.shifts, self.centre = 1.0, {"a": [0.0]}, torch.zeros(4)
        self.squash, self.config = torch.relu, types.SimpleNamespace(scale=1.0)
        self.register_buffer("mask", torch.ones(4), persistent=False)

    def forward(self, x):
        self.last = self.squash(super().forward(x)) * self.config.scale
        return (self.last - self.centre) * self.mask / self.temperature + self.shifts["a"][0]


def test_a_view_follows_the_models_other_attributes_and_hooks(rig):
    run, seen, handles, sign = rig(model := Tempered()), [], [], [-1]
    view = run.avg.view()
    view.register_forward_hook(lambda *_: seen.append(1))
    changes = [
        run.wander,
        lambda: model(X),
        lambda: setattr(model, "temperature", 0.5),
        lambda: setattr(model, "temperature", np.float32(0.25)),
        lambda: setattr(model, "squash", torch.tanh),
        lambda: model.shifts["a"].__setitem__(0, 2.0),
        lambda: setattr(model.config, "scale", 3.0),
        lambda: model.centre.add_(1),
        lambda: model.centre.data.add_(1),
        lambda: model.mask[0].zero_(),
        lambda: setattr(model, "mask", torch.rand(4)),
        lambda: handles.append(model.register_forward_hook(lambda *given: given[2] * sign[0])),
        lambda: sign.__setitem__(0, 2),
        lambda: handles.pop().remove(),
    ]
    for change in changes:
        change()
        assert_current(view, run.avg)
    assert len(seen) == 2 * len(changes)


def test_what_a_view_computes_stays_its_own(rig):
    run = rig(model := Tempered())
    view = run.avg.view()
    for _ in range(3):
        run.wander()
        view(X), model(X)
        (plain := run.avg.module())(X)
        assert_same(view.last, plain.last)


def test_a_cache_that_training_clears_is_dropped_at_each_update(rig):
    class Caching(nn.Linear):
        def forward(self, x):
            if self.training or self.cache is None:
                self.cache = None if self.training else 2 * self.weight
            return x @ (2 * self.weight if self.training else self.cache)

    (model := Caching(4, 4)).cache = None
    run = rig(model)
    for _ in range(3):
        model(X), run.wander()
        assert_current(run.avg.view(), run.avg)


@pytest.mark.parametrize("teacher_first", [False, True])
def test_the_hidden_states_of_a_transformer(tiny_lm, teacher_first):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_lm)
    view, tokens = ema.StateDictEMA(model).view(), torch.tensor([[1, 2, 3]])
    view(tokens)
    pair = (view, model) if teacher_first else (model, view)
    for _ in range(3):
        assert_same(*(each(tokens, output_hidden_states=True).hidden_states for each in pair))


def test_a_view_that_began_without_its_adapter_gets_it_back():
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config)
    avg = ema.ParameterListEMA(model)
    with model.disable_adapter():
        assert_same(avg.view()(X), model(X).detach())
    assert_same(avg.view()(X), model(X).detach())


def test_merging_adapters_never_leaves_a_view_wrong():
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(4, 4)), config)
    view, expected = ema.ParameterListEMA(model).view(), model(X).detach()
    for _ in range(2):
        view.merge_adapter()
        assert_same(view(X), expected)
        with pytest.raises(RuntimeError, match=r"merge_and_unload.. changes the layers.*module"):
            view.merge_and_unload()
        assert_same([view(X), model(X).detach()], [expected, expected])
    model.merge_adapter()
    with pytest.raises(RuntimeError, match="adapter is merged"):
        view(X)
    model.unmerge_adapter()
    torch.testing.assert_close(view(X), expected)


def test_reading_through_an_alias_copies_nothing(rig):
    read = []
    run = rig(Writing(lambda m: read.append(memory([m.weight[0], m.weight.T]))))
    run.model.weight.requires_grad_(False)
    view = run.avg.view()
    view(X), view.state_dict(), view(X)
    assert read == [memory([view.weight])] * 2


def test_train_gives_batch_statistics_unless_it_comes_from_a_parent():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    avg = ema.StateDictEMA(model)
    view, plain, before = avg.view(), avg.module(), (avg.state_dict(), snapshot(model))
    running, parent = plain(X), nn.Sequential(view)
    assert_same(parent.train()(X), running)
    assert_same(view.train()(X), plain.train()(X))
    assert parent.eval() and view.training and view[0].training and not avg.view().training
    view[1].eval()
    assert_same(view(X), avg.module()[1](plain[0](X)))
    assert_same(view.eval()(X), running)
    assert torch.compile(view, backend="eager").train() and view.training
    assert_same((avg.state_dict(), snapshot(model)), before)
    assert all(module.training for module in model.modules())


def test_every_parameter_is_aligned():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))
            self.layers = nn.Sequential(nn.Linear(4, 2049), nn.Linear(2049, 5))

        def forward(self, x):
            assert not any(parameter.data_ptr() % 16 for parameter in self.parameters())
            return self.scale * self.layers(x)

    avg = ema.StateDictEMA(model := Scaled(), [0.5, 0.9])
    for name in avg.names * 2:
        for parameter in model.parameters():
            parameter.data += 1
        avg.update()
        assert_current(avg.view(name), avg, name=name)


def test_each_foreach_copy_has_tensors_of_one_type():
    class Lists(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch._foreach_copy_:
                found.extend({tensor.dtype for tensor in tensors} for tensors in args)
            return func(*args, **kwargs or {})

    model, found = net().bfloat16(), []
    model.register_buffer("wide", torch.ones(3))
    view = ema.StateDictEMA(model).view()
    with Lists():
        view(X.bfloat16())
    assert {len(types) for types in found} == {1}


def test_a_method_that_moves_the_weights_leaves_the_view_current(rig):
    class Flattening(nn.Linear):
        def flatten_parameters(self):  # as cuDNN's recurrent layers do
            torch.ops.aten.set_(self.weight, self.weight.clone())

    run = rig(Flattening(4, 4))
    view = run.avg.view()
    for _ in range(3):
        view.flatten_parameters()
        run.wander()
        assert_current(view, run.avg)


class Remembering(nn.Linear):
    """It keeps a state between calls in every usual way."""

    def __init__(self):
        super().__init__(4, 4)
        self.count, self.outputs, self.total = 0, [], torch.zeros(6, 4)
        self.by_count = by_count = {"nested": {}}
        self.register_buffer("previous", torch.zeros(6, 4), persistent=False)
        self.register_forward_pre_hook(lambda m, _: by_count["nested"].update({m.count: 1}))

    def forward(self, x):
        output = super().forward(x) + self.previous + self.total + len(self.by_count["nested"])
        self.count += 1
        self.total += output.detach()
        self.previous = output.detach()
        self.outputs.append(output.detach())
        return self.outputs


def test_a_view_keeps_a_state_apart_from_the_models():
    avg = ema.StateDictEMA(model := Remembering())
    view, plain = avg.view(), avg.module()
    for _ in range(3):
        assert_same(view(X), plain(X))
    assert (view.count, len(view.outputs), model.count, model.outputs) == (3, 3, 0, [])
    assert model.by_count == {"nested": {}} and not model.total.any() and not model.previous.any()


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 4)})
        self.sampler = types.SimpleNamespace(model=self, run=lambda x: self.heads.a(x))

    def steps(self, x):
        for _ in range(2):
            yield self.heads.a(x)

    def closure(self):
        return lambda x: self.heads.a(x)

    def forward(self, x):
        return types.SimpleNamespace(parts=[functools.partial(self.heads.a, x)])

    def bias(self):
        return [self.heads.a.bias]


def test_what_runs_after_a_call_has_the_average_too(rig):
    run = rig(Sampling())
    run.wander()
    view, plain = run.avg.view(), run.avg.module()
    found = [*view.steps(X), view.closure()(X), view.sampler.run(X), view(X).parts[0]()]
    found += [head(X) for head in view.heads.values()]
    assert_same(found, [plain.heads.a(X)] * 6)
    view.bias()[0].zero_()
    assert torch.equal(view.bias()[0], plain.heads.a.bias)


def test_a_result_keeps_what_the_call_put_into_the_models_list(rig):
    class Collecting(nn.Linear):
        def forward(self, x):
            self.features[:] = [super().forward(x)]
            return types.SimpleNamespace(features=self.features, activation=self.activation)

    model = Collecting(4, 4)
    model.features, model.activation = [], nn.ReLU()
    (run := rig(model)).wander()
    expected = run.avg.module()(X).features
    model(X)
    assert_same(vars(run.avg.view()(X))["features"], expected)


def test_a_wrapped_result_takes_settings_and_hears_of_errors():
    class Scaling(nn.Linear):
        def sampler(self):
            return types.SimpleNamespace(model=self, scale=1)

        @contextlib.contextmanager
        def ignoring(self):
            with contextlib.suppress(KeyError):
                yield

    view = ema.StateDictEMA(Scaling(4, 4)).view()
    with view.ignoring():
        raise KeyError
    (sampler := view.sampler()).scale = 3
    assert sampler.scale == 3 and torch.equal(sampler.model(X), view(X))


def test_a_context_manager_of_a_view_leaves_the_model_alone():
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    base = nn.Sequential(nn.Linear(4, 4))
    plain, model = base(X).detach(), peft.get_peft_model(base, config)
    view, adapted = ema.ParameterListEMA(model).view(), model(X).detach()
    with view.disable_adapter():
        assert_same([view(X), model(X).detach()], [plain, adapted])
        assert model(X).requires_grad
    assert_same(view(X), adapted)


def test_a_signals_handler_runs_at_once_and_sees_the_raw_model():
    numbers, saved = [signal.SIGUSR1, signal.SIGINT], []
    model = Writing(lambda _: signal.raise_signal(numbers.pop(0)) or saved.append("went on"))
    expected, view = nn.Linear.forward(model, X).detach() + 1, ema.StateDictEMA(model).view()
    nn.init.ones_(model.weight)
    raw = snapshot(model)
    earlier = signal.signal(signal.SIGUSR1, lambda *_: saved.append(snapshot(model)))
    try:
        assert_same(view(X), expected)
        with pytest.raises(KeyboardInterrupt):
            view(X)
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert_same([*saved, snapshot(model)], [raw, "went on", raw])
    assert model.training and model.weight.requires_grad


def test_an_argument_that_holds_the_model_gets_it_raw_or_is_refused():
    class Comparing(nn.Linear):
        def gap(self, other):
            return self(X) - other(X)

    class Guide:
        def __call__(self, x):
            return model(x)

    view = ema.StateDictEMA(model := Comparing(4, 4)).view()
    nn.init.ones_(model.weight)
    for callback in (model.forward, lambda x: model(x)):
        assert_same(view.gap(callback), view(X) - model(X).detach())
    model.requires_grad_(False)
    for other in (model, Guide(), nn.Sequential(model), [*map(str, range(5000)), model]):
        with pytest.raises(RuntimeError, match="an argument holds the model's Comparing"):
            view.gap(other)
    assert not view.gap(view).any() and view.gap(torch.zeros_like).any()


@pytest.mark.filterwarnings("ignore")
def test_a_call_removes_none_of_the_models_hooks():
    class Normed(nn.Sequential):
        def remove_weight_norm(self):
            nn.utils.remove_weight_norm(self[0])

        def remove_hook(self):
            self.handle.remove()

    model, seen = Normed(nn.utils.weight_norm(nn.Linear(4, 4))), []
    model.handle = model.register_forward_hook(lambda *_: seen.append(1))
    view = ema.StateDictEMA(model).view()
    view.remove_hook()
    with pytest.raises(RuntimeError, match="changes the layers"):
        view.remove_weight_norm()
    model(X).sum().backward()
    assert seen and model[0].weight_v.grad is not None


@pytest.mark.parametrize("kind", [list, deque, lambda items: dict(enumerate(items))])
@pytest.mark.parametrize("count", [5, 500])
def test_a_view_is_called_in_a_loop_over_the_models_own_data(kind, count):
    model = nn.Linear(4, 4)
    model.replay = kind(torch.randn(count, 4))
    view = ema.StateDictEMA(model).view()
    del model.replay[0]
    items = model.replay.values() if isinstance(model.replay, dict) else model.replay
    found = [view(item) for item in itertools.islice(items, 4)]
    assert_same(found, [model(item).detach() for item in list(items)[:4]])


def test_a_view_is_read_only(rig):
    run = rig(net())
    view = run.avg.view()
    before, expected = run.avg.state_dict(), view(X)
    assert not view.training
    for parameter in view.parameters():
        parameter.data.zero_()
    torch._foreach_mul_([*view.parameters(), *view.state_dict().values()][:4], 0)
    for tensor in view.state_dict().values():
        tensor.zero_()
    nn.init.eye_(view[0].weight)
    assert view.to("cpu").float() is view and len(view) == 4
    with pytest.raises(RuntimeError, match="its model's type and device"):
        view.double()
    with pytest.raises(RuntimeError, match="read-only"):
        view.load_state_dict(run.model.state_dict())
    with pytest.raises(AttributeError, match="read-only"):
        view[0].bias = None
    assert_same([view(X), run.avg.state_dict()], [expected, before])
    assert_same(dict(view.state_dict()), run.avg.weights())
    assert not view(X.clone().requires_grad_()).requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_lora_a_view_holds_no_copy_of_the_base(rig, dtype):
    base = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(dtype)
    run = rig(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"])))
    view = run.avg.view()
    run.wander()
    assert_current(view, run.avg, X.to(dtype))
    stacks = run.avg._tracker.shadows.stacks.values()
    assert memory(view.parameters()) <= memory([*run.model.parameters(), *stacks])


def test_methods_submodules_and_hooks_are_passed_on(tiny_lm):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_lm)
    avg = ema.ParameterListEMA(model, 0.5)
    view, tokens, seen = avg.view(), torch.tensor([[1, 2, 3]]), []
    body, generate = view.base_model, view.generate
    view.lm_head.register_forward_hook(lambda _, __, output: seen.append(output))
    for parameter in model.parameters():
        parameter.data.normal_()
    avg.update()
    plain = avg.module()
    assert_same(body(tokens)[0], plain.base_model(tokens)[0])
    assert_same([view(tokens).logits], seen)
    assert_same(generate(tokens, max_new_tokens=5), plain.generate(tokens, max_new_tokens=5))
    assert view.config.vocab_size == model.config.vocab_size
    assert view.lm_head.weight.data_ptr() == view.get_input_embeddings().weight.data_ptr()
    assert not hasattr(view, "encoder")


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = net()
        self.avg = ema.StateDictEMA(self, 0.5)
        self.teacher = self.avg.view().body

    def forward(self, x):
        return self.body(x) - self.teacher(x)


def test_a_view_can_be_a_child_of_its_model_and_be_copied_with_it():
    model = Student()
    assert list(model.state_dict()) == [f"body.{name}" for name in net().state_dict()]
    assert len(list(model.parameters())) == len(list(net().parameters()))
    model.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in (copy.deepcopy(model), torch.load(file, weights_only=False), model):
        each.train()(X).sum().backward()
        each.body[0].bias.data += 1
        each.avg.update()
        plain = net().eval()
        plain.load_state_dict({k.removeprefix("body."): v for k, v in each.avg.weights().items()})
        assert_same(each.teacher(X), plain(X).detach())
        assert not each.avg.view()(X).any()  # a view inside the call of a view


class Closures(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(4, 4), {}
        self.steps = [functools.partial(lambda x, scale: scale * self.layer(x), scale=1)]
        self.shortcut = lambda x, layer=self.layer: layer(x)
        self.layer.register_forward_hook(lambda _, __, output: self.seen.update(output=output))

    def forward(self, x):
        return self.steps[0](x) - self.shortcut(x) + self.layer(x) + self.seen["output"]


def test_closures_over_the_model_reach_the_average(rig):
    run = rig(Closures())
    run.wander()
    seen = run.model(X), run.model.seen["output"]
    weights = run.avg.weights()
    expected = 2 * nn.functional.linear(X, weights["layer.weight"], weights["layer.bias"])
    assert_same([run.avg.view()(X), run.avg.module()(X)], [expected, expected])
    assert run.model.seen["output"] is seen[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: timm.create_model("levit_128s", img_size=64), (2, 3, 64, 64)),
        (lambda: nn.LSTM(4, 4), (3, 2, 4)),
        (lambda: torch.jit.script(net()), (3, 4)),
        (lambda: nn.Sequential(torch.jit.script(net())), (3, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (3, 2, 4)),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 4)), (2, 4)),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), (2, 4)),
        (lambda: nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), (2, 3, 5, 5)),
    ],
)
def test_modules_that_derive_something_from_their_weights(build, shape):
    model, x = build(), torch.randn(shape)
    avg = ema.StateDictEMA(model, 0.5)
    view = avg.view()
    for _ in range(2):
        with torch.inference_mode():
            found = view(x)
        with torch.no_grad():
            assert_same(found, avg.module()(x))
            with avg.applied():
                torch.testing.assert_close(found, model.eval()(x))
        for parameter in model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        avg.update()


def test_a_part_that_its_parent_keeps_in_eval_mode_stays_so():
    class Caching(nn.Sequential):
        def train(self, mode=True):
            return super().train(mode)

    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return self

    model = Frozen(Caching(nn.Linear(4, 4), nn.Dropout()).eval())
    assert_same(ema.StateDictEMA(model).view()(X), model(X).detach())


def test_a_compiled_view_and_a_view_of_a_compiled_model():
    model = nn.Sequential(torch.compile(net(), backend="eager"))
    avg = ema.StateDictEMA(torch.compile(model, backend="eager"), 0.5)
    view = torch.compile(avg.view(), backend="aot_eager")
    for _ in range(3):
        model[0].get_parameter("0.weight").data += 1
        avg.update()
        with avg.applied(), torch.no_grad():
            expected = model.eval()(X)
        torch.testing.assert_close(view(X), expected)


def test_a_view_is_compiled_once_and_whole(recwarn):
    graphs, avg = [], ema.StateDictEMA(model := net(), 0.5)
    view = torch.compile(avg.view(), backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        train_step(model, torch.optim.SGD(model.parameters(), 0.1))
        avg.update()
        assert_current(view, avg)
    assert len(graphs) == 1 and not recwarn


def test_what_cannot_be_viewed_is_named():
    with pytest.raises(RuntimeError, match=r"view\(\) needs the model"):
        ema.StateDictEMA([torch.zeros(1)]).view()
    with pytest.raises(ValueError, match="no average is named"):
        ema.StateDictEMA(net()).view("other")
    avg = ema.StateDictEMA(model := nn.LazyLinear(2))
    view = avg.view()
    with pytest.raises(RuntimeError, match="weight has no values yet"):
        view(X)
    assert_same(model(X).detach(), view(X))


def test_a_view_does_not_keep_a_weakly_held_model_alive():
    model = net()
    avg, weight = ema.ParameterListEMA(model), weakref.ref(model[0].weight)
    (view := avg.view())(X)
    del model
    gc.collect()
    assert weight() is None
    with pytest.raises(RuntimeError, match="no longer exist"):
        view(X)


def test_the_live_buffer_stands_in_for_an_average_that_is_not_finite():
    model = net()
    avg = ema.StateDictEMA(model, 0.5)
    view = avg.view()
    for value in (2.0, float("inf"), 3.0, 4.0):
        model[1].running_var.fill_(value)
        avg.update()
        assert_current(view, avg)
    avg.sync()
    model[1].running_var.fill_(5.0)
    assert_current(view, avg)


def test_a_hard_target_with_batch_norm_stands_still():
    model = net()
    avg = ema.StateDictEMA(model, decay=1)
    target = avg.view()
    before = target(X)
    train_step(model, torch.optim.SGD(model.parameters(), 0.1))
    avg.update()
    assert_same(target(X), before)
    avg.sync()
    assert_same(target(X), model.eval()(X).detach())
