"""What classification and regression ask of a model."""

import math
from typing import Any

from torch import Tensor, nn


def input_sizes(inputs: Tensor) -> dict[str, Any]:
    """The facts of a batch's inputs, under the names that models' constructors use."""
    shape = tuple(inputs.shape[1:])
    return {"input_shape": shape, "in_features": math.prod(shape), "in_chans": shape[0]}


def predict(model: nn.Module, inputs: Tensor) -> Tensor:
    """The outputs in float32. A Hugging Face model gives them as `logits`."""
    outputs = model(inputs)
    return getattr(outputs, "logits", outputs).float()
