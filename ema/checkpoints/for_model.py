"""Reading other projects' checkpoints under the names of the user's model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ema.checkpoints import folder_layouts
from ema.checkpoints.errors import prefixed_with
from ema.checkpoints.fitting import fit
from ema.engine.live import ModelLive
from ema.engine.naming import plain_state


@dataclass(frozen=True)
class Checkpoint:
    """What `read_checkpoint` found in a file. A field is None where the file lacks it.

    Example:
        >>> import tempfile, torch, ema
        >>> model = torch.nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.save(model.state_dict(), f"{folder}/plain.pt")
        ...     found = ema.read_checkpoint(f"{folder}/plain.pt", model)
        >>> found.format, found.weights, list(found.raw)
        ('plain', None, ['weight', 'bias'])
    """

    weights: dict[str, Any] | None
    """The averaged weights, as a complete state dict of the model."""
    raw: dict[str, Any] | None
    """The weights that the optimizer trained, as a complete state dict of the model."""
    step: int | None
    """The number of updates that the average has had."""
    decay: float | None
    """The decay that was saved with the average."""
    format: str
    """The file's layout, such as "torch_ema". docs/migrating.md lists them."""


def read_checkpoint(
    path: str | os.PathLike[str], model: nn.Module, *, format: str | None = None
) -> Checkpoint:
    """Read averaged and raw weights from any known layout, without running the file's code.

    What a layout does not average comes from the file's raw weights, or else from `model`.

    Args:
        path: a torch or safetensors file, an index of shards, or a folder with one model, such as
            one of Hugging Face or of `torch.distributed.checkpoint`.
        model: gives the names and shapes that the weights must have. It is not changed.
        format: which reading to take of a file that has several; the error names them. "plain"
            takes the model's weights as raw, and ignores any average.

    Returns:
        A `Checkpoint`, with the weights under the unwrapped model's names.

    Raises:
        ValueError: if the file is damaged, does not fit the model, can be read in two ways, or
            seems to hold an average in an unknown layout.

    Example:
        >>> import tempfile, torch, ema
        >>> model = torch.nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.save(ema.StateDictEMA(model).state_dict(), f"{folder}/ema.pt")
        ...     found = ema.read_checkpoint(f"{folder}/ema.pt", model)
        >>> model.load_state_dict(found.weights)
        <All keys matched successfully>
    """
    found = folder_layouts.detect(Path(path), format)
    with prefixed_with(path):
        live = ModelLive(model)
        entries, base = live.entries(), plain_state(live.model or model)
        base = {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in base.items()}
        raw = None if found.raw is None else base | fit(found, found.raw, entries, base, live.model)
        weights = None
        if found.weights is not None:
            weights = (raw or base) | fit(found, found.weights, entries, base, live.model)
    return Checkpoint(weights, raw, found.step, found.decay, found.format)
