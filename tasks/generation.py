"""What the tasks that generate images share: their data, their samples and their score."""

import warnings
from abc import abstractmethod
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.utils import make_grid

from tasks import history, randomness
from tasks.data import image_folder, images
from tasks.data.batches import as_pair, fetch
from tasks.data.image_folder import ImageFiles
from tasks.dataset import DatasetTask
from tasks.frechet import frechet
from tasks.measured import Measured

_FIT_SAMPLES = 4096  # for the principal components


class Generation(DatasetTask):
    """Generates images from -1 to 1, and selects weights by a Fréchet distance.

    Evaluation reports `frechet` for generated images, and `frechet_floor`, which is what real
    training images score. A subclass gives `measure` and `pictures_from`.

    Args:
        data: a built-in set's name, a dataset, or a mapping of splits to datasets.
        root: the folder of a built-in set; "digits" needs none.
        image_size: the height and width to which pictures are resized. Without it, that of the
            initial weights is used.
        samples: images generated in each evaluation.
        components: the dimensions of the PCA space in which `frechet` is measured.
        workers, eval_batch_size: see `DatasetTask`.
    """

    metric = "frechet"
    metric_baselines = MappingProxyType({"frechet": "frechet_floor"})
    noise_shape: tuple[int, ...] | None = None
    """Of one picture's noise, if not that of the picture."""

    def __init__(
        self,
        data: Any = "digits",
        root: str | None = None,
        image_size: int | None = None,
        samples: int = 2048,
        components: int = 32,
        workers: int = 0,
        eval_batch_size: int = 512,
    ) -> None:
        trained_at = history.current().preprocessing.get("input_size") or []
        if image_size is None and len(trained_at) > 1 and trained_at[-2] == trained_at[-1]:
            image_size = trained_at[-1]
        splits = images.load(data, root, image_size, by_class=False)
        image_folder.cache([each for each in splits.values() if isinstance(each, ImageFiles)])
        super().__init__(splits, workers, eval_batch_size)
        if samples < 2 or components < 1:
            raise ValueError("samples must be 2 or more, and components 1 or more")
        self.image_size, self.samples = image_size, samples
        train = self._real("train")
        self.shape = tuple(train.shape[1:])
        self.axes = _principal_axes(train.flatten(1), components)
        if (count := len(self.splits["val"])) <= components:
            warnings.warn(
                f"{count} validation pictures are too few for frechet in {components} dimensions, "
                "where noise may score as well as real pictures; judge by the samples, or add data",
                stacklevel=2,
            )
        self.measure_against(lambda pictures: pictures)

    @abstractmethod
    def pictures_from(self, model: nn.Module, noise: Tensor) -> Tensor:
        """Turn a batch of Gaussian noise into pictures from -1 to 1."""

    def scores_of(self, pictures: Tensor) -> dict[str, Tensor]:
        """Give further metrics of generated pictures, with one value for each."""
        return {}

    def measure_against(self, chosen: Callable[[Tensor], Tensor]) -> None:
        """Take distances to those real pictures that `chosen` returns of the ones that it gets."""
        self.real = {s: self._project(chosen(self._real(s))) for s in ("val", "test")}
        like_generated = self._project(chosen(self._real("train"))[: self.samples])
        self.floors = {s: float(frechet(like_generated, real)) for s, real in self.real.items()}

    def model_arguments(self) -> dict[str, Any]:
        return {"input_shape": self.shape, "in_chans": self.shape[0]}

    def export_metadata(self) -> dict[str, Any]:
        return {"input_size": list(self.shape)} if len(self.shape) == 3 else {}

    def prepare(self, batch: Any, position: int | None) -> Tensor:
        pictures = batch if isinstance(batch, Tensor) else as_pair(batch)[0]
        return images.to_float(pictures, self.image_size) * 2 - 1

    def evaluate(self, model: nn.Module, split: str) -> dict[str, float]:
        def generated(indices: Tensor) -> dict[str, Tensor]:
            pictures = self.pictures_from(model, self._noise(f"{split} samples", indices))
            return {"points": self._project(pictures)} | self.scores_of(pictures)

        means, rows = self._rows_over(self.samples, generated)
        distance = frechet(rows.pop("points"), self.real[split])
        scores = {name: Measured(means[name], values.flatten()) for name, values in rows.items()}
        return {**scores, "frechet": distance, "frechet_floor": self.floors[split]}

    def pictures(self, model: nn.Module) -> dict[str, Tensor]:
        samples = self.pictures_from(model, self._noise("grid", torch.arange(64)))
        grid = make_grid((samples.float().cpu() + 1) / 2, nrow=8)
        zoom = max(1, 320 // grid.shape[-1])
        return {"samples": grid.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)}

    def _noise(self, purpose: str, indices: Tensor) -> Tensor:
        """Fixed for each sample, whatever the seed, the batch size or the number of ranks."""
        draws = (randomness.generator(purpose, index) for index in indices.tolist())
        noise = [
            torch.randn(self.noise_shape or self.shape, generator=generator) for generator in draws
        ]
        return torch.stack(noise).to(self.context.device)

    def _real(self, split: str) -> Tensor:
        order = torch.randperm(len(self.splits[split]), generator=randomness.generator("real"))
        return self.prepare(fetch(self.splits[split], order[:_FIT_SAMPLES], seed=0), None)

    def _project(self, pictures: Tensor) -> Tensor:
        return pictures.flatten(1).cpu().double() @ self.axes


def _principal_axes(points: Tensor, count: int) -> Tensor:
    centred = points - points.mean(0)
    if min(centred.shape) <= 1024:
        return torch.linalg.svd(centred, full_matrices=False).Vh[:count].T.double()
    with randomness.seeded(0):  # the full decomposition would take minutes
        return torch.svd_lowrank(centred, q=2 * count, niter=8)[2][:, :count].double()
