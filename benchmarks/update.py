"""The time of one update, against other libraries and against the memory limit.

All average the parameters and the floating-point buffers. Each peer runs with and without its
foreach kernels, and counts with the faster. torch_ema and diffusers get a list made beforehand.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import ema_pytorch
import torch
import torch_ema
import torchvision
from diffusers.training_utils import EMAModel
from timm.utils import ModelEmaV3
from torch import nn
from torch.optim import swa_utils

import ema
from benchmarks.timing import TYPE_PAIRS, devices, medians, print_header, print_row

Update = Callable[[], Any]
DECAYS = [0.99, 0.999, 0.9995, 0.9999]
CASES = [  # the model, its type, the number of decays, and the speed-up to reach
    ("mobilenet_v3_small", torch.float32, 1, 2.0),
    ("mobilenet_v3_small", torch.float32, 4, 3.0),
    ("resnet50", torch.float32, 1, 1.1),
    ("resnet50", torch.float32, 4, 1.5),
    ("resnet50", torch.bfloat16, 1, 1.5),
    ("vit_b_16", torch.float32, 1, 1.0),
]


def averaged(model: nn.Module) -> list[Any]:
    """For peers that take a list, and average only what requires a gradient."""
    buffers = [b.detach().requires_grad_() for b in model.buffers() if b.is_floating_point()]
    return [*model.parameters(), *buffers]


def averaged_model(model: nn.Module, decay: float, foreach: bool) -> Update:
    rule: dict[str, Any] = {"avg_fn": swa_utils.get_ema_avg_fn(decay)}
    if foreach:
        rule = {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(decay)}
    peer = swa_utils.AveragedModel(model, use_buffers=True, **rule).float()
    return partial(peer.update_parameters, model)


def timm(model: nn.Module, decay: float, foreach: bool) -> Update:
    return partial(ModelEmaV3(model, decay, foreach=foreach).float().update, model)


def diffusers(model: nn.Module, decay: float, foreach: bool) -> Update:
    parameters = averaged(model)
    peer = EMAModel(parameters, decay, min_decay=decay, foreach=foreach)
    peer.to(dtype=torch.float32)
    return partial(peer.step, parameters)


def torch_ema_(model: nn.Module, decay: float, foreach: bool) -> Update:
    if foreach:
        raise RuntimeError("it has no such setting")
    parameters = averaged(model)
    peer = torch_ema.ExponentialMovingAverage(parameters, decay, use_num_updates=False)
    peer.to(dtype=torch.float32)
    return partial(peer.update, parameters)


def ema_pytorch_(model: nn.Module, decay: float, foreach: bool) -> Update:
    mixed = next(model.parameters()).dtype != torch.float32
    options = {"update_after_step": 0, "update_every": 1, "include_online_model": False}
    peer = ema_pytorch.EMA(model, beta=decay, use_foreach=foreach, coerce_dtype=mixed, **options)
    return peer.float().update


def peers(
    model: nn.Module,
    decays: list[float],
    makers: Sequence[Any] = (averaged_model, timm, diffusers, torch_ema_, ema_pytorch_),
) -> Iterator[tuple[str, Update]]:
    for make in makers:
        for foreach in (True, False):
            try:
                update = partial(_call_all, [make(model, decay, foreach) for decay in decays])
                medians({"trial": update}, rounds=1)
            except RuntimeError:  # foreach kernels refuse mixed types
                continue
            yield f"{make.__name__.rstrip('_')} {foreach}", update


def _call_all(updates: list[Update]) -> None:
    for update in updates:
        update()


def by_type(device: str) -> None:
    """The limit is the time that a plain copy takes for the least bytes that an update moves."""
    size, layers = 1 << 22, 16 if device == "cpu" else 128  # well beyond any cache
    source, target = torch.ones(2, size * layers, device=device)
    columns = ("averages", "over the limit (target on a GPU: 1.15)", "timm over ours")
    print_header(f"on {device}: weights", *columns, "diffusers over ours")
    for (weights, averages), count in product(TYPE_PAIRS, (1, 4)):
        model = nn.ParameterList(torch.ones(layers, size, device=device, dtype=weights).unbind())
        contenders: dict[str, Update] = {
            "ours": ema.StateDictEMA(model, DECAYS[:count], dtype=averages).update,
            "copy": partial(target.copy_, source),
        }
        if averages == torch.float32:  # the peers' bfloat16 averages would stall
            contenders |= peers(model, DECAYS[:count], (timm, diffusers))
        times = _by_library(medians(contenders, rounds=10))
        limit = times["copy"] * (weights.itemsize + 2 * count * averages.itemsize) / 8
        kinds = [str(dtype).removeprefix("torch.") for dtype in (weights, averages)]
        others = (times.get(name) for name in ("timm", "diffusers"))
        ratios = (f"{time / times['ours']:.2f}" if time else "" for time in others)
        print_row(kinds[0], f"{count} in {kinds[1]}", f"{times['ours'] / limit:.2f}", *ratios)


def _by_library(times: dict[str, float]) -> dict[str, float]:
    """Each library counts with its faster variant."""
    slowest_first = sorted(times, key=times.__getitem__, reverse=True)
    return {variant.split()[0]: times[variant] for variant in slowest_first}


def main() -> None:
    for device in devices():
        by_type(device)
        names = ["averaged_model", "timm", "diffusers", "torch_ema", "ema_pytorch"]
        print_header(f"ms on {device}", "ours", *names, "speed-up (target)", "ours / flat lerp")
        for name, dtype, count, target in CASES:
            model = torchvision.models.get_model(name).to(device, dtype)
            decays, size = DECAYS[:count], sum(p.numel() for p in model.parameters())
            live, *flats = (torch.randn(size, device=device) for _ in range(count + 1))
            limit = partial(_call_all, [partial(flat.lerp_, live, 0.001) for flat in flats])
            ours = ema.StateDictEMA(model, decays).update
            contenders: dict[str, Update] = {
                "ours": ours,
                "flat": limit,
                **dict(peers(model, decays)),
            }
            times = _by_library(medians(contenders, rounds=200 if size < 10**7 else 30))
            fastest = min(times[peer] for peer in names if peer in times)
            print_row(
                name + f", {count} decays" * (count > 1) + ", bf16" * (dtype == torch.bfloat16),
                *(f"{times[n] * 1e3:.2f}" if n in times else "cannot" for n in ["ours", *names]),
                f"{fastest / times['ours']:.2f}x ({target:g}x)",
                f"{times['ours'] / times['flat']:.2f}",
            )


if __name__ == "__main__":
    main()
