"""Random models under random histories, against a plain float64 reference."""

import copy
import math
import random
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ema
from ema.engine.chunks import CHUNK
from ema.engine.shadows import SMALL
from tests.ema.conftest import PATHS, STRATEGIES, Rig, take_path
from tests.helpers import assert_same, snapshot

# These tests load into averages with other settings on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:the loaded state changes")

DTYPES = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
DECAYS = st.floats(0, 1)
SCHEDULES = st.one_of(
    *(
        st.builds(kind, DECAYS)
        for kind in (ema.Constant, ema.Warmup, ema.Debiased, ema.InversePower)
    ),
    st.builds(ema.Ramp, DECAYS, st.floats(0.5, 9)),
    st.builds(ema.Power, st.floats(0.01, 0.28)),
    st.builds(ema.Cosine, DECAYS, DECAYS, st.integers(1, 9)),
    st.just(ema.Uniform()),
)
LEAF = st.tuples(
    st.lists(st.integers(1, 5), max_size=3), DTYPES, st.sampled_from(["own", "tied", "turned"])
)
TREES = st.recursive(
    LEAF, lambda children: st.lists(children, min_size=1, max_size=3), max_leaves=6
)
ACTIONS = st.tuples(
    st.sampled_from(["update"] * 5 + ["swap", "meddle", "meddle", "sync", "cast", "reload"]),
    st.integers(0, 9),
    DTYPES,
)
EACH_ACTION = [
    (action, pick, torch.float32)
    for pick, action in enumerate(
        ["update", "swap", "meddle", "reload", "update", "swap", "meddle"]
    )
]


def grow(tree, made):
    if isinstance(tree, list):
        return nn.ModuleList(grow(child, made) for child in tree)
    shape, dtype, kind = tree
    values, module = torch.randn(shape).to(dtype), nn.Module()
    values = values.permute(list(range(values.dim()))[::-1]) if kind == "turned" else values
    made.append(made[0] if kind == "tied" and made else nn.Parameter(values))
    module.weight = made[-1]
    module.register_buffer("level", torch.randn(2).to(dtype))
    module.register_buffer("count", torch.tensor(0))
    return module


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    TREES,
    st.lists(SCHEDULES, min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(0, 3),
    st.sampled_from(PATHS),
    st.lists(ACTIONS, min_size=5, max_size=25),
)
def test_against_float64(strategy, tree, schedules, every, start, path, actions):
    with pytest.MonkeyPatch.context() as patch:
        take_path(patch, path)
        play(
            strategy,
            grow(tree, []),
            dict(zip("abc", schedules, strict=False)),
            every,
            start,
            actions,
        )


@pytest.mark.parametrize("strategy", STRATEGIES)
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(DTYPES, st.lists(SCHEDULES, min_size=1, max_size=2), st.permutations(EACH_ACTION))
def test_at_full_size(strategy, dtype, schedules, actions):
    """As shipped: packed tensors, one that is updated alone, and one that spans two chunks."""
    sizes = [[3], [SMALL - 1], [SMALL], [1025, CHUNK // 1024]]
    model = grow([(size, dtype, "turned") for size in sizes], [])
    play(strategy, model, dict(zip("ab", schedules, strict=False)), 1, 0, actions)


def meddle(r, draws, dtype, state):
    """What people do inside a chunk."""
    for _ in range(4):
        tensor = draws.choice(list(r.model.state_dict(keep_vars=True).values()))
        match draws.randrange(8):
            case 0:
                tensor.data.add_(1)
            case 1 | 2 as kind:
                zeros = {k: torch.zeros_like(v) for k, v in r.model.state_dict().items()}
                r.model.load_state_dict(zeros, assign=kind == 2)
            case 3:
                r.model.to(dtype)
            case 4:
                with r.avg.applied(draws.choice(r.avg.names)):
                    meddle(r, draws, dtype, state)
            case 5:
                assert_same(r.avg.state_dict(), state)
            case 6:
                with pytest.raises(RuntimeError, match="leave applied"):
                    r.avg.load_state_dict(state)
            case 7:
                raise KeyboardInterrupt


def play(strategy, model, schedules, every, start, actions):
    def live():
        skipped = ("count",) if strategy == "state_dict" else ("count", "level")
        state = model.state_dict()
        return {k: v.double().clone() for k, v in state.items() if not k.endswith(skipped)}

    r = Rig(strategy, model, schedules, every=every, start=start)
    expected, waiting, step = {n: live() for n in schedules}, {n: [] for n in schedules}, 0
    for action, pick, dtype in actions:
        name = list(schedules)[pick % len(schedules)]
        if action == "update":
            for buffer in model.buffers():
                buffer += 1
            r.wander(1)
            step += 1
            for name, schedule in schedules.items():
                waiting[name].append(schedule(step - start) if step > start else 0)
                if step <= start or (step - start) % every == 0:
                    decay, waiting[name] = math.prod(waiting[name]), []
                    expected[name] = {
                        k: decay * expected[name][k] + (1 - decay) * v for k, v in live().items()
                    }
        elif action == "swap":
            raw, weights = snapshot(model), r.avg.weights(name)
            with r.avg.applied(name, in_place=pick > 4):
                assert_same(snapshot(model), {k: v.to(raw[k].dtype) for k, v in weights.items()})
            assert_same(snapshot(model), raw)
        elif action == "meddle":
            raw, state = snapshot(model), r.avg.state_dict()
            with suppress(KeyboardInterrupt), r.avg.applied(name):
                meddle(r, random.Random(pick + step), dtype, state)
            assert_same([snapshot(model), r.avg.state_dict()], [raw, state])
        elif action == "sync":
            r.avg.sync(name)
            expected[name], waiting[name] = live(), []
        elif action == "cast":
            model.to(dtype)
        else:
            state, model = r.avg.state_dict(), copy.deepcopy(model)
            r = Rig(strategy, model)
            r.avg.load_state_dict(state)
    for name in schedules:
        weights = r.avg.weights(name)
        for key, value in expected[name].items():
            torch.testing.assert_close(weights[key].double(), value, rtol=1e-5, atol=1e-5)
