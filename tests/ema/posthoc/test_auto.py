"""`ema.Auto` in a loop of one's own."""

import copy
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch import nn

import ema
from ema.posthoc import scoring, snapshots
from ema.posthoc.scoring import Part
from tests import cli
from tests.ema.posthoc.test_intervals import paired
from tests.helpers import assert_same, net, snapshot


def batch(step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(step))


def start(folder, model=None, kind=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = model or net()
    optimizer = kind(model.parameters(), lr=0.05)
    return model, optimizer, ema.Auto(model, optimizer, folder, **options)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        (model(batch(step)) - 3 * batch(-step - 9)[:, :1]).square().mean().backward()  # noisy
        optimizer.step()


def losses(model, seed=-1):
    inputs = torch.randn(200, 4, generator=torch.Generator().manual_seed(seed))
    return model(inputs).square().mean(1)


def walk(folder, values, **options):
    """A run whose one weight takes these values."""
    model, optimizer, auto = start(folder, nn.Linear(1, 1, bias=False), **options)
    for value in values:
        nn.init.constant_(model.weight, value)
        optimizer.step()
    return model, auto


def test_the_winner_is_in_the_model_and_the_raw_weights_come_back(tmp_path, capsys):
    model, optimizer, auto = start(tmp_path)
    train(model, optimizer, range(100))
    assert "at most 30 snapshots" in capsys.readouterr().err
    raw, random = snapshot(model), torch.get_rng_state()
    result = auto.select(losses, test=lambda model: losses(model, -2))
    assert model.training and torch.get_rng_state().equal(random)
    assert 20 <= len(result.table) <= 30 and result.name != "raw" and "<- selected" in str(result)
    best = min(row.score for row in result.table.values())
    assert losses(model.eval()).mean().item() == pytest.approx(best, rel=1e-5)
    ours = losses(model, -2).detach()
    with pytest.raises(RuntimeError, match="call restore"):
        optimizer.step()
    auto.restore()
    assert_same(snapshot(model), raw)
    assert result.minus_raw == paired(ours.tolist(), losses(model, -2).tolist())
    assert "is better than raw: test score" in result.verdict.splitlines()[-1]
    train(model.train(), optimizer, range(100, 110))
    assert auto.step == 110 and auto.select(losses).table["raw"].step == 110


def test_it_changes_no_training(tmp_path):
    model, optimizer, _ = start(tmp_path)
    plain = copy.deepcopy(model)
    train(model, optimizer, range(20))
    train(plain, torch.optim.Adam(plain.parameters(), lr=0.05), range(20))
    assert_same(snapshot(model), snapshot(plain))


def test_a_run_that_overshoots_gets_an_average_that_ends_early(tmp_path):
    model, auto = walk(tmp_path, range(1, 401))
    result = auto.select(lambda model: -abs(model.weight.item() - 70), direction="max")
    assert model.weight.item() == pytest.approx(70, abs=5) and result.step < 200
    assert "stopping early may be" in result.verdict and "overstates" in result.verdict
    assert "cannot be told from noise" in result.verdict


@pytest.mark.parametrize("steps", [1, 2, 8, 9, 17, 25, 33, 241])
def test_a_run_of_any_length_is_searched(tmp_path, steps):
    model, auto = walk(tmp_path, range(1, steps + 1))
    auto.select(lambda model: abs(model.weight.item() - (steps + 1) / 2))
    assert model.weight.item() == pytest.approx((steps + 1) / 2, rel=0.1)


def test_raw_wins_if_nothing_is_better(tmp_path):
    model, auto = walk(tmp_path, [*[0] * 49, 7])
    result = auto.select(lambda model: (model.weight - 7).abs().flatten().repeat(5))
    assert (result.name, result.step, model.weight.item()) == ("raw", 50, 7)
    assert "check that it scores the model" in auto.select(lambda _: 1).verdict


def test_an_average_from_before_the_run_diverged_wins(tmp_path):
    model, auto = walk(tmp_path, [*[3] * 40, *[torch.nan] * 40])
    assert auto.select(lambda model: abs(model.weight.item() - 3)).step <= 40
    assert model.weight.item() == pytest.approx(3)


def test_snapshots_stay_few_and_evenly_spread(tmp_path):
    _, auto = walk(tmp_path, range(1001), limit=10)
    auto.snapshot()
    assert snapshots.steps_in(tmp_path) == [64, 128, 192, *range(256, 1000, 128), 1001]
    mean = ema.average_checkpoints(tmp_path).weights["weight"]
    assert mean.item() == pytest.approx(500, rel=0.01)


def test_a_short_disk_gets_fewer_snapshots(tmp_path, monkeypatch, capsys):
    def disk_usage(_):
        return SimpleNamespace(free=size - sum(f.stat().st_size for f in tmp_path.glob("*/*")))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    size, wide = 12 * 8 * 40_000, nn.Linear(4, 8000)
    train(*start(tmp_path / "short", wide)[:2], range(100))
    assert "at most 4 snapshots (the disk is short)" in capsys.readouterr().err
    assert snapshots.steps_in(tmp_path / "short") == [16, 32, 64, 96]
    size = 0
    with pytest.raises(OSError, match=r"snapshots need 1\.3 MB"):
        train(*start(tmp_path / "none", wide)[:2], range(1))


def test_it_resumes_with_the_optimizers_state(tmp_path):
    model, optimizer, straight = start(tmp_path / "straight", limit=5)
    train(model, optimizer, range(90))
    twin, optimizer, _ = start(tmp_path / "stopped", limit=5)
    train(twin, optimizer, range(21))
    torch.save([twin.state_dict(), optimizer.state_dict()], tmp_path / "checkpoint.pt")
    train(twin, optimizer, range(500, 530))
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)

    def resumed(folder):
        twin, optimizer, auto = start(tmp_path / folder, limit=5)
        twin.load_state_dict(saved[0])
        optimizer.load_state_dict(copy.deepcopy(saved[1]))
        train(twin, optimizer, range(21, 90))
        return twin, auto

    twin, auto = resumed("stopped")
    assert auto.select(losses) == straight.select(losses)
    assert_same(snapshot(twin), snapshot(model))
    with pytest.warns(UserWarning, match="the averages start here"):
        assert resumed("elsewhere")[1].select(losses).table["raw"].step == 69


