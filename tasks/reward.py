"""Fine-tuning a flow model towards a reward, by DiffusionNFT (arXiv 2509.16117)."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tasks.base import Task
from tasks.data.batches import send
from tasks.diffusion import Diffusion
from tasks.generation import Generation
from tasks.needs import Needs
from tasks.scorers import as_function

_CLIP = 5  # of the standardised reward


class Reward(Diffusion):
    """Learns from its own samples: towards those that score well, and away from the others.

    The first average is the old policy. It draws each rollout, and is updated after it. Evaluation
    reports the mean `reward`, and `frechet` to the tenth of the real pictures that score highest,
    so that pictures which only fool the reward are noticed.

    Args:
        reward: a function from a batch of pictures, from 0 to 1, to one score for each. It may be a
            partial that makes one, with no arguments or from the `train` set.
        rollout: the pictures in one rollout, over all ranks.
        steps_per_rollout: the steps that learn from each.
        beta: how far from the old policy the two implicit policies lie.
        reference_weight: of the squared distance from the velocity of step 0.
        **settings: see `Diffusion`.

    Example:
        >>> Reward(lambda pictures: pictures.mean((1, 2, 3)), samples=64).needs.steps_per_update
        2
    """

    metric, direction = "reward", "max"
    epoch_size, calibration_batches = Task.epoch_size, Task.calibration_batches  # it has no data

    def __init__(
        self,
        reward: Callable[..., Any],
        rollout: int = 256,
        steps_per_rollout: int = 2,
        beta: float = 1.0,
        reference_weight: float = 0.1,
        **settings: Any,
    ) -> None:
        if rollout < 2 or steps_per_rollout < 1 or beta <= 0 or reference_weight < 0:
            raise ValueError(
                "rollout must be 2 or more, steps_per_rollout 1 or more, beta above 0, and "
                "reference_weight 0 or more"
            )
        super().__init__(**settings)
        self.reward = as_function(reward, self.splits["train"])
        self.needs = Needs(
            acting=True,
            teacher=True,
            reference=True,
            trained=True,
            steps_per_update=steps_per_rollout,
        )
        self.size = rollout
        self.beta, self.reference_weight = beta, reference_weight
        self.rollout: dict[str, Tensor] = {}
        self.measure_against(self._best_tenth)

    def batches(self) -> Iterator[dict[str, Tensor]]:
        size = self.context.batch_size // self.context.world_size
        while True:
            if not self.rollout:
                self.rollout, self.position = self._collect(), 0
            chosen = (self.position * size + torch.arange(size)) % len(self.rollout["reward"])
            self.position += 1
            yield {
                name: send(values[chosen], self.context.device)
                for name, values in self.rollout.items()
            }

    def step_taken(self, step: int) -> None:
        if step % self.needs.steps_per_update == 0:  # the old policy has just been updated
            self.rollout = {}
            if (used := self.position * self.context.batch_size) < self.size:
                fix = "lower task.rollout, or raise task.steps_per_rollout"
                warnings.warn(f"only {used} of a rollout's pictures are used; {fix}", stacklevel=1)

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        pictures, context = batch["pictures"], self.context
        times = torch.rand(len(pictures), device=pictures.device)
        x = torch.randn_like(pictures).lerp(pictures, times.view(-1, 1, 1, 1))
        new, old, first = (
            self.velocity_of(m, x, times) for m in (model, context.teacher, context.reference)
        )

        def error(velocity: Tensor) -> Tensor:
            """Of the picture that this velocity leads to, on one scale for all times."""
            miss = (x + (1 - times.view(-1, 1, 1, 1)) * velocity - pictures).flatten(1)
            return miss.square().mean(1) / miss.detach().abs().mean(1).clamp(min=1e-5)

        good = batch["advantage"].clamp(-_CLIP, _CLIP) / (2 * _CLIP) + 0.5
        away = self.beta * (new - old)
        policy = (good * error(old + away) + (1 - good) * error(old - away)).mean()
        drift = (new - first).square().mean()
        loss = _CLIP * policy / self.beta + self.reference_weight * drift
        return {"loss": loss, "drift": drift, "reward": batch["reward"].mean()}

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        return Generation.evaluate(self, model, split)  # without the loss on real pictures

    def scores_of(self, pictures: Tensor) -> dict[str, Tensor]:
        return {"reward": self.reward((pictures + 1) / 2)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rollout": self.rollout}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.rollout = state["rollout"]

    def _collect(self) -> dict[str, Tensor]:
        context = self.context
        noise = torch.randn(math.ceil(self.size / context.world_size), *self.shape)
        parts = noise.to(context.device).split(self.eval_batch_size)
        pictures = torch.cat([self.pictures_from(context.teacher, part) for part in parts])
        rewards = self.scores_of(pictures)["reward"].double()
        mean = context.total(rewards.mean()) / context.world_size
        if not mean.isfinite():
            raise ValueError("a rollout's reward is not finite; check task.reward and optimizer.lr")
        variance = context.total((rewards - mean).square().mean()) / context.world_size
        advantages = (rewards - mean) / (variance.sqrt() + 1e-4)
        return {
            "pictures": pictures.cpu(),
            "reward": rewards.float(),
            "advantage": advantages.float(),
        }

    def _best_tenth(self, pictures: Tensor) -> Tensor:
        order = self.scores_of(pictures)["reward"].argsort(descending=True, stable=True)
        return pictures[order[: max(2, len(order) // 10)]]
