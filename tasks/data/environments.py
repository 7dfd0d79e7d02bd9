"""Gymnasium environments side by side, which can be saved in mid-episode."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tasks.extras import require

_EPISODE_LIMIT = 10_000  # for an environment with no time limit of its own


class _Game:
    """One environment. Its episode is fixed by a seed and the actions so far, so that is all a
    checkpoint holds: pickling would lose a physics engine's state without a word."""

    def __init__(self, name: str, seed: int) -> None:
        self.gym = require("gymnasium", extra="rl")
        try:
            self.env = self.gym.make(name)
        except self.gym.error.Error as error:
            raise ValueError(f"env is {name!r}: {error}") from None
        if self.env.spec.max_episode_steps is None:
            self.env = self.gym.wrappers.TimeLimit(self.env, _EPISODE_LIMIT)
        self.start(seed)

    def start(self, seed: int) -> None:
        self.seed = seed
        self.actions: list[Any] = []
        self._see(self.env.reset(seed=seed)[0])

    def act(self, action: Any) -> tuple[float, bool, bool]:
        self.actions.append(action)
        space = self.env.action_space
        if isinstance(space, self.gym.spaces.Box):
            action = np.clip(
                np.asarray(action, space.dtype).reshape(space.shape), space.low, space.high
            )
        else:
            action += int(space.start)
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._see(observation)
        return float(reward), bool(terminated), bool(truncated)

    def _see(self, observation: Any) -> None:
        flat = self.gym.spaces.flatten(self.env.observation_space, observation)
        self.observation = np.array(flat, dtype=np.float32)


class Environments:
    def __init__(self, name: str, seeds: Sequence[int]) -> None:
        self.name = name
        self.games = [_Game(name, seed) for seed in seeds]

    def describe(self) -> dict[str, Any]:
        game = self.games[0]
        space, spaces = game.env.action_space, game.gym.spaces
        if not isinstance(space, spaces.Box | spaces.Discrete):
            raise ValueError(
                f"{self.name} has {space} actions; use one with Discrete or Box actions"
            )
        return {
            "observations": len(game.observation),
            "actions": int(spaces.flatdim(space)),
            "continuous": isinstance(space, spaces.Box),
        }

    def observations(self) -> Tensor:
        return _observations(self.games)

    def step(self, actions: Tensor) -> dict[str, Tensor]:
        """`next` is the observation that the action led to, before a finished episode restarts."""
        outcomes = [game.act(a) for game, a in zip(self.games, actions.tolist(), strict=True)]
        reward, terminated, truncated = map(torch.tensor, zip(*outcomes, strict=True))
        reached = self.observations()
        for game, (_, *ends) in zip(self.games, outcomes, strict=True):
            if any(ends):
                game.start(int(np.random.default_rng([game.seed, 1]).integers(2**63)))
        return {"reward": reward, "terminated": terminated, "truncated": truncated, "next": reached}

    def play(self, policy: Callable[[Tensor], Tensor]) -> Tensor:
        """The return of one episode in each environment."""
        returns, playing = [0.0] * len(self.games), dict(enumerate(self.games))
        while playing:
            actions = policy(_observations(list(playing.values()))).tolist()
            for index, action in zip(list(playing), actions, strict=True):
                reward, *ends = playing[index].act(action)
                returns[index] += reward
                if any(ends):
                    del playing[index]
        return torch.tensor(returns, dtype=torch.float64)

    def state_dict(self) -> dict[str, Any]:
        episodes = [(game.seed, list(game.actions)) for game in self.games]
        return {"episodes": episodes, "observations": self.observations()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for game, (seed, actions) in zip(self.games, state["episodes"], strict=True):
            game.start(seed)
            for action in actions:
                game.act(action)
        if not self.observations().equal(state["observations"]):
            warnings.warn(
                f"{self.name} is not deterministic, so the resume is not exact", stacklevel=2
            )


def _observations(games: list[_Game]) -> Tensor:
    return torch.from_numpy(np.stack([game.observation for game in games]))
