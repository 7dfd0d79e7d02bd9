"""Checks of averaging and training on one device. The device tests run them too."""

import contextlib
import io
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra import compose, initialize_config_dir
from torch import Tensor, nn

import ema
from ema.engine import fused
from trainer.config.paths import BUILT_IN
from trainer.config.schema import from_hydra
from trainer.parallel.runtime import REPEATABLE_CUBLAS
from trainer.store.run import Run
from trainer.train import lifecycle

# Many that are packed, one that is updated alone, and one that is cut into chunks on any device.
_SIZES = [*[100] * 20, 10_001, 5_000_001]
_DECAYS, _UPDATES = [0.5, 0.9], 8
_STRATEGIES = ("state_dict", "parameter_list", "optimizer_state", "rollout")
_SPEED_TARGET = 1.15


class Failed(Exception):
    """A result is wrong. Its message has the figure."""


class Slow(Exception):
    """A result is right, but misses its target."""


def checks(device: torch.device) -> dict[str, Callable[[], str]]:
    """By name. Each returns what it measured, or raises."""
    os.environ.setdefault(*REPEATABLE_CUBLAS)  # for `resume`, but read at the first matrix product
    bf16 = torch.bfloat16
    found: dict[str, Any] = {"update path": partial(update_path, device)}
    found |= {name: partial(closed_form, device, name) for name in _STRATEGIES}
    found |= {
        "swap": partial(swap, device, in_place=False),
        "swap in place": partial(swap, device, in_place=True),
        "view": partial(view, device),
        "bf16 weights": partial(closed_form, device, weights=bf16),
        "fp16 weights": partial(closed_form, device, weights=torch.float16),
        "bf16 averages": partial(bfloat16_averages, device),
        "offload, float64 averages": partial(float64_on_host, device),
        "offload": partial(offload, device, torch.float32),
        "offload, bf16 weights": partial(offload, device, bf16),
        "training in bf16": partial(training, device, "bf16"),
        "training in fp16": partial(training, device, "fp16"),
        "resume": partial(resume, device),
        "update speed": partial(speed, device, torch.float32),
        "update speed, bf16 weights": partial(speed, device, bf16),
    }
    return found | ({"no wait in an update": partial(no_wait, device)} if _is_gpu(device) else {})


def update_path(device: torch.device) -> str:
    if not _is_gpu(device):
        return "plain foreach calls; the Triton kernel is for CUDA"
    if obstacle := fused.obstacle_on(device):
        raise Slow(f"plain foreach calls, because the Triton kernel cannot run: {obstacle}")
    return "the Triton kernel"


def closed_form(
    device: torch.device, strategy: str = "state_dict", weights: torch.dtype = torch.float32
) -> str:
    model = _model(device, weights)
    start = _flat(model)
    average = _moved(model, strategy)
    errors = []
    for name, decay in zip(average.names, _DECAYS, strict=True):
        # Weights that rise by 1 at each step are ahead of their average by d (1 - d^n) / (1 - d).
        lag = decay * (1 - decay**_UPDATES) / (1 - decay)
        errors.append((_flat(average.weights(name)) - (start + _UPDATES - lag)).abs().max())
    return _within(float(torch.stack(errors).max()), 1e-4, "from the closed form")


def bfloat16_averages(device: torch.device) -> str:
    """Each update is below bfloat16's resolution, so only rounding without bias can follow it."""
    model = nn.ParameterList(torch.ones(size, device=device) for size in _SIZES)
    average = ema.StateDictEMA(model, 0.999, dtype=torch.bfloat16)
    for parameter in model:
        parameter.data.fill_(2)
    for _ in range(_UPDATES):
        average.update()
    moved = float(_flat(average.weights()).mean()) - 1
    return _within(abs(moved / (1 - 0.999**_UPDATES) - 1), 0.01, "of bias, as a share of the move")


def swap(device: torch.device, in_place: bool) -> str:
    average = _moved(model := _model(device))
    raw, averaged = _flat(model), _flat(average.weights())
    with average.applied(in_place=in_place):
        _same(_flat(model), averaged, "the applied weights are not the average")
    _same(_flat(model), raw, "the raw weights did not come back")
    _same(_flat(average.weights()), averaged, "the average changed")
    return "bit for bit"


def view(device: torch.device) -> str:
    model = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128)).to(device).eval()
    teacher, inputs = (average := _moved(model)).view(), torch.ones(4, 128, device=device)
    teacher(inputs)
    average.update()
    with average.applied(), torch.no_grad():
        expected = model(inputs)
    error = (teacher(inputs) - expected).norm() / expected.norm()
    return _within(float(error), 1e-5, "from the applied average")


def offload(device: torch.device, weights: torch.dtype) -> str:
    """The weights move on at once, and the averages are read at once."""
    offloaded = _moved(model := _model(device, weights), device="cpu")
    expected = _moved(_model(torch.device("cpu"), weights))
    for name in expected.names:
        found = offloaded.weights(name)
        if not all(tensor.is_cpu for tensor in found.values()):
            raise Failed("an average is not on the host")
        _same(_flat(found), _flat(expected.weights(name)), "it differs from an update on the host")
    with offloaded.applied():
        _same(_flat(model), _flat(expected.module()), "the applied weights are not the average")
    if device.type == "cpu":
        return "bit for bit; on a CPU there is nothing to offload"
    return "bit for bit"


