"""The coefficients and the predicted error of an average of checkpoints."""

import math

import pytest
import torch
from safetensors.torch import save_file

import ema


def saved(folder, values):
    for step, value in values.items():
        save_file({"weight": torch.as_tensor(value)}, folder / f"step-{step}.safetensors")
    return folder


@pytest.fixture
def five(tmp_path):
    """Each checkpoint is a unit vector, so an average shows its coefficients."""
    return saved(tmp_path, dict(zip((5, 10, 15, 20, 25), torch.eye(5).double(), strict=True)))


@pytest.mark.filterwarnings("ignore:.*too far apart")
@pytest.mark.parametrize("schedule", [0.9, ema.Warmup(0.97), ema.Power(0.1), ema.HalfLife(20)])
def test_it_is_the_live_average_if_the_weights_move_in_straight_lines(tmp_path, schedule):
    corners = {step: torch.randn(6).double() for step in (0, 7, 30, 31, 60, 100)}
    live = ema.StateDictEMA({"weight": (weight := corners[0].clone())}, schedule)
    for start, end in zip(corners, list(corners)[1:], strict=False):
        for step in range(start + 1, end + 1):
            weight.copy_(corners[start].lerp(corners[end], (step - start) / (end - start)))
            live.update()
    average = ema.average_checkpoints(saved(tmp_path, corners), schedule)
    torch.testing.assert_close(average.weights, live.weights(), rtol=0, atol=1e-12)
    assert sum(average.coefficients) == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.2] * 5),
        ({"last": 2}, [0, 0, 0, 0.5, 0.5]),
        ({"last": 1}, [0, 0, 0, 0, 1]),
        ({"anneal": "linear"}, [0.2] * 5),
        ({"anneal": "sqrt"}, [math.sqrt((i + 1) / 5) - math.sqrt(i / 5) for i in range(5)]),
        ({"anneal": "cosine", "last": 3}, [0, 0, 0.25, 0.5, 0.25]),
        ({"coefficients": [-1, 0, 0, 2, 3]}, [-0.25, 0, 0, 0.5, 0.75]),
        ({"steps": [5, 4, 3, 2, 1], "last": 2}, [0.5, 0.5, 0, 0, 0]),
    ],
)
def test_coefficients(five, options, expected):
    average = ema.average_checkpoints(five, **options)
    assert average.weights["weight"].tolist() == pytest.approx(expected)
    assert average.error < 1e-9


def test_coefficients_go_with_the_order_given(five):
    paths = [five / "step-25.safetensors", five / "step-5.safetensors"]
    average = ema.average_checkpoints(paths, coefficients=[0.75, 0.25])
    assert average.weights["weight"].tolist() == [0.25, 0, 0, 0, 0.75]
    for key in ("coefficients", "steps"):  # as a shell expands a glob
        with pytest.raises(ValueError, match="alphabetical order"):
            ema.average_checkpoints(sorted(five.iterdir()), **{key: [1, 2, 3, 4, 5]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last": 6}, "there are 5 checkpoints"),
        ({"last": 0}, "set `last` to a whole number from 1 to 5"),
        ({"schedule": 99.9}, "decay"),
        ({"schedule": 0.9, "anneal": "sqrt"}, "give one of them"),
        ({"schedule": 0.9, "last": 1}, "two or more"),
        ({"schedule": 0.9, "steps": [1, 2, 3, 4, 10**12]}, "at most 10,000,000"),
        ({"anneal": "exp"}, "use one of linear"),
        ({"coefficients": [1, 1]}, "2 coefficients for 5 checkpoints"),
        ({"coefficients": [1, -1, 0, 0, 0]}, "sum to 0"),
        ({"coefficients": [1, 1, 1, 1, math.nan]}, "finite"),
        ({"steps": [1, 2, 3, 4, 4]}, "two of the steps are the same"),
    ],
)
def test_refusals(five, options, message):
    with pytest.raises(ValueError, match=message):
        ema.average_checkpoints(five, **options)


def test_half_precision_is_rounded_once_and_its_rounding_counts(tmp_path):
    start = torch.randn(4000)
    values = {step: (start + 1e-3 * torch.randn(4000)).bfloat16() for step in range(16)}
    exact, average = torch.stack([*values.values()]).double().mean(0), None
    with pytest.warns(UserWarning, match="rounding blurs"):
        weight = (average := ema.average_checkpoints(saved(tmp_path, values))).weights["weight"]
    assert (weight == exact.bfloat16()).double().mean() > 0.999
    true = (weight - exact).norm() / (values[15] - exact).norm()
    assert average.error == pytest.approx(float(true), rel=1e-3)


def test_weights_that_never_moved_come_out_bit_for_bit(tmp_path):
    weight = torch.randn(100)
    average = ema.average_checkpoints(saved(tmp_path, dict.fromkeys((1, 5, 70), weight)), 0.9)
    with pytest.warns(UserWarning, match="only a copy"):
        assert average.weights["weight"].equal(weight) and average.error == 0


@pytest.mark.parametrize("schedule", [None, 0.95])
def test_a_folder_of_snapshots_gives_the_rebuilt_average(tmp_path, schedule):
    model = torch.nn.Linear(20, 20)
    live = ema.StateDictEMA(model, schedule or ema.Uniform())
    recorder = ema.posthoc.Recorder(model, tmp_path / "snapshots", snapshot_every=5)
    for _ in range(100):
        model.weight.data += 0.01 * torch.randn(20, 20)
        live.update()
        recorder.update()
    average = ema.average_checkpoints(tmp_path / "snapshots", schedule)
    average.save(tmp_path / "out.pt")
    weights, true = torch.load(tmp_path / "out.pt"), live.weights()["weight"]
    assert weights.keys() == model.state_dict().keys() and average.steps == [100]
    assert (weights["weight"] - true).norm() < 0.05 * (model.weight - true).norm()
    assert average.reliable
    with pytest.raises(ValueError, match="holds snapshots, so only a schedule"):
        ema.average_checkpoints(tmp_path / "snapshots", last=2)
