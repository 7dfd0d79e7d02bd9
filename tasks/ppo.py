"""Proximal policy optimisation on Gymnasium, where a lagging snapshot may collect the rollouts."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import kl_divergence

from tasks import randomness
from tasks.base import Context, Task
from tasks.data.batches import send
from tasks.data.environments import Environments
from tasks.measured import Measured

_STALE_SHARE = 0.3  # of samples outside the clip range before any update, above which we warn


class PPO(Task):
    """Trains a policy on a Gymnasium environment, and selects weights by the mean `return`.

    The model maps observations to (a torch distribution over actions, values). Rollouts are
    collected inside `context.acting()`, so with the `rollout` strategy the first average acts.

    Args:
        env: the name of an environment with `Discrete` or `Box` actions.
        envs, horizon: a rollout is `horizon` steps in each of `envs` environments, over all ranks.
        epochs: passes over each rollout.
        gamma: the discount of later rewards.
        gae_lambda: the lambda of generalised advantage estimation.
        clip: how far from 1 the importance ratio may move before it is clipped.
        value_weight, entropy_weight: the weights of the value loss and the entropy bonus.
        episodes: played with the most likely action in each evaluation.

    Raises:
        ValueError: in `setup`, unless the number of ranks divides `envs`, and the batch size
            divides `envs * horizon`.

    Example:
        >>> PPO("CartPole-v1").model_arguments()
        {'observations': 4, 'actions': 2, 'continuous': False}
    """

    metric, direction = "return", "max"
    # Under FSDP every forward pass is a collective, and ranks' episodes differ in length.
    parallel_modes = ("ddp",)

    def __init__(
        self,
        env: str = "CartPole-v1",
        envs: int = 8,
        horizon: int = 128,
        epochs: int = 10,
        gamma: float = 0.98,
        gae_lambda: float = 0.8,
        clip: float = 0.2,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
        episodes: int = 10,
    ) -> None:
        if min(envs, horizon, epochs, episodes) < 1:
            raise ValueError("envs, horizon, epochs and episodes must each be 1 or more")
        if not (0 <= gamma <= 1 and 0 <= gae_lambda <= 1):
            raise ValueError(f"gamma is {gamma} and gae_lambda {gae_lambda}; use 0 to 1 for both")
        self.env, self.envs, self.horizon, self.epochs = env, envs, horizon, epochs
        self.gamma, self.gae_lambda, self.clip = gamma, gae_lambda, clip
        self.value_weight, self.entropy_weight, self.episodes = (
            value_weight,
            entropy_weight,
            episodes,
        )
        self.spaces = Environments(env, seeds=[0]).describe()
        self.rollout: dict[str, Tensor] = {}
        self.rollouts = self.used = 0
        self.figures: dict[str, float] = {}
        self._warned = False

    def model_arguments(self) -> dict[str, Any]:
        return self.spaces

    def setup(self, model: nn.Module, context: Context) -> None:
        super().setup(model, context)
        if self.envs % context.world_size:
            raise ValueError(
                f"envs is {self.envs}; use a multiple of the {context.world_size} ranks"
            )
        if (samples := self.envs * self.horizon) % context.batch_size:
            raise ValueError(
                f"a rollout has envs * horizon = {samples} samples; "
                f"use a train.batch_size that divides it, not {context.batch_size}"
            )
        self._start_environments()

    def _start_environments(self) -> None:
        own = range(self.context.rank, self.envs, self.context.world_size)
        seeds = [randomness.derive(self.context.seed, "env", self.rollouts, i) for i in own]
        self.environments, self.rollout = Environments(self.env, seeds), {}

    def batches(self) -> Iterator[dict[str, Tensor]]:
        context = self.context
        per_epoch = self.envs * self.horizon // context.batch_size
        while True:
            if not self.rollout or self.used == per_epoch * self.epochs:
                self.rollout, self.used = self._collect(), 0
            epoch, index = divmod(self.used, per_epoch)
            shuffle = randomness.generator(context.seed, self.rollouts, epoch, context.rank)
            order = torch.randperm(len(self.rollout["action"]), generator=shuffle)
            self.used += 1
            chosen = order.chunk(per_epoch)[index]
            yield {
                name: send(values[chosen], context.device) for name, values in self.rollout.items()
            }

    def loss(self, model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
        policy, values = model(batch["observation"])
        ratio = (policy.log_prob(batch["action"]) - batch["log_prob"]).exp()
        advantage = batch["advantage"] - batch["advantage"].mean()
        advantage = advantage / (advantage.std(correction=0) + 1e-8)
        gain = torch.min(ratio * advantage, ratio.clamp(1 - self.clip, 1 + self.clip) * advantage)
        value_loss = (values - batch["target"]).square().mean()
        entropy = policy.entropy().mean()
        return -gain.mean() + self.value_weight * value_loss - self.entropy_weight * entropy

    @torch.no_grad()
    def _collect(self) -> dict[str, Tensor]:
        device, steps = self.context.device, []
        with self.context.acting():
            for _ in range(self.horizon):
                seen = self.environments.observations()
                action = self.model(seen.to(device))[0].sample().cpu()
                steps.append(
                    {"observation": seen, "action": action, **self.environments.step(action)}
                )
            trace = {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
            observations = trace["observation"].flatten(0, 1).to(device)
            actions = trace["action"].flatten(0, 1).to(device)
            # The importance ratio is taken against the policy that acted.
            actor, _ = self.model(observations)
            log_probs = actor.log_prob(actions)
        learner, values = self.model(observations)
        _, next_values = self.model(trace["next"].flatten(0, 1).to(device))
        values, next_values = (v.cpu().view(self.horizon, -1) for v in (values, next_values))
        advantages = estimate_advantages(trace, values, next_values, self.gamma, self.gae_lambda)
        self.rollouts += 1
        ratios = (learner.log_prob(actions) - log_probs).exp()
        self._record(kl_divergence(actor, learner), (ratios - 1).abs() > self.clip)
        return {
            "observation": observations.cpu(),
            "action": actions.cpu(),
            "log_prob": log_probs.cpu(),
            "advantage": advantages.flatten(),
            "target": (advantages + values).flatten(),
        }

    def _record(self, divergences: Tensor, outside: Tensor) -> None:
        means = torch.stack([divergences.mean(), outside.float().mean()]).cpu()
        kl, share = (self.context.total(means) / self.context.world_size).tolist()
        steps = self.rollouts * self.envs * self.horizon
        self.figures = {"kl": kl, "outside_clip": share, "env_steps": steps}
        if share > _STALE_SHARE and not self._warned:
            self._warned = True
            warnings.warn(
                f"{share:.0%} of a rollout is outside the clip range before any update: the acting "
                "snapshot lags too far behind. Lower ema.decay or ema.sync_every",
                stacklevel=2,
            )

    def diagnostics(self) -> dict[str, float]:
        return self.figures

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        context = self.context
        own = range(context.rank, self.episodes, context.world_size)
        games = Environments(self.env, [randomness.derive(split, episode) for episode in own])
        returns = torch.zeros(self.episodes, dtype=torch.float64)
        returns[list(own)] = games.play(lambda seen: model(seen.to(context.device))[0].mode.cpu())
        returns = context.total(returns)
        return {"return": Measured(returns.mean(), returns)}

    def state_dict(self) -> dict[str, Any]:
        return {
            "world_size": self.context.world_size,
            "environments": self.environments.state_dict(),
            **{name: getattr(self, name) for name in ("rollout", "rollouts", "used", "figures")},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rollouts, self.used, self.figures = state["rollouts"], state["used"], state["figures"]
        if state["world_size"] == self.context.world_size:
            self.environments.load_state_dict(state["environments"])
            self.rollout = state["rollout"]
        else:
            warnings.warn("the number of ranks changed, so new episodes begin", stacklevel=2)
            self._start_environments()


def estimate_advantages(
    trace: dict[str, Tensor], values: Tensor, next_values: Tensor, gamma: float, gae_lambda: float
) -> Tensor:
    """GAE (arXiv 1506.02438). A time limit ends the sum, but only a real end has no future."""
    errors = trace["reward"] + gamma * next_values * ~trace["terminated"] - values
    goes_on = ~(trace["terminated"] | trace["truncated"])
    advantages = errors.clone()
    for step in reversed(range(len(errors) - 1)):
        advantages[step] += gamma * gae_lambda * goes_on[step] * advantages[step + 1]
    return advantages