def test_another_process_can_search_the_folder_and_another_run_cannot_spoil_it(tmp_path):
    model, optimizer, auto = start(tmp_path)
    train(model, optimizer, range(30))
    expected = auto.select(losses)
    with pytest.raises(RuntimeError, match="holds another recording"):
        train(*start(tmp_path)[:2], range(1))
    fresh, _, later = start(tmp_path)
    held, found = snapshot(fresh), later.select(losses)
    assert (found.name, found.minus_raw) == (expected.name, expected.minus_raw)
    assert_same(snapshot(fresh), snapshot(model))
    later.restore()
    assert_same(snapshot(fresh), held)


def test_weights_that_were_not_recorded_are_a_candidate(tmp_path):
    walk(tmp_path, range(20))
    model, _, auto = start(tmp_path, nn.Linear(1, 1, bias=False))
    nn.init.constant_(model.weight, 99)
    result = auto.select(lambda model: abs(model.weight.item() - 99))
    assert (result.name, model.weight.item()) == ("held", 99)
    assert "No step was recorded here" in result.verdict
    with pytest.raises(ValueError, match="snapshots of another model"):
        start(tmp_path)[2].select(losses)


def test_a_layer_that_was_frozen_later_is_loaded_in_another_process(tmp_path):
    model, optimizer, auto = start(tmp_path)
    train(model, optimizer, range(30))
    auto.select(losses)
    (fresh := net())[0].requires_grad_(False)
    start(tmp_path, fresh)[2].select(losses)
    assert_same(snapshot(fresh), snapshot(model))


def test_another_runs_state_is_refused_and_deletes_nothing(tmp_path):
    model, other, _ = start(tmp_path / "other")
    train(model, other, range(9))
    train(*start(tmp_path / "own")[:2], range(24))
    model, optimizer, auto = start(tmp_path / "own")
    optimizer.load_state_dict(other.state_dict())
    for action in (lambda: train(model, optimizer, range(1)), auto.snapshot):
        with pytest.raises(RuntimeError, match="snapshots of another run"):
            action()
    assert snapshots.steps_in(tmp_path / "own") == [8, 16, 24]


