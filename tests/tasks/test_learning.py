"""Diffusion, PPO and language models."""

import math

import gymnasium
import pytest
import scipy.linalg
import torch

import ema
from tasks import Context
from tasks.diffusion import Diffusion, frechet
from tasks.environments import Environments
from tasks.models.denoisers import UNet
from tasks.models.policy import ActorCritic
from tasks.ppo import PPO, estimate_advantages
from tests.cli import board, state
from tests.helpers import assert_same
from trainer.metrics import curves

CPU = torch.device("cpu")


def test_frechet_against_scipy():
    a, b = (torch.randn(5, 30, dtype=torch.float64).cov() for _ in range(2))
    expected = 5 * 4 + a.trace() + b.trace() - 2 * scipy.linalg.sqrtm((a @ b).numpy()).real.trace()
    assert frechet((torch.zeros(5), a), (torch.full((5,), 2.0), b)) == pytest.approx(
        float(expected)
    )


def test_the_exact_velocity_has_no_loss_and_no_distance():
    picture = torch.rand(1, 4, 4)
    task = Diffusion(torch.utils.data.TensorDataset(picture.expand(40, 1, 4, 4)), samples=8)
    task.setup(None, Context(CPU, seed=0, batch_size=4))
    metrics = task.evaluate(lambda x, t: (picture * 2 - 1 - x) / (1 - t.view(-1, 1, 1, 1)), "val")
    assert metrics == pytest.approx({"loss": 0, "frechet": 0, "frechet_floor": 0}, abs=1e-6)


def test_sample_grids_come_from_the_same_noise(cli):
    run = cli.train(
        "run",
        "task=diffusion model=unet model.width=4 task.samples=8 task.sampling_steps=2 "
        "train.batch_size=4 +ema=constant ema.decay=[0,0.9]",
    )
    raw, same, other = (board(run.path / name)["samples"] for name in ("raw", "ema-0", "ema-0.9"))
    assert len(raw) == 3 and raw == same != other
    assert UNet(3)(torch.zeros(2, 3, 27, 30), torch.zeros(2)).shape == (2, 3, 27, 30)


def test_a_time_limit_bootstraps_and_a_real_end_does_not():
    ends = torch.tensor([[False, False], [True, False], [False, False]])
    trace = {"reward": torch.ones(3, 2), "terminated": ends, "truncated": ends.flip(1)}
    advantages = estimate_advantages(trace, torch.zeros(3, 2), torch.full((3, 2), 10.0), 0.5, 0.5)
    assert advantages.tolist() == [[6.25, 7.5], [1, 6], [6, 6]]


def test_an_episode_ends_on_its_last_observation_and_restarts():
    games, reference = Environments("Pendulum-v1", [7]), gymnasium.make("Pendulum-v1")
    reference.reset(seed=7)
    for _ in range(200):
        outcome = games.step(torch.tensor([[5.0]]))
        last = reference.step([2.0])[0]  # the action, clipped
    assert outcome["truncated"] and not outcome["terminated"]
    assert outcome["next"][0].tolist() == pytest.approx(last.tolist(), abs=1e-4)
    assert not games.observations().equal(outcome["next"])


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_the_snapshot_acts_and_the_ratio_is_taken_against_it(env):
    task = PPO(env, envs=2, horizon=64)
    model = ActorCritic(**task.model_arguments())
    snapshot = ema.RolloutEMA(model)
    model.actor[-1].bias.data[0] = 20  # the learner would always take one action
    task.setup(model, Context(CPU, seed=0, batch_size=128, acting=snapshot.applied))
    with pytest.warns(UserWarning, match="outside the clip range"):
        batch = next(task.batches())
    actor, _ = snapshot.module()(batch["observation"])
    torch.testing.assert_close(batch["log_prob"], actor.log_prob(batch["action"]))
    assert len(batch["action"].unique()) > 1 and batch["action"].max() < 10
    assert task.diagnostics()["outside_clip"] == 1 and task.diagnostics()["kl"] > 1


def test_hard_sync_is_plain_ppo_and_passive_averages_change_nothing(cli):
    line = "task=ppo task.horizon=16 task.epochs=2 train.batch_size=32 task.episodes=1"
    plain = cli.train("plain", line)
    synced = cli.train("synced", f"{line} +ema=rollout ema.decay=[1,0.5] ema.sync_every=8")
    lagging = cli.train("lagging", f"{line} +ema=rollout_linear ema.schedule.steps=1")
    assert_same(state(plain)["model"], state(synced)["model"])
    assert set(curves(synced.rows(), "train", "kl")["raw"].values()) == {0}
    assert max(curves(lagging.rows(), "train", "kl")["raw"].values()) > 0


def test_lora_averages_hold_only_the_adapters(cli, tiny_lm):
    run = cli.train(
        "run",
        f"task=language model=lora model.name={tiny_lm} task.root={tiny_lm}/text.txt "
        "+ema=parameter_list optimizer.lr=0.02",
    )
    names = state(run)["ema"]["averages"]["ema-0.999"]
    assert names and all("lora_" in name for name in names)
    losses, final = (
        curves(run.rows(), "val", "loss")["ema-0.999"],
        run.summary()["metrics"]["ema-0.999"]["val"],
    )
    assert losses[30] < losses[10] and final["perplexity"] == pytest.approx(math.exp(final["loss"]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_solves_cartpole(cli, seed):
    cli(f"task=ppo +ema=rollout seed={seed} hydra.run.dir=run")
    assert board("run/ema-0.9")["test/return"][-1][1] >= 475
