import pytest
import scipy.linalg
import torch

from tasks import Context
from tasks.diffusion import Diffusion
from tasks.frechet import frechet
from tasks.models.denoisers import UNet
from tests.cli import board

CPU = torch.device("cpu")


def test_frechet_against_scipy():
    first, second = (torch.randn(30, 5, dtype=torch.float64) for _ in range(2))
    a, b = (points.T.cov(correction=0) for points in (first, second))
    shared = scipy.linalg.sqrtm((a @ b).numpy()).real.trace()
    gap = (first.mean(0) - second.mean(0)).square().sum()
    assert frechet(first, second) == pytest.approx(float(gap + a.trace() + b.trace() - 2 * shared))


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
