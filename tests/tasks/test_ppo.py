import gymnasium
import pytest
import torch

import ema
from tasks import Context
from tasks.data.environments import Environments
from tasks.models.policy import ActorCritic
from tasks.ppo import PPO, estimate_advantages
from tests.cli import board, state
from tests.helpers import assert_same
from trainer.store.metrics import curves

CPU = torch.device("cpu")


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


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_solves_cartpole(cli, seed):
    """The runs of the table in docs/tasks.md. Whether one stays solved turns on its rounding."""
    cli(f"task=ppo +ema=rollout seed={seed} +optimizer.fused=false hydra.run.dir=run")
    assert board("run/ema-0.9")["test/return"][-1][1] >= 475


@pytest.mark.slow
def test_ppo_delivers_a_policy_that_solves_cartpole_even_if_it_unlearns(cli):
    cli("task=ppo +ema=rollout seed=1 hydra.run.dir=run")
    assert cli.json("evaluate run")["test"]["return"] >= 475
