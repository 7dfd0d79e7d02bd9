"""OptimizerEMA on optimizers that are wrapped."""

import copy
import pickle

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import GradientState
from timm.optim import Lookahead

import ema
from tests.helpers import assert_same, net, train_step

BATCHES = torch.randn(12, 8, 4, generator=torch.Generator().manual_seed(0))


def prepared(before=False):
    torch.manual_seed(0)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)
    avg = ema.OptimizerEMA(optimizer, model, 0.5) if before else None
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    avg = avg or ema.OptimizerEMA(optimizer, model, 0.5)
    by_hand = ema.ParameterListEMA(model, 0.5)
    accelerator.register_for_checkpointing(by_hand)

    def train(batches):
        for inputs in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(inputs + accelerator.process_index).square().mean())
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                if accelerator.sync_gradients:
                    by_hand.update()
        assert_same(avg.weights(), by_hand.weights())

    return accelerator, avg, train


def check_accumulation_and_resume(folder, before=False):
    accelerator, avg, train = prepared(before)
    train(BATCHES[:6])
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    found = ema.read_checkpoint(folder, net())
    assert_same([found.weights["0.weight"], found.step], [avg.weights()["0.weight"], 3])
    assert not found.raw["0.weight"].equal(found.weights["0.weight"])
    train(BATCHES[6:])
    assert avg.step == 6
    accelerator, resumed, train = prepared(before)
    accelerator.load_state(folder)
    train(BATCHES[6:])
    assert_same(resumed.state_dict(), avg.state_dict())


@pytest.mark.parametrize("before", [False, True])
def test_accelerate_accumulates_saves_and_loads(tmp_path, before):
    check_accumulation_and_resume(str(tmp_path), before)


class Noam:
    """A wrapper that is no Optimizer."""

    def __init__(self, optimizer):
        self.optimizer, self.zero_grad = optimizer, optimizer.zero_grad

    def step(self):
        self.optimizer.step()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: Lookahead(inner, k=2),
        lambda inner: Accelerator(cpu=True).prepare(Lookahead(inner, k=2)),
        Noam,
    ],
)
def test_the_average_sees_the_weights_after_the_wrappers_whole_step(wrap):
    model = net()
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = wrap(inner)
    avg, by_hand = ema.OptimizerEMA(optimizer, model, 0.5), ema.ParameterListEMA(model, 0.5)
    for stepping in (*[optimizer] * 5, inner):
        train_step(model, stepping)
        by_hand.update()
    assert_same(inner.state_dict()["ema"]["averages"], by_hand.state_dict()["averages"])
    avg.detach()
    train_step(model, optimizer)
    assert avg.step == 6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_wrapped_optimizer_takes_a_scheduler_and_can_be_copied(duplicate):
    GradientState._reset_state()  # all share it, and an earlier Trainer leaves its loader there
    model = net()
    optimizer = Accelerator(cpu=True).prepare(torch.optim.SGD(model.parameters(), 0.1))
    avg = ema.OptimizerEMA(optimizer, model, 0.5)
    other_model, other_optimizer, other = duplicate((model, optimizer, avg))
    train_step(other_model, other_optimizer)
    assert (avg.step, other.step) == (0, 1)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    train_step(model, optimizer)
    schedule.step()
    assert (avg.step, other.step) == (1, 1)
