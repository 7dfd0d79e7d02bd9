"""The policy and value function for PPO."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal


class ActorCritic(nn.Module):
    """A policy and a value function, each an MLP with two hidden tanh layers.

    Called on a batch of observations, it returns a distribution over actions, and the values.

    Args:
        observations: the size of one flattened observation.
        actions: the number of discrete actions, or the size of a continuous one.
        continuous: whether the policy is a Gaussian with a learned spread, or else categorical.
        width: the size of the hidden layers.

    Example:
        >>> policy, values = ActorCritic(4, 2, continuous=False)(torch.zeros(3, 4))
        >>> policy.probs.shape, values.shape
        (torch.Size([3, 2]), torch.Size([3]))
    """

    def __init__(self, observations: int, actions: int, continuous: bool, width: int = 64) -> None:
        super().__init__()
        self.actor = _network(observations, width, actions, last_gain=0.01)
        self.critic = _network(observations, width, 1, last_gain=1.0)
        self.log_std = nn.Parameter(torch.zeros(actions)) if continuous else None

    def forward(self, observations: Tensor) -> tuple[Distribution, Tensor]:
        outputs, values = self.actor(observations).float(), self.critic(observations).float()
        if self.log_std is None:
            return Categorical(logits=outputs, validate_args=False), values.squeeze(-1)
        normal = Normal(outputs, self.log_std.exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False), values.squeeze(-1)


def _network(inputs: int, width: int, outputs: int, last_gain: float) -> nn.Sequential:
    layers = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(layers, (math.sqrt(2), math.sqrt(2), last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
