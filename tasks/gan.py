"""A generative adversarial network: two optimizers, and an average of the generator alone."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tasks.generation import Generation
from tasks.needs import Needs


class GAN(Generation):
    """Trains a generator against a discriminator, with the non-saturating loss (arXiv 1406.2661).

    The model has a `generator`, from noise to pictures from -1 to 1, and a `discriminator`, from
    pictures to one logit each.

    Args:
        latent: the number of values in one picture's noise.
        **settings: see `Generation`.

    Example:
        >>> GAN(samples=64).model_arguments()
        {'input_shape': (1, 8, 8), 'in_chans': 1, 'latent': 32}
    """

    needs = Needs(phases=("discriminator", "generator"), averaged_part="generator")

    def __init__(self, latent: int = 32, **settings: Any) -> None:
        if latent < 1:
            raise ValueError("latent must be 1 or more")
        super().__init__(**settings)
        self.latent, self.noise_shape = latent, (latent,)

    def model_arguments(self) -> dict[str, Any]:
        return super().model_arguments() | {"latent": self.latent}

    def measure(self, model: nn.Module, batch: Tensor) -> dict[str, Tensor]:
        noise = torch.randn(len(batch), self.latent, device=batch.device)
        # `model` is the network whose turn it is.
        if self.phase == "generator":
            verdicts = self.model.get_submodule("discriminator")(model(noise))
            return {"loss": F.softplus(-verdicts.float())}
        with torch.no_grad():
            fakes = self.pictures_from(self.model, noise)
        return {"loss": F.softplus(-model(batch).float()) + F.softplus(model(fakes).float())}

    def pictures_from(self, model: nn.Module, noise: Tensor) -> Tensor:
        return model.get_submodule("generator")(noise)


def mlps(input_shape: tuple[int, ...], latent: int, width: int = 128) -> nn.ModuleDict:
    """Build a generator and a discriminator of two hidden layers each, for small pictures.

    Args:
        input_shape: the shape of one picture.
        latent: the number of values in one picture's noise.
        width: the size of the hidden layers.

    Returns:
        A model with the submodules `generator` and `discriminator`.

    Example:
        >>> mlps((1, 8, 8), latent=32).generator(torch.zeros(2, 32)).shape
        torch.Size([2, 1, 8, 8])
    """

    def layers(inputs: int, outputs: int) -> list[nn.Module]:
        first, second = nn.Linear(inputs, width), nn.Linear(width, width)
        return [first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), nn.Linear(width, outputs)]

    pixels = math.prod(input_shape)
    generator = nn.Sequential(*layers(latent, pixels), nn.Tanh(), nn.Unflatten(1, input_shape))
    discriminator = nn.Sequential(nn.Flatten(), *layers(pixels, 1))
    return nn.ModuleDict({"generator": generator, "discriminator": discriminator})
