"""Reading a file or folder of weights for a task's model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor, nn

import ema
from tasks import Task
from trainer.runs import head
from trainer.store import pickles
from trainer.train.frozen_base import filled_in


def read(
    path: Path, task: Task, model: nn.Module, format: str | None = None, classes: int = 0
) -> tuple[nn.Module, ema.Checkpoint]:
    """The module that the weights are for, and the weights.

    That module is the model, or else the part of it that an export holds. With `classes`, which is
    how many the model has, the weights' head may have another number of them.
    """
    if path.match("checkpoints/best-*.pt"):  # a run's, which may only refer to its frozen base
        stored = pickles.load(path)
        pickles.refuse_objects(stored, path)
        whole = filled_in(stored, lambda: model)
        return model, ema.Checkpoint(None, whole, None, None, "a run's best weights")
    if (path / "model_index.json").is_file():  # an exported pipeline of diffusers
        path = path / "unet"
    try:
        return model, _read_with_any_head(path, model, format, classes)
    except ValueError:
        if not (name := task.needs.averaged_part):
            raise
    part = model.get_submodule(name)
    return part, _read_with_any_head(path, part, format, classes)


def _read_with_any_head(
    path: Path, model: nn.Module, format: str | None, classes: int
) -> ema.Checkpoint:
    """While it reads, each parameter of the model's head gets the shape that the file has."""
    parameters = dict(model.named_parameters())
    with ExitStack() as resized:
        while True:
            try:
                return ema.read_checkpoint(path, model, format=format)
            except ema.ShapeError as error:
                own = parameters.pop(error.name, None)
                if own is None or not head.is_of_head(own, error.shape, classes):
                    raise
                resized.enter_context(_with_shape(own, error.shape))


@contextmanager
def _with_shape(parameter: Tensor, shape: tuple[int, ...]) -> Iterator[None]:
    values, parameter.data = parameter.data, parameter.new_zeros(shape)
    try:
        yield
    finally:
        parameter.data = values
