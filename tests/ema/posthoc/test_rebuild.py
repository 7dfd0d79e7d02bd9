import copy
import os

import pytest
import torch
from torch import nn

import ema
from ema.posthoc import Recorder, profiles, reconstruct
from tests.helpers import assert_same, net, snapshot

TARGETS = {
    "0.02": (ema.Power(0.02), 0.04),
    "0.15": (ema.Power(0.15), 0.002),
    "0.25": (ema.Power(0.25), 0.004),
    "0.98": (ema.Constant(0.98), 0.03),
    "0.998": (ema.Constant(0.998), 0.004),
    "warmup": (ema.Warmup(0.995), 0.004),
    "custom": (lambda n: 1 - 1 / (1 + n**0.8), 0.004),
}


def distance(first, second):
    return (first["weight"] - second["weight"]).norm().item()


def wander(model, averagers, steps, seed=0):
    draws = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.01 * torch.randn(parameter.shape, generator=draws)
        for averager in averagers:
            averager.update()


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    """A random walk of 2,000 steps, with the true averages at steps 1,230 and 2,000."""
    folder, model = tmp_path_factory.mktemp("walk"), nn.Linear(64, 64, bias=False)
    live = ema.StateDictEMA(model, {n: s for n, (s, _) in TARGETS.items()} | {"short": 0.8})
    kinds = {"full": torch.float32, "half": torch.bfloat16}
    averagers = [live, *(Recorder(model, folder / name, 100, dtype=d) for name, d in kinds.items())]
    truth = {}
    for steps in (1230, 770):
        wander(model, averagers, steps, seed=steps)
        truth[live.step] = {"raw": snapshot(model)} | {n: live.weights(n) for n in live.names}
    return folder, truth


def error(rebuilt, truth, name):
    return distance(rebuilt.weights, truth[name]) / distance(truth["raw"], truth[name])


@pytest.mark.parametrize("name", TARGETS)
def test_rebuilt_averages_are_close_and_know_how_close(walk, name):
    (folder, truth), (schedule, bound) = walk, TARGETS[name]
    rebuilt = reconstruct(folder / "full", schedule)
    assert rebuilt.reliable and error(rebuilt, truth[2000], name) < bound
    assert rebuilt.error == pytest.approx(error(rebuilt, truth[2000], name), rel=0.2)
    half = reconstruct(folder / "half", schedule)
    assert half.error == pytest.approx(error(half, truth[2000], name), rel=0.3)


def test_a_step_between_snapshots(walk):
    folder, truth = walk
    rebuilt = reconstruct(folder / "full", ema.Power(0.15), step=1230)
    assert rebuilt.error == pytest.approx(error(rebuilt, truth[1230], "0.15"), rel=0.2)
    with pytest.raises(ValueError, match="last snapshot is of step 2000"):
        reconstruct(folder / "full", 0.99, step=2001)


def test_a_short_window_is_flagged(walk):
    with pytest.warns(UserWarning, match="cannot be rebuilt"):
        rebuilt = reconstruct(walk[0] / "full", 0.8)
    assert not rebuilt.reliable
    assert rebuilt.error == pytest.approx(error(rebuilt, walk[1][2000], "short"), rel=0.1)


def test_the_fit_is_weighted_least_squares_on_cumulative_profiles():
    bases = [profiles.Basis(t, e) for t in (20, 45, 60) for e in (8.0, 18.0)] + [
        profiles.Basis(60, profiles.RAW)
    ]
    j = torch.arange(60.0, dtype=torch.float64)
    matrix = torch.stack([(1 - (j / t) ** e) * (j < t) for t, e in bases], dim=1)
    target = (1 - 0.9 ** (50 - j)) * (j < 50)
    sizes = 1 / (1 + j)
    solution = torch.linalg.lstsq(matrix * sizes.sqrt()[:, None], target * sizes.sqrt()).solution
    fit = profiles.fit(bases, profiles.shares(ema.Constant(0.9), 50), sizes, j.new_zeros(7))
    torch.testing.assert_close(fit, solution, atol=1e-5, rtol=0)
    torch.testing.assert_close(profiles.combined(bases, fit), matrix @ fit)


@pytest.mark.filterwarnings("ignore:.*cannot be rebuilt")
@pytest.mark.parametrize("options", [{}, {"trainable_only": True}, {"dtype": torch.float16}])
def test_a_whole_model(tmp_path, options):
    model = nn.Sequential(net(), nn.Linear(2, 2), nn.Linear(2, 2))
    model[2].weight = model[1].weight
    model[0][0].requires_grad_(False)
    recorder = Recorder(model, tmp_path, 20, **options)
    for step in range(105):
        model[0][1].running_var.fill_(100 if step % 20 > 12 else 1e-3)  # invites overshooting
        model[0][1].num_batches_tracked += 1
        wander(model, [recorder], 1, seed=step)
    recorder.snapshot()
    for decay in (0.5, 0.8, 0.99):
        weights = reconstruct(tmp_path, decay).weights
        assert (weights["0.1.running_var"] > 0).all() and weights["0.1.num_batches_tracked"] == 105
        assert_same(
            [weights["0.0.weight"], weights["2.weight"]],
            [model[0][0].weight.data, weights["1.weight"]],
        )
        copy.deepcopy(model).load_state_dict(weights)


