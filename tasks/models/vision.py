"""Classifiers."""

import difflib
from typing import Any

import torch
from torch import Tensor, nn


def mlp(in_features: int, num_classes: int, width: int = 128, depth: int = 2) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for index in range(depth):
        layers += [nn.Linear(width if index else in_features, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width if depth else in_features, num_classes))


def cnn(
    input_shape: tuple[int, ...], num_classes: int, width: int = 16, hidden: int = 0
) -> nn.Sequential:
    """Two convolution and BatchNorm blocks, each pooled while the picture is over 4 pixels wide."""
    if len(input_shape) != 3:
        raise ValueError(f"the inputs have shape {input_shape} and are no pictures; use model=mlp")
    channels, rows, columns = input_shape
    layers: list[nn.Module] = []
    for filters in (width, 2 * width):
        layers += [nn.Conv2d(channels, filters, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm2d(filters), nn.ReLU()]
        channels = filters
        if min(rows, columns) > 4:
            layers.append(nn.MaxPool2d(2))
            rows, columns = rows // 2, columns // 2
    head = mlp(channels * rows * columns, num_classes, hidden, depth=int(hidden > 0))
    # Pooling is several times faster on the CPU with the channels last.
    return nn.Sequential(*layers, *head).to(memory_format=torch.channels_last)


def torchvision_model(
    name: str, num_classes: int, in_chans: int, weights: str | None = None, **options: Any
) -> nn.Module:
    """Any torchvision classifier. With `weights`, all but a head of another size is pretrained."""
    from torchvision import models

    if name not in (names := models.list_models(models)):
        near = difflib.get_close_matches(str(name), names, n=3, cutoff=0.3)
        raise ValueError(
            f"name is {name!r}, which torchvision lacks; try {', '.join(near or names[:3])}"
        )
    model = models.get_model(name, num_classes=num_classes, **options)
    if weights is not None:
        state = models.get_model_weights(name).verify(weights).get_state_dict(progress=False)
        own = model.state_dict()
        fitting = {k: v for k, v in state.items() if k not in own or v.shape == own[k].shape}
        lacking = set(model.load_state_dict(fitting, strict=False).missing_keys) - state.keys()
        if lacking := {key for key in lacking if not key.endswith("num_batches_tracked")}:
            raise ValueError(
                f"the {weights} weights of {name} lack {min(lacking)}; use timm's model"
            )
    if in_chans == 1:  # a hook and no wrapper, so that the weights keep torchvision's names
        model.register_forward_pre_hook(_grey_to_colour)
    return model


def _grey_to_colour(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1)
