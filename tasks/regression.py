"""Predicting numbers from any dataset of (input, target) pairs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tasks import history, supervised
from tasks.base import Context
from tasks.data import images
from tasks.data.batches import as_pair, fetch
from tasks.data.splits import complete_splits
from tasks.dataset import DatasetTask
from tasks.preprocessing import Preprocessing, published_with


class Regression(DatasetTask):
    """Fits (input, target) pairs by squared error, and reports it as `loss`, beside `mae`.

    A target is one number or a tensor of them, and the model gives as many for each input. Inputs
    that are bytes reach it as floats from 0 to 1, sized and normalised as the weights expect.

    Args:
        data, workers, eval_batch_size: see `DatasetTask`.
        image_size: the height and width to which pictures are resized, if not the weights' own.

    Example:
        >>> pairs = torch.utils.data.TensorDataset(torch.zeros(20, 3), torch.zeros(20))
        >>> Regression(pairs).model_arguments()["in_features"]
        3
    """

    def __init__(
        self,
        data: Any,
        workers: int = 0,
        eval_batch_size: int = 256,
        *,
        image_size: int | None = None,
    ) -> None:
        super().__init__(complete_splits(data, pairs=True), workers, eval_batch_size)
        past = history.current()
        self._older_format, self._preprocessing = past.older_format, Preprocessing(image_size)
        self._follow(past.preprocessing)

    def model_arguments(self) -> dict[str, Any]:
        inputs, targets = self.prepare(fetch(self.splits["train"], torch.tensor([0]), seed=0), None)
        outputs = targets.numel()  # timm calls them classes
        return {"out_features": outputs, "num_classes": outputs, **supervised.input_sizes(inputs)}

    def setup(self, model: nn.Module, context: Context) -> None:
        super().setup(model, context)
        if context.pretrained:
            self._follow(published_with(model, sized=not self._older_format))

    def _follow(self, published: Mapping[str, Any]) -> None:
        self._preprocessing = self._preprocessing.following(published, self.splits["train"])

    def data_summary(self) -> str:
        if len(shape := self.model_arguments().get("input_shape", ())) != 3:
            return super().data_summary()
        steps = self._preprocessing.steps(shape, cropped=False)
        return f"{super().data_summary()}\nPictures: {', '.join(steps)}"

    def export_metadata(self) -> dict[str, Any]:
        shape = self.model_arguments().get("input_shape", ())
        return self._preprocessing.metadata(shape, cropped=False)

    def prepare(self, batch: Any, position: int | None) -> tuple[Tensor, Tensor]:
        if not (len(as_pair(batch)) == 2 and all(isinstance(part, Tensor) for part in batch)):
            raise ValueError("each sample must be an (input, target) pair of tensors or numbers")
        inputs, targets = batch
        inputs = images.to_float(inputs, self._preprocessing.size, antialias=True)
        inputs = self._preprocessing.normalised(inputs)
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