def test_resuming_forgets_what_came_after_the_state(tmp_path):
    model = net()
    twin = copy.deepcopy(model)
    straight, stopped = Recorder(model, tmp_path / "a", 10), Recorder(twin, tmp_path / "b", 10)
    wander(model, [straight], 7)
    wander(twin, [stopped], 7)
    state, weights = stopped.state_dict(), snapshot(twin)
    wander(twin, [stopped], 40, seed=9)
    resumed = Recorder(twin := net(), tmp_path / "b", 10)
    twin.load_state_dict(weights)
    resumed.load_state_dict(state)
    wander(model, [straight], 23, seed=1)
    wander(twin, [resumed], 23, seed=1)
    assert_same(*(reconstruct(tmp_path / name, 0.95).weights for name in "ab"))


def test_refusals(tmp_path):
    model = net()
    with pytest.raises(ValueError, match="no snapshots"):
        reconstruct(tmp_path, 0.9)
    with pytest.raises(ValueError, match="would break the profiles"):
        Recorder(model, tmp_path, 5, sync_every=3)
    wander(model, [recorder := Recorder(model, tmp_path, 5)], 10)
    with pytest.raises(RuntimeError, match="would break the profiles"):
        recorder.sync()
    with pytest.raises(RuntimeError, match="another recording"):
        Recorder(model, tmp_path, 5).update()
    with pytest.raises(ValueError, match="its own folder"):
        Recorder(model, tmp_path / "other", 5).load_state_dict(recorder.state_dict())
    with pytest.raises(ValueError, match="from 0 to 1"):
        reconstruct(tmp_path, lambda n: 2)
    os.truncate(next(tmp_path.glob("step-*")), 100)
    with pytest.raises(ValueError, match="damaged; delete it"):
        reconstruct(tmp_path, 0.9)


@pytest.mark.parametrize("options", [{}, {"exclude": "*.bias"}, {"include": "3.*"}])
def test_a_recorder_like_an_average_rebuilds_its_weights(rig, tmp_path, options):
    model = net()
    model[3].weight.requires_grad_(False)
    r = rig(model, ema.Power(0.05), **options)
    recorder = Recorder(model, tmp_path, snapshot_every=5, like=r.avg)
    for step in range(10):
        model(torch.randn(8, 4))
        r.wander(1)
        recorder.update()
        if step == 6:
            state, recorder = recorder.state_dict(), Recorder(model, tmp_path, 5, like=r.avg)
            recorder.load_state_dict(state)
    rebuilt = reconstruct(tmp_path, ema.Power(0.05))
    torch.testing.assert_close(rebuilt.weights, r.avg.weights(), atol=1e-4, rtol=1e-4)
    tracked = r.avg.state_dict()["averages"]["power-0.05"].values()
    assert recorder.snapshot_bytes == 2 * sum(tensor.nbytes for tensor in tracked)
    with pytest.raises(ValueError, match="like chooses"):
        Recorder(model, tmp_path, 5, like=r.avg, exclude="0.*")


def test_the_mean_age_of_a_constant_decay(tmp_path):
    recorder = Recorder(net(), tmp_path, snapshot_every=10)
    for _ in range(100):
        recorder.update()
    assert reconstruct(tmp_path, 0.95).mean_age == pytest.approx(0.95 * (1 - 0.95**100) / 0.05)


def test_a_tensor_that_is_referred_to_and_changes_later_counts_in_the_fit(tmp_path):
    model = torch.nn.Linear(8, 8)
    first = model.weight.detach().clone()

    def refer(name, tensor):
        return "first" if name == "weight" and tensor.equal(first) else None

    recorders = [
        ema.posthoc.Recorder(model, tmp_path / name, 20, refer=given)
        for name, given in (("whole", None), ("referred", refer))
    ]
    for step in range(200):
        moving = model.bias if step < 100 else model.weight
        moving.data.add_(torch.randn_like(moving))
        for recorder in recorders:
            recorder.update()
    whole = reconstruct(tmp_path / "whole", 0.98)
    referred = reconstruct(tmp_path / "referred", 0.98, resolve={"first": first}.__getitem__)
    assert referred.error == pytest.approx(whole.error) and not referred.references
    torch.testing.assert_close(referred.weights, whole.weights)
