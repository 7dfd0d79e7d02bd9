"""Real signals, at any moment of a change, and real threads."""

import copy
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ema
from tests.ema.conftest import one_strategy
from tests.helpers import assert_same, net, snapshot


def run(action, signal_at=None):
    """Returns whether `action` was stopped, and how many moments it had.

    Python looks for signals when a function starts and when a call to C returns.
    """
    moments, stopped = itertools.count(), False

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(moments) == signal_at:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt:
        stopped = True
    finally:
        sys.setprofile(None)
    return stopped, next(moments)


def moments(action, every):
    """All of the first and the last moments of `action`, and some of those in between."""
    total = run(action)[1]
    return sorted({*range(60), *range(0, total, every), *range(max(0, total - 80), total)})


def interrupt(action, moment):
    stopped, total = run(action, moment)
    assert stopped == (moment < total), "the signal was lost"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return stopped


@pytest.fixture
def moved(rig):
    r = rig(net(), [0.5, 0.9])
    r.wander()
    return r


ANY_SIZE = pytest.mark.parametrize(
    "any_size", ["as shipped", pytest.param("tiny chunks", marks=pytest.mark.slow)], indirect=True
)


@one_strategy
@ANY_SIZE
@pytest.mark.parametrize("in_place", [False, True])
def test_ctrl_c_around_a_block(any_size, moved, in_place):
    def block():
        with moved.avg.applied(in_place=in_place):
            moved.model[1].running_mean.add_(1)

    raw, state = snapshot(moved.model), moved.avg.state_dict()
    stopped = 0
    for moment in moments(block, every=29):
        stopped += interrupt(block, moment)
        assert_same([snapshot(moved.model), moved.avg.state_dict()], [raw, state])
    assert stopped > 100
    moved.step()


@one_strategy
def test_ctrl_c_around_a_call_of_a_view(moved):
    view, inputs = moved.avg.view(), torch.ones(2, 4)
    raw, state, expected = snapshot(moved.model), moved.avg.state_dict(), view(inputs)
    for moment in moments(lambda: view(inputs), every=41):
        interrupt(lambda: view(inputs), moment)
        assert_same([snapshot(moved.model), moved.avg.state_dict()], [raw, state])
        assert moved.model.training and torch.is_grad_enabled()
        assert_same(view(inputs), expected)


@ANY_SIZE
@pytest.mark.parametrize("change", ["update", "load", "to", "sync"])
def test_ctrl_c_in_a_change_leaves_all_or_nothing(any_size, change):
    model = net()
    start = ema.StateDictEMA(model, [0.5, 0.9])
    other = ema.StateDictEMA(net(), [0.5, 0.9]).state_dict()
    for parameter in model.parameters():
        parameter.data.add_(1)
    act = {
        "update": lambda avg: avg.update(),
        "load": lambda avg: avg.load_state_dict(other),
        "to": lambda avg: avg.to(torch.float64),
        "sync": lambda avg: avg.sync(),
    }[change]

    def fresh():
        avg = copy.deepcopy(start)
        avg.state_dict()
        return avg

    done, outcomes = fresh(), set()
    for moment in moments(lambda: act(done), every=47):
        avg = fresh()
        interrupt(lambda avg=avg: act(avg), moment)
        outcomes.add(repr(avg.state_dict()))
    assert outcomes == {repr(start.state_dict()), repr(done.state_dict())}


def test_the_body_of_a_block_stops_at_once(moved):
    with pytest.raises(KeyboardInterrupt), moved.avg.applied():
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it went on")


def test_a_handler_that_saves_sees_a_whole_state():
    def decay(n):
        signal.raise_signal(signal.SIGUSR1) if n == 2 else None
        return 0.5

    avg, steps = ema.StateDictEMA(net(), decay), []
    before = signal.signal(signal.SIGUSR1, lambda *_: steps.append(avg.state_dict()["step"]))
    try:
        avg.update()
        avg.update()
        with avg.applied():
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        assert steps == [2] and signal.getsignal(signal.SIGUSR1) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGUSR1, before)


@one_strategy
@pytest.mark.parametrize("in_place", [False, True])
def test_a_thread_saves_while_training_goes_on(rig, in_place):
    """At step n every weight is n, and so is the average of decay 0."""
    model = nn.Sequential(*(nn.Linear(1100, 1000, bias=False) for _ in range(3)))
    r, finished = rig(model, {"last": 0, "first": 1}), threading.Event()
    r.fill(0)
    for name in r.avg.names:
        r.avg.sync(name)

    def save():
        steps = set()
        while not finished.is_set():
            state = r.avg.state_dict()
            for name, expected in (("last", state["step"]), ("first", 0)):
                assert all((t == expected).all() for t in state["averages"][name].values())
            steps.add(state["step"])
        return steps

    with ThreadPoolExecutor() as pool:
        saving = pool.submit(save)
        try:
            for step in range(1, 16):
                r.fill(step)
                r.step()
                with r.avg.applied("first", in_place=in_place):
                    assert all((p == 0).all() for p in model.parameters())
                assert all((p == step).all() for p in model.parameters())
        finally:
            finished.set()
        assert len(saving.result()) > 1


def test_a_handler_that_the_body_sets_waits_too():
    class Signalling(nn.Linear):
        def train(self, mode=True):
            signal.raise_signal(signal.SIGUSR1) if armed else None
            return super().train(mode)

    armed, seen = False, []
    model = Signalling(1, 1).eval()
    avg, before = ema.StateDictEMA(model), signal.getsignal(signal.SIGUSR1)
    model.bias.data.fill_(7)
    try:
        with avg.applied():
            signal.signal(signal.SIGUSR1, lambda *_: seen.append(model.bias.item()))
            armed = True
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [7]