def test_another_spacing_on_a_resume_deletes_nothing(tmp_path):
    model, optimizer, _ = start(tmp_path)
    train(model, optimizer, range(40))
    model, again, _ = start(tmp_path, snapshot_every=50)
    again.load_state_dict(optimizer.state_dict())
    train(model, again, range(10))
    assert snapshots.steps_in(tmp_path) == [8, 16, 24, 32, 40, 50]


def test_numbers_from_shards_and_batches_that_do_not_add_up():
    assert scoring.difference([Part(1), Part(0)], [Part(0.9), Part(1)]).mean == pytest.approx(-0.45)
    batches, sizes = np.array([0.5, 0.6, 0.8]), np.array([8, 8, 4])
    theirs = [Part(0.6, batches, sizes)]
    lower = batches - [0.01, 0.02, 0.04]
    assert scoring.difference([Part(0.58, lower, sizes)], theirs).high > -0.02
    assert np.isnan(scoring.difference([Part(0.6, lower, sizes)], theirs).high)


def test_a_frozen_base_stays_out_of_the_files_until_it_is_trained(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), net())
    model, optimizer, auto = start(tmp_path, model)
    base = snapshot(model[0])
    train(model, optimizer, range(20))
    auto.select(losses)
    assert_same(snapshot(model[0]), base)
    names = {name.split("/")[-1] for file in tmp_path.iterdir() for name in load_file(file)}
    assert "0.weight" not in names and "1.1.running_mean" in names
    auto.restore()
    train(model.requires_grad_(True), optimizer, range(20, 60))
    raw = snapshot(model)
    best = min(row.score for row in auto.select(losses).table.values())
    assert losses(model.eval()).mean().item() == pytest.approx(best, rel=1e-5)
    auto.restore()
    assert_same(snapshot(model), raw)


def test_statistics_that_the_score_recomputes_are_delivered(tmp_path):
    def recomputing(model):
        torch.optim.swa_utils.update_bn(map(batch, range(5)), model)
        return losses(model)

    model, optimizer, auto = start(tmp_path)
    train(model, optimizer, range(30))
    raw, result = snapshot(model), auto.select(recomputing, test=losses)
    assert losses(model.eval()).mean().item() == pytest.approx(result.table[result.name].score)
    auto.restore()
    assert_same(snapshot(model), raw)


def test_schedule_free_is_judged_at_its_evaluation_weights(tmp_path):
    model, optimizer, auto = start(tmp_path, nn.Linear(4, 2), schedulefree.AdamWScheduleFree)
    optimizer.train()
    train(model, optimizer, range(20))
    twin, its_optimizer = copy.deepcopy((model, optimizer))
    its_optimizer.eval()
    assert auto.select(losses).table["raw"].score == pytest.approx(losses(twin).mean().item())


def test_faults_in_the_score_leave_the_raw_weights(tmp_path):
    model, optimizer, auto = start(tmp_path)
    with pytest.raises(RuntimeError, match="no optimizer step"):
        auto.select(losses)
    train(model, optimizer, range(10))
    raw, scores = snapshot(model), iter([1, 2, 3, 4, {"loss": 5}])
    with pytest.raises(ValueError, match="the score is a dict"):
        auto.select(lambda _: next(scores))
    with pytest.raises(ValueError, match="the score is a tuple"):
        auto.select(lambda _: (0.3, 0.9))
    with pytest.raises(ValueError, match="pass direction='max'"):
        auto.select(lambda model: losses(model) < 1)
    with pytest.raises(ValueError, match="NaN for all weights"):
        auto.select(lambda _: torch.nan)
    with pytest.raises(ValueError, match="use 'min' or 'max'"):
        auto.select(losses, direction="minimize")
    assert_same(snapshot(model), raw)


@pytest.mark.slow
def test_under_ddp_and_fsdp(tmp_path):
    process = cli.start(str(tmp_path), 2, module="tests.ema.posthoc.on_two_ranks")
    assert cli.finish(process).count("all checks ran") == 2
