"""A generative model of images, trained by flow matching."""

import math
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.utils import make_grid

from tasks import randomness
from tasks.base import Context
from tasks.data import images
from tasks.data.splits import fetch
from tasks.dataset import DatasetTask
from tasks.models import diffusers

_FIT_SAMPLES = 4096  # for the principal components


class Diffusion(DatasetTask):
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

    metric = "frechet"
    metric_baselines = MappingProxyType({"frechet": "frechet_floor"})
    _diffusers = False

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
        super().__init__(
            images.load(data, root, image_size, by_class=False), workers, eval_batch_size
        )
        if min(samples - 1, sampling_steps, components) < 1:
            raise ValueError("samples must be 2 or more; sampling_steps and components 1 or more")
        self.image_size, self.samples, self.sampling_steps = image_size, samples, sampling_steps
        train = self._real("train", _FIT_SAMPLES)
        self.shape = tuple(train.shape[1:])
        self.axes = _principal_axes(train.flatten(1), components)
        self.real = {
            s: _moments(self._project(self._real(s, _FIT_SAMPLES))) for s in ("val", "test")
        }
        like_generated = _moments(self._project(train[:samples]))
        self.floors = {s: frechet(like_generated, real) for s, real in self.real.items()}

    def model_arguments(self) -> dict[str, Any]:
        return {"input_shape": self.shape, "in_chans": self.shape[0]}

    def setup(self, model: nn.Module, context: Context) -> None:
        super().setup(model, context)
        self._diffusers = diffusers.is_diffusers(model)

    def export_metadata(self) -> dict[str, Any]:
        steps = {"scheduler": diffusers.SCHEDULER, "num_inference_steps": self.sampling_steps}
        return steps if self._diffusers else {}

    def prepare(self, batch: Any, position: int | None) -> Tensor:
        pictures = batch if isinstance(batch, Tensor) else batch[0]
        return images.to_float(pictures, self.image_size) * 2 - 1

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

        def generated(indices: Tensor) -> dict[str, Tensor]:
            points = self._project(self._sample(model, self._noise(f"{split} samples", indices)))
            return {"mean": points, "square": points[:, :, None] * points[:, None, :]}

        loss = self.mean_over(len(dataset), held_out)["loss"]
        sums = self.mean_over(self.samples, generated)
        moments = sums["mean"], sums["square"] - sums["mean"].outer(sums["mean"])
        distance = frechet(moments, self.real[split])
        return {"loss": float(loss), "frechet": distance, "frechet_floor": self.floors[split]}

    def pictures(self, model: nn.Module) -> dict[str, Tensor]:
        samples = (self._sample(model, self._noise("grid", torch.arange(64))).cpu() + 1) / 2
        grid = make_grid(samples, nrow=8)
        zoom = max(1, 320 // grid.shape[-1])
        return {"samples": grid.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)}

    def _flow_loss(self, model: nn.Module, data: Tensor, noise: Tensor, times: Tensor) -> Tensor:
        between = noise.lerp(data, times.view(-1, 1, 1, 1))
        velocity = (
            diffusers.velocity(model, between, times) if self._diffusers else model(between, times)
        )
        return (velocity.float() - (data - noise)).square().flatten(1).mean(1)

    def _sample(self, model: nn.Module, x: Tensor) -> Tensor:
        if self._diffusers:
            return diffusers.sample(model, x, self.sampling_steps).clamp(-1, 1)
        # The midpoint rule: Euler steps shrink the samples, which would then favour blurry models.
        size = 1 / self.sampling_steps
        for step in range(self.sampling_steps):
            times = x.new_full((len(x),), step * size)
            halfway = x + model(x, times).float() * (size / 2)
            x = x + model(halfway, times + size / 2).float() * size
        return x.clamp(-1, 1)

    def _noise(self, purpose: str, indices: Tensor) -> Tensor:
        """Fixed for each sample, whatever the seed, the batch size or the number of ranks."""
        draws = (randomness.generator(purpose, index) for index in indices.tolist())
        return torch.stack([torch.randn(self.shape, generator=g) for g in draws]).to(
            self.context.device
        )

    def _real(self, split: str, most: int) -> Tensor:
        order = torch.randperm(len(self.splits[split]), generator=randomness.generator("real"))
        return self.prepare(fetch(self.splits[split], order[:most], seed=0), None)

    def _project(self, pictures: Tensor) -> Tensor:
        return pictures.flatten(1).cpu().double() @ self.axes


def _principal_axes(points: Tensor, count: int) -> Tensor:
    centred = points - points.mean(0)
    if min(centred.shape) <= 1024:
        return torch.linalg.svd(centred, full_matrices=False).Vh[:count].T.double()
    with randomness.seeded(0):  # the full decomposition would take minutes
        return torch.svd_lowrank(centred, q=2 * count, niter=8)[2][:, :count].double()


def _moments(points: Tensor) -> tuple[Tensor, Tensor]:
    centred = points - points.mean(0)
    return points.mean(0), centred.T @ centred / len(points)


def frechet(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> float:
    """The squared Fréchet distance between two Gaussians, each given as (mean, covariance)."""
    (mean_a, cov_a), (mean_b, cov_b) = first, second
    if not cov_a.isfinite().all():
        return math.nan
    shared = torch.linalg.eigvals(cov_a @ cov_b).real.clamp(min=0).sqrt().sum()
    return float((mean_a - mean_b).square().sum() + cov_a.trace() + cov_b.trace() - 2 * shared)
