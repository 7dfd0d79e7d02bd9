"""Predicting numbers from any dataset of (input, target) pairs."""

from typing import Any

import torch
from torch import Tensor, nn

from tasks import supervised
from tasks.base import Context
from tasks.data import images
from tasks.data.splits import fetch
from tasks.dataset import DatasetTask


class Regression(DatasetTask):
    """Fits (input, target) pairs by squared error, and reports it as `loss`, beside `mae`.

    A target is one number or a tensor of them, and the model gives as many for each input. Inputs
    that are bytes reach it as floats from 0 to 1, normalised as a pretrained model expects.

    Args:
        data, workers, eval_batch_size: see `DatasetTask`.

    Example:
        >>> pairs = torch.utils.data.TensorDataset(torch.zeros(20, 3), torch.zeros(20))
        >>> Regression(pairs).model_arguments()["in_features"]
        3
    """

    _statistics: tuple[supervised.Statistics, supervised.Statistics] = (None, None)

    def model_arguments(self) -> dict[str, Any]:
        inputs, targets = self.prepare(fetch(self.splits["train"], torch.tensor([0]), seed=0), None)
        outputs = targets.numel()  # timm calls them classes
        return {"out_features": outputs, "num_classes": outputs, **supervised.input_sizes(inputs)}

    def setup(self, model: nn.Module, context: Context) -> None:
        super().setup(model, context)
        if context.pretrained:
            self._statistics = supervised.expected_statistics(model, self.splits["train"])

    def data_summary(self) -> str:
        return super().data_summary() + supervised.describe(*self._statistics)

    def export_metadata(self) -> dict[str, Any]:
        shape = self.model_arguments().get("input_shape", ())
        return supervised.preprocessing(shape, *self._statistics, cropped=False)

    def prepare(self, batch: Any, position: int | None) -> tuple[Tensor, Tensor]:
        if not (len(batch) == 2 and all(isinstance(part, Tensor) for part in batch)):
            raise ValueError("each sample must be an (input, target) pair of tensors or numbers")
        inputs, targets = batch
        inputs = supervised.normalised(images.to_float(inputs, None), *self._statistics)
        inputs = inputs.float() if inputs.dtype == torch.float64 else inputs  # numpy's default
        return inputs[:, None] if inputs.dim() == 1 else inputs, targets.float()

    def measure(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        inputs, targets = batch
        outputs = supervised.predict(model, inputs)
        if outputs.numel() != targets.numel():  # broadcasting would fit something else
            raise ValueError(
                f"the model gives shape {tuple(outputs.shape)} for targets of "
                f"{tuple(targets.shape)}; give it one output for each number of a target"
            )
        errors = outputs.reshape(len(targets), -1) - targets.reshape(len(targets), -1)
        return {"loss": errors.square().mean(1), "mae": errors.abs().mean(1)}
