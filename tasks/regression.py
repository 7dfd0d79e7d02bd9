"""Predicting numbers from any dataset of (input, target) pairs."""

from typing import Any

import torch
from torch import Tensor, nn

from tasks.data import images
from tasks.data.splits import fetch
from tasks.dataset import DatasetTask
from tasks.supervised import input_sizes, predict


class Regression(DatasetTask):
    """Fits (input, target) pairs by squared error, and reports it as `loss`, beside `mae`.

    A target is one number or a tensor of them, and the model gives as many for each input. Inputs
    that are bytes reach it as floats from 0 to 1.

    Args:
        data, workers, eval_batch_size: see `DatasetTask`.

    Example:
        >>> pairs = torch.utils.data.TensorDataset(torch.zeros(20, 3), torch.zeros(20))
        >>> Regression(pairs).model_arguments()["in_features"]
        3
    """

    def model_arguments(self) -> dict[str, Any]:
        inputs, targets = self.prepare(fetch(self.splits["train"], torch.tensor([0]), seed=0), None)
        outputs = targets.numel()  # timm calls them classes
        return {"out_features": outputs, "num_classes": outputs, **input_sizes(inputs)}

    def prepare(self, batch: Any, position: int | None) -> tuple[Tensor, Tensor]:
        if not (len(batch) == 2 and all(isinstance(part, Tensor) for part in batch)):
            raise ValueError("each sample must be an (input, target) pair of tensors or numbers")
        inputs, targets = batch
        inputs = images.to_float(inputs, None)
        inputs = inputs.float() if inputs.dtype == torch.float64 else inputs  # numpy's default
        return inputs[:, None] if inputs.dim() == 1 else inputs, targets.float()

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        inputs, targets = batch
        outputs = predict(model, inputs)
        if outputs.numel() != targets.numel():  # broadcasting would fit something else
            raise ValueError(
                f"the model gives shape {tuple(outputs.shape)} for targets of "
                f"{tuple(targets.shape)}; give it one output for each number of a target"
            )
        errors = outputs.reshape(len(targets), -1) - targets.reshape(len(targets), -1)
        return {"loss": errors.square().mean(1), "mae": errors.abs().mean(1)}
