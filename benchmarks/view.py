"""A teacher's cost for each step: an update and a forward pass, against a copy kept by hand."""

import copy
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn

import ema
from benchmarks.timing import devices, medians, print_header, print_row

DECAY = 0.999
CASES = [(1, 64, torch.float32), (32, 32, torch.float32), (8, 224, torch.float32)]
CASES += [(32, 32, torch.bfloat16)]


def by_foreach(model: nn.Module, images: Tensor) -> Callable[[], Tensor]:
    """The quick way, with one foreach call. A bf16 model needs float32 averages beside its copy."""
    teacher = copy.deepcopy(model).requires_grad_(False).eval()
    live, kept = (
        [t for t in m.state_dict().values() if t.is_floating_point()] for m in (model, teacher)
    )
    wide, staged = [t.float() for t in kept], [t.float() for t in live]

    @torch.no_grad()
    def step() -> Tensor:
        if images.dtype == torch.float32:
            torch._foreach_lerp_(kept, live, 1 - DECAY)
        else:
            torch._foreach_copy_(staged, live)
            torch._foreach_lerp_(wide, staged, 1 - DECAY)
            torch._foreach_copy_(kept, wide)
        return teacher(images)

    return step


def by_loop(model: nn.Module, images: Tensor) -> Callable[[], Tensor]:
    """The usual way, in the model's own type."""
    teacher = copy.deepcopy(model).requires_grad_(False).eval()

    @torch.no_grad()
    def step() -> Tensor:
        for kept, live in zip(teacher.parameters(), model.parameters(), strict=True):
            kept.mul_(DECAY).add_(live, alpha=1 - DECAY)
        for buffer, statistic in zip(teacher.buffers(), model.buffers(), strict=True):
            buffer.copy_(statistic)
        return teacher(images)

    return step


def by_view(model: nn.Module, images: Tensor) -> Callable[[], Tensor]:
    avg = ema.StateDictEMA(model, DECAY)
    teacher = avg.view()

    def step() -> Tensor:
        avg.update()
        return teacher(images)

    return step


def by_swap(model: nn.Module, images: Tensor) -> Callable[[], Tensor]:
    avg = ema.StateDictEMA(model.eval(), DECAY)

    def step() -> Tensor:
        avg.update()
        with avg.applied(), torch.no_grad():
            return model(images)

    return step


def main() -> None:
    for device in devices():
        print_header(
            f"ResNet-18, ms on {device}",
            "view()",
            "loop",
            "foreach",
            "applied()",
            "/ loop",
            "/ foreach",
        )
        for count, size, dtype in CASES:
            model = torchvision.models.resnet18().to(device, dtype)
            images = torch.randn(count, 3, size, size, device=device, dtype=dtype)
            ways = (by_view, by_loop, by_foreach, by_swap)
            steps = {way.__name__: way(copy.deepcopy(model), images) for way in ways}
            times = list(medians(steps, rounds=100).values())
            case = f"{count} x {size} x {size}, {str(dtype).removeprefix('torch.')}"
            ratios = (f"{times[0] / time:.2f}" for time in times[1:3])
            print_row(case, *(f"{1000 * time:.1f}" for time in times), *ratios)


if __name__ == "__main__":
    main()
