"""A view as a teacher, under DDP, FSDP2 and each stage of ZeRO."""

import copy
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import ema
from ema.sharding import is_sharded, whole
from tests.ema.sharded import zero
from tests.helpers import assert_same

TOKENS = torch.arange(7)


class Fsdp:
    def __init__(self, half=False):
        torch.manual_seed(0)
        self.model = self.module = zero.Model()
        self.dtype = torch.bfloat16 if half else torch.float32
        for unit in (self.model.body[0], self.model.body[3], self.model):
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(self.dtype))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)

    def step(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return {name: whole(tensor).clone() for name, tensor in self.model.state_dict().items()}


class Ddp(Fsdp):
    def __init__(self):
        torch.manual_seed(0)
        self.module, self.dtype = zero.Model(), torch.float32
        self.model = nn.parallel.DistributedDataParallel(self.module)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)


class Zero:
    def __init__(self, stage, half=False):
        self.model, self.optimizer = zero.make_engine(zero.config(stage, half))
        self.module, self.dtype = self.model.module, torch.bfloat16 if half else torch.float32

    def step(self, loss):
        self.model.backward(loss)
        self.model.step()

    def weights(self):
        return zero.working(self.module)


KINDS = [Fsdp, lambda: Fsdp(True), lambda: Zero(3), lambda: Zero(3, True), lambda: Zero(2, True)]
KINDS += [lambda: Zero(1), Ddp]


def separate(average, dtype):
    model = zero.Model().to(dtype).eval().requires_grad_(False)
    model.load_state_dict({name: whole(tensor) for name, tensor in average.weights().items()})
    return model


def distilled(kind, order, with_view):
    """The teacher is called before the student, or between its forward and backward passes."""
    run = kind()
    average = ema.OptimizerEMA(run.optimizer, run.model, 0.7)
    view, answers = average.view(), []
    for step in range(4):
        teacher = view if with_view else separate(average, run.dtype)
        torch.manual_seed(2 * step + dist.get_rank())
        tokens, models = torch.randint(7, [4]), {"teacher": teacher, "student": run.model}
        found = {name: models[name](tokens) for name in order}
        answers.append(found["teacher"])
        loss = nn.functional.cross_entropy(found["student"], tokens.flip(0))
        run.step(loss + (found["student"] - found["teacher"]).square().mean())
    return answers, run.weights()


def check_it_trains_as_with_a_separate_teacher(_):
    for kind in KINDS:
        for order in (("teacher", "student"), ("student", "teacher")):
            assert_same(distilled(kind, order, True), distilled(kind, order, False))


def moved(kind, steps=2):
    run = kind()
    average = ema.StateDictEMA(run.model, [0.7, 0.2])
    for _ in range(steps):
        run.step(run.model(TOKENS).square().mean())
        average.update()
    return run, average


def check_parts_methods_and_attributes(_):
    for kind in KINDS:
        run, average = moved(kind)
        view, expected, raw = average.view(), separate(average, run.dtype), run.weights()
        if dist.get_rank() == 0:  # a plain attribute needs no other rank
            assert view.temperature == 1
        inputs = torch.ones(2, 5, dtype=run.dtype)
        assert_same(view.body(inputs), expected.body(inputs))
        assert_same(view.first_scale(), expected.first_scale())
        assert_same(whole(view.scale).to(run.dtype).detach(), expected.scale.detach())
        with average.applied("ema-0.2"):
            assert_same(view(TOKENS), expected(TOKENS))
        run.module.temperature = expected.temperature = 2.0
        assert_same(view(TOKENS), expected(TOKENS))
        with pytest.raises(IndexError):
            view(TOKENS + 7)
        assert_same(run.weights(), raw)
        assert run.module.training


def check_a_part_may_be_the_first_to_be_called(_):
    run, average = moved(Fsdp, steps=0)
    average.view().body(torch.ones(2, 5))
    run.model(TOKENS)
    assert all(map(is_sharded, list(run.model.state_dict().values())[:1]))  # FSDP2's hook is there


def check_a_prefetch_that_is_not_used(_):
    """It has gathered the weights of that moment, which the next call must not take."""
    run, average = moved(Fsdp)
    run.model.eval().body[0].set_modules_to_forward_prefetch([run.model.body[3]])
    view, inputs = average.view(), torch.ones(2, 5)
    with torch.no_grad():
        raw, averaged = run.model(TOKENS), view(TOKENS)
        view.body[0](inputs)
        assert_same(run.model(TOKENS), raw)
        run.model.body[0](inputs)
        assert_same(view(TOKENS), averaged)


def check_inside_the_forward_pass_under_zero_3(_):
    """There Lightning calls `training_step`."""

    class Distilling(nn.Sequential):
        def forward(self, inputs, teacher=None, target=None):
            weight = self.weight
            target = teacher(inputs) if teacher else target
            return (self[0](inputs) @ weight - target).square().mean()

    results = []
    for inside in (False, True):
        torch.manual_seed(0)
        (model := Distilling(nn.Linear(6, 6))).weight = nn.Parameter(torch.randn(6, 6))
        settings = zero.config(3, train_micro_batch_size_per_gpu=4)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        engine = zero.deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
        teacher = getattr(ema.OptimizerEMA(optimizer, engine, 0.9).view(), "0")
        for inputs in torch.randn(3, 4, 6):
            given = {"teacher": teacher} if inside else {"target": teacher(inputs)}
            engine.backward(engine(inputs, **given))
            engine.step()
        results.append(zero.masters(model))
    assert_same(*results)


def check_tensor_parallelism(_):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), torch.ones(4, 3)
    expected, plan = copy.deepcopy(model), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    average = ema.StateDictEMA(model, 0.5)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    average.update()
    for parameter in expected.requires_grad_(False).parameters():
        parameter.mul_(1.5)
    assert_close(average.view()(inputs), expected(inputs))


def check_no_rank_holds_the_whole_model(_):
    class Deep(nn.Sequential):
        def __init__(self):
            super().__init__(*(nn.Linear(64, 64) for _ in range(8)))

    fsdp, gathered = Deep(), []
    for unit in (*fsdp, fsdp):
        fully_shard(unit)
    settings = zero.config(
        3, zero={"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    )
    settings["train_micro_batch_size_per_gpu"] = 1
    optimizer = torch.optim.Adam((model := Deep()).parameters())
    engine = zero.deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    for wrapped, layers in ((fsdp, fsdp), (engine, model)):

        def count(*_, layers=layers):
            weights = [layer._parameters.get("weight") for layer in layers]
            gathered.append(sum(not is_sharded(w) and w.numel() > 0 for w in weights))

        for layer in layers:
            layer.register_forward_pre_hook(count)
        (average := ema.StateDictEMA(wrapped)).view()(torch.ones(64))
        assert not average._view_state(None).memory._converted
    assert gathered == [1] * 16


def check_a_signal_handler_sees_the_raw_shards(_):
    run, average = moved(Fsdp)
    shard, seen = run.model.body[3].weight.to_local(), []
    raw, expected = shard.clone(), separate(average, run.dtype)(TOKENS)
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(shard.clone()))
    run.model.body[1].register_forward_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    assert_close(average.view()(TOKENS), expected)
    assert_same(seen[0].detach(), raw.detach())


def check_refusals(_):
    run, average = moved(Fsdp)
    with pytest.raises(RuntimeError, match="cannot call raw"):
        average.view()(lambda tokens: run.module(tokens))
    run.model.body[1].register_forward_hook(lambda *_: average.view()(TOKENS))
    with pytest.raises(RuntimeError, match="inside the forward pass"):
        run.model(TOKENS)
