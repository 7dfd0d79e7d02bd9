"""A generative model of images, trained by flow matching."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tasks.base import Context
from tasks.data.batches import fetch
from tasks.generation import Generation
from tasks.models import diffusers


class Diffusion(Generation):
    """Generates images by flow matching, and selects weights by a Fréchet distance.

    The model, called as `model(x, t)`, predicts the velocity from noise (t=0) to data (t=1). A
    model of diffusers is called and sampled as that library does it. Evaluation reports `loss`,
    `frechet` for generated images, and `frechet_floor`, which is what real training images score.

    Args:
        data: a built-in set's name, a dataset, or a mapping of splits to datasets.
        root: the folder of a built-in set; "digits" needs none.
        image_size: the height and width to which pictures are resized.
        samples: images generated in each evaluation.
        sampling_steps: steps for each of them, of two model calls.
        components: the dimensions of the PCA space in which `frechet` is measured.
        workers, eval_batch_size: see `DatasetTask`.

    Example:
        >>> Diffusion("digits", samples=64).model_arguments()
        {'input_shape': (1, 8, 8), 'in_chans': 1}
    """

    __diffusers = False

    def __init__(
        self,
        data: Any = "digits",
        root: str | None = None,
        image_size: int | None = None,
        samples: int = 2048,
        sampling_steps: int = 12,
        components: int = 32,
        workers: int = 0,
        eval_batch_size: int = 512,
    ) -> None:
        if sampling_steps < 1:
            raise ValueError("sampling_steps must be 1 or more")
        super().__init__(data, root, image_size, samples, components, workers, eval_batch_size)
        self.sampling_steps = sampling_steps

    def setup(self, model: nn.Module, context: Context) -> None:
        super().setup(model, context)
        self._diffusers = diffusers.is_diffusers(model)

    def export_metadata(self) -> dict[str, Any]:
        steps = {"scheduler": diffusers.SCHEDULER, "num_inference_steps": self.sampling_steps}
        return super().export_metadata() | (steps if self._diffusers else {})

    def measure(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        noise, times = torch.randn_like(batch), torch.rand(len(batch), device=batch.device)
        return {"loss": self._flow_loss(model, batch, noise, times)}

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        dataset, device = self.splits[split], self.context.device

        def held_out(indices: Tensor) -> dict[str, Tensor]:
            batch = self.prepare(fetch(dataset, indices, int(indices[0])), None).to(device)
            # Multiples of the golden ratio cover the times evenly.
            times = ((indices.double() * (math.sqrt(5) - 1) / 2 + 0.5) % 1).float().to(device)
            return {"loss": self._flow_loss(model, batch, self._noise(split, indices), times)}

        return self._metrics_over(len(dataset), held_out) | super().evaluate(model, split)

    def velocity_of(self, model: nn.Module, x: Tensor, times: Tensor) -> Tensor:
        """Call a model of either convention, for the velocity towards the data in float32."""
        return (diffusers.velocity(model, x, times) if self._diffusers else model(x, times)).float()

    def pictures_from(self, model: nn.Module, noise: Tensor) -> Tensor:
        return self._sample(model, noise)

    def _sample(self, model: nn.Module, x: Tensor) -> Tensor:
        if self._diffusers:
            return diffusers.sample(model, x, self.sampling_steps).clamp(-1, 1)
        # The midpoint rule: Euler steps shrink the samples, which would then favour blurry models.
        size = 1 / self.sampling_steps
        for step in range(self.sampling_steps):
            times = x.new_full((len(x),), step * size)
            halfway = x + self.velocity_of(model, x, times) * (size / 2)
            x = x + self.velocity_of(model, halfway, times + size / 2) * size
        return x.clamp(-1, 1)

    def _flow_loss(self, model: nn.Module, data: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        between = noise.lerp(data, times.view(-1, 1, 1, 1))
        error = self.velocity_of(model, between, times) - (data - noise)
        return error.square().flatten(1).mean(1)
