"""Classifiers."""

import difflib
from typing import Any

import torch
from torch import Tensor, nn

from tasks.models import builds_on_meta


@builds_on_meta
def mlp(in_features: int, num_classes: int, width: int = 128, depth: int = 2) -> nn.Sequential:
    """Build a classifier of linear layers and ReLUs, which flattens its inputs.

    Args:
        in_features: the number of values in one input.
        num_classes: the number of logits.
        width: the size of the hidden layers.
        depth: the number of hidden layers; 0 gives a linear classifier.

    Returns:
        A model from inputs to logits.

    Example:
        >>> mlp(64, num_classes=10)(torch.zeros(2, 1, 8, 8)).shape
        torch.Size([2, 10])
    """
    layers: list[nn.Module] = [nn.Flatten()]
    for index in range(depth):
        layers += [nn.Linear(width if index else in_features, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width if depth else in_features, num_classes))


@builds_on_meta
def cnn(
    input_shape: tuple[int, ...], num_classes: int, width: int = 16, hidden: int = 0
) -> nn.Sequential:
    """Build a classifier of two convolution and BatchNorm blocks.

    Each block is pooled while the picture is over 4 pixels high and wide.

    Args:
        input_shape: the (channels, height, width) of one picture.
        num_classes: the number of logits.
        width: the filters of the first block. The second has twice as many.
        hidden: the size of a hidden layer before the logits, or 0 for none.

    Returns:
        A model from pictures to logits.

    Example:
        >>> cnn((1, 8, 8), num_classes=10)(torch.zeros(2, 1, 8, 8)).shape
        torch.Size([2, 10])
    """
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
    """Build any torchvision classifier.

    Args:
        name: torchvision's name for it, such as "resnet18".
        num_classes: the number of logits.
        in_chans: the pictures' channels. A single one is repeated to make three.
        weights: pretrained weights to download, such as "DEFAULT". All but a head of another size
            is then pretrained.
        **options: passed to torchvision's builder.

    Returns:
        The model, with torchvision's names for its weights.

    Raises:
        ValueError: if torchvision has no such model, or the weights do not cover it.

    Example:
        >>> model = torchvision_model("squeezenet1_1", num_classes=10, in_chans=1)
        >>> model(torch.zeros(2, 1, 32, 32)).shape
        torch.Size([2, 10])
    """
    from torchvision import models

    if name not in (names := models.list_models(models)):
        near = difflib.get_close_matches(str(name), names, n=3, cutoff=0.3)
        raise ValueError(
            f"name is {name!r}, which torchvision lacks; try {', '.join(near or names[:3])}"
        )
    model = models.get_model(name, num_classes=num_classes, **options)
    if weights is not None:
        published = models.get_model_weights(name).verify(weights)
        state, own = published.get_state_dict(progress=False), model.state_dict()
        fitting = {k: v for k, v in state.items() if k not in own or v.shape == own[k].shape}
        lacking = set(model.load_state_dict(fitting, strict=False).missing_keys) - state.keys()
        if lacking := {key for key in lacking if not key.endswith("num_batches_tracked")}:
            raise ValueError(
                f"the {weights} weights of {name} lack {min(lacking)}; use timm's model"
            )
        steps = published.transforms()
        size = (3, steps.crop_size[0], steps.crop_size[-1])
        model.pretrained_cfg = {"input_size": size, "mean": steps.mean, "std": steps.std}  # as timm
        if getattr(model, "transform_input", None) is False:  # GoogLeNet and Inception
            model.pretrained_cfg |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    if in_chans == 1:  # a hook and no wrapper, so that the weights keep torchvision's names
        model.register_forward_pre_hook(_grey_to_colour)
    return model


def _grey_to_colour(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].expand(-1, 3, -1, -1)