def float64_on_host(device: torch.device) -> str:
    """MPS has no float64, so each copy between it and such an average casts on the host."""
    found, expected = (
        _moved(_model(place), device="cpu", dtype=torch.float64)
        for place in (device, torch.device("cpu"))
    )
    _same(_flat(found.weights()), _flat(expected.weights()), "it differs from the host's")
    _same(_flat(found.module()), _flat(expected.module()), "its copy differs from the host's")
    return _within(abs(found.distance() - expected.distance()), 1e-9, "off in distance()")


def no_wait(device: torch.device) -> str:
    options: list[Any] = [{}, {"dtype": torch.bfloat16}]
    models = [_model(device, dtype) for dtype in (torch.float32, torch.bfloat16)]
    averages = [ema.StateDictEMA(model, _DECAYS, **each) for model in models for each in options]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for average in averages:
            average.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return "none"


def training(device: torch.device, precision: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        summary = _train(Path(folder), device, 60, f"train.precision={precision}").summary()
    accuracy = min(scores["val"]["accuracy"] for scores in summary["metrics"].values())
    if not accuracy >= 0.7:
        raise Failed(f"{accuracy:.0%} on the digits after 60 steps, where 70% is the least")
    return f"{accuracy:.0%} on the digits after 60 steps"


def resume(device: torch.device) -> str:
    repeatable = "train.deterministic=true"
    with tempfile.TemporaryDirectory() as folder:
        straight, stopped = Path(folder, "straight"), Path(folder, "stopped")
        _train(stopped, device, 20, repeatable)
        first, second = (
            [row for row in _train(path, device, 40, repeatable).rows() if row["step"] > 20]
            for path in (straight, stopped)
        )
    if not first or first != second:
        raise Failed("the resumed run's curves differ from those of one that never stopped")
    return "bit for bit"


def speed(device: torch.device, weights: torch.dtype) -> str:
    """The limit is the time that a plain copy takes for the bytes that an update must move."""
    size, count = 1 << 22, 64 if _is_gpu(device) else 16  # well beyond any cache
    model = nn.ParameterList(torch.ones(size, device=device, dtype=weights) for _ in range(count))
    source, target = torch.ones(2, size * count, device=device)
    actions = ema.StateDictEMA(model, 0.999).update, partial(target.copy_, source)
    rounds = [[_seconds(action, device) for action in actions] for _ in range(12)]
    update, copy = map(statistics.median, zip(*rounds[3:], strict=True))
    bandwidth = 2 * source.nbytes / copy
    ratio = update / (size * count * (weights.itemsize + 8) / bandwidth)
    figures = f"{ratio:.2f} times as long as its bytes take at {bandwidth / 1e9:,.0f} GB/s"
    if _is_gpu(device) and ratio > _SPEED_TARGET:
        raise Slow(f"{figures}; the target is {_SPEED_TARGET}")
    return figures


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _model(device: torch.device, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Small whole numbers, which every type holds exactly, and which tell the elements apart."""
    values = (torch.arange(size) % 97 + index for index, size in enumerate(_SIZES))
    return nn.ParameterList(value.to(dtype).to(device) for value in values)


def _moved(model: nn.Module, strategy: str = "state_dict", **options: Any) -> ema.Average:
    """The averages after some steps, each of which adds 1 to every weight."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    average = ema.create(strategy, model, optimizer, decay=_DECAYS, **options)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, -1)
    for _ in range(_UPDATES):
        optimizer.step()
        average.update()
    return average


def _flat(weights: Any) -> Tensor:
    tensors = weights.parameters() if isinstance(weights, nn.Module) else weights.values()
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def _within(error: float, most: float, what: str) -> str:
    if not error <= most:
        raise Failed(f"{error:.2g} {what}, where {most:g} is the most")
    return f"{error:.2g} {what}"


def _same(found: Tensor, expected: Tensor, problem: str) -> None:
    if not found.equal(expected):
        raise Failed(f"{problem}, by up to {(found - expected).abs().max():.2g}")


def _train(folder: Path, device: torch.device, steps: int, *settings: str) -> Run:
    """The default task. A folder that has a run is resumed."""
    overrides = [f"train.steps={steps}", f"train.device={device}", "train.eval_every=20", *settings]
    overrides.append("ema=warmup")
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        config = from_hydra(compose("config", overrides), {"ema": "warmup"})
    origin = {"overrides": overrides, "choices": {}, "folders": []}
    resuming = (folder / "run.json").exists()
    folder.mkdir(exist_ok=True)
    with _silence():
        lifecycle.execute(run := Run(folder), config, None if resuming else origin)
    return run


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _seconds(action: Callable[[], Any], device: torch.device) -> float:
    on_host = device.type == "cpu"
    synchronize = (
        torch.cpu.synchronize if on_host else partial(torch.accelerator.synchronize, device)
    )
    synchronize()
    began = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - began
