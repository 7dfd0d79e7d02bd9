"""The built-in models. Arguments such as `num_classes` come from the task."""

from typing import TypeVar

T = TypeVar("T")


def builds_on_meta(builder: T) -> T:
    """Declare that a function or class can build its model under `torch.device("meta")`.

    Under FSDP only rank 0 then builds a whole model. All the model's tensors must be parameters or
    buffers, and the builder may not read their values.

    Example:
        >>> from torch import nn
        >>> @builds_on_meta
        ... def linear(in_features, num_classes):
        ...     return nn.Linear(in_features, num_classes)
    """
    builder.builds_on_meta = True  # type: ignore[attr-defined]
    return builder
