"""torch_ema's interface on our engine: change the import and nothing else."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ema.checks import check_decay
from ema.engine.interrupts import Block, uninterrupted
from ema.engine.shadows import Place, Shadows
from ema.engine.sharding import local, refuse_unsupported
from ema.engine.swap import write
from ema.schedules import Warmup

__all__ = ["ExponentialMovingAverage"]

Parameters = Iterable[nn.Parameter] | None


class ExponentialMovingAverage:
    """A drop-in replacement for torch_ema's class of this name.

    Unlike torch_ema's, the averages of half-precision weights are float32, so they move. Where a
    method takes `parameters`, None stands for those that were given here.

    Args:
        parameters: what to average. Only weak references to them are kept.
        decay: the decay, from 0 to 1.
        use_num_updates: warm up, with `min(decay, (1 + n) / (10 + n))` at update n.

    Example:
        >>> import torch
        >>> from ema.compat import ExponentialMovingAverage
        >>> weight = torch.nn.Parameter(torch.zeros(1))
        >>> avg = ExponentialMovingAverage([weight], decay=0.75, use_num_updates=False)
        >>> _ = torch.nn.init.ones_(weight)  # an optimizer step
        >>> avg.update()
        >>> with avg.average_parameters():
        ...     weight.item()
        0.25
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], decay: float, use_num_updates: bool = True
    ) -> None:
        tensors = list(parameters)
        if not tensors:
            raise ValueError("parameters is empty; a generator can be read only once")
        for index, tensor in enumerate(tensors):
            refuse_unsupported(f"parameter {index}", tensor)
        self.decay = check_decay(decay)
        self.num_updates: int | None = 0 if use_num_updates else None
        self.collected_params: list[Tensor] | None = None
        self._refs = [weakref.ref(tensor) for tensor in tensors]
        self._applied = 0
        self.shadow_params = [local(tensor) for tensor in tensors]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": Shadows(1)}  # a copy plans its update afresh

    @property
    def shadow_params(self) -> list[Tensor]:
        """The averages themselves, not copies."""
        return self._shadows

    @shadow_params.setter
    def shadow_params(self, values: Iterable[Tensor]) -> None:
        self._engine = Shadows(1)
        self._marks: object = None
        self._shadows = [_widened(value) for value in values]

    @uninterrupted
    def update(self, parameters: Parameters = None) -> None:
        """Move the averages towards the parameters. Call it once after each optimizer step.

        Args:
            parameters: the live parameters.

        Raises:
            RuntimeError: inside `average_parameters()`.
        """
        if self._applied:
            raise RuntimeError("update() inside average_parameters(); leave the block first")
        tensors = self._parameters(parameters)
        self._bind(tensors)
        decay = check_decay(self.decay)
        if self.num_updates is not None:
            self.num_updates += 1
            decay = Warmup(decay)(self.num_updates)
        self._engine.update([1 - decay], seed=0)
        for value, tensor in zip(self._shadows, tensors, strict=True):
            if not _continuous(value):
                value.copy_(tensor)

    @uninterrupted
    def copy_to(self, parameters: Parameters = None) -> None:
        """Overwrite parameters with the averages.

        Args:
            parameters: the parameters to overwrite.
        """
        _fill(self._parameters(parameters), self.shadow_params)

    def store(self, parameters: Parameters = None) -> None:
        """Keep a copy of parameters, in `collected_params`, for `restore()`.

        Args:
            parameters: the parameters to copy.
        """
        self.collected_params = [local(tensor).clone() for tensor in self._parameters(parameters)]

    @uninterrupted
    def restore(self, parameters: Parameters = None) -> None:
        """Put back the values that `store()` kept.

        Args:
            parameters: the parameters to overwrite.

        Raises:
            RuntimeError: if nothing is stored.
        """
        if self.collected_params is None:
            raise RuntimeError("restore() has nothing to put back; call store() first")
        _fill(self._parameters(parameters), self.collected_params)

    def average_parameters(self, parameters: Parameters = None) -> Block:
        """Put the averages into parameters for the length of a `with` block.

        Args:
            parameters: the parameters to fill. They get their own values back afterwards.
        """
        return Block(lambda: self._swapped(self._parameters(parameters)))

    @contextmanager
    def _swapped(self, tensors: list[Any]) -> Iterator[None]:
        raw = [local(tensor).clone() for tensor in tensors]
        if not self._applied:
            self.collected_params = raw
        self._applied += 1
        try:
            self.copy_to(tensors)
            yield
        finally:
            self._applied -= 1
            _fill(tensors, raw)

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> None:
        """Move the averages. They may be widened, but never go below float32.

        Args:
            device: where the averages, and any stored parameters, should live.
            dtype: the averages' type. One narrower than float32 is ignored.
        """
        self.shadow_params = [_moved(value, device, dtype) for value in self.shadow_params]
        if self.collected_params is not None:
            self.collected_params = [value.to(device) for value in self.collected_params]

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch_ema's layout.

        Returns:
            `decay`, `num_updates`, a copy of `shadow_params`, and `collected_params`.
        """
        return {
            "decay": self.decay,
            "num_updates": self.num_updates,
            "shadow_params": [value.clone() for value in self.shadow_params],
            "collected_params": self.collected_params,
        }

    @uninterrupted
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. The averages stay on their present devices.

        Args:
            state_dict: a state of this class, or of torch_ema's.

        Raises:
            ValueError: if the number of parameters or a shape differs.
        """
        decay, updates = check_decay(state_dict["decay"]), state_dict["num_updates"]
        present, collected = self.shadow_params, state_dict["collected_params"]
        for values in (state_dict["shadow_params"], collected or present):
            _check_match(values, present)
        pairs = zip(state_dict["shadow_params"], present, strict=True)
        self.shadow_params = [value.to(old.device) for value, old in pairs]
        self.decay, self.num_updates = decay, updates
        self.collected_params = collected and [value.detach().clone() for value in collected]

    def _parameters(self, parameters: Parameters) -> list[Any]:
        tensors = [ref() for ref in self._refs] if parameters is None else list(parameters)
        if any(tensor is None for tensor in tensors):
            raise ValueError("the parameters no longer exist; keep the model, or pass `parameters`")
        if len(tensors) != len(self._shadows):
            raise ValueError(f"got {len(tensors)} parameters for {len(self._shadows)} averages")
        return tensors

    def _bind(self, tensors: list[Tensor]) -> None:
        memory = [local(tensor) for tensor in tensors]
        marks = [tensor.data_ptr() for tensor in memory]
        if self._engine.live and self._marks == (marks, list(map(id, self._shadows))):
            return
        _check_match(memory, self._shadows)
        values = {str(i): _widened(v) for i, v in enumerate(self._shadows) if _continuous(v)}
        self._engine = Shadows(1)
        self._engine.stacks = {key: value[None] for key, value in values.items()}
        self._engine.bind(
            {key: memory[int(key)] for key in values},
            {key: Place(value.device, value.dtype) for key, value in values.items()},
        )
        for key, (value,) in self._engine.stacks.items():
            self._shadows[int(key)] = value
        # The plan holds the parameters' memory, which should go when they do.
        shadows = self._engine
        self._watch = weakref.ref(tensors[0], lambda _: shadows.release())
        self._marks = marks, list(map(id, self._shadows))


def _continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _widened(tensor: Tensor) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32) if _continuous(tensor) else tensor.dtype
    with torch.inference_mode(False):
        return tensor.detach().to(wide, copy=True)


def _moved(tensor: Tensor, device: Any, dtype: torch.dtype | None) -> Tensor:
    cast = dtype is not None and dtype.itemsize >= 4 and tensor.is_floating_point()
    return tensor.to(device=device, dtype=dtype if cast else None)


def _check_match(values: list[Tensor], averages: list[Tensor]) -> None:
    if len(values) != len(averages):
        raise ValueError(f"got {len(values)} parameters for {len(averages)} averages")
    for index, (value, average) in enumerate(zip(values, averages, strict=True)):
        if value.shape != average.shape:
            raise ValueError(
                f"parameter {index} has shape {tuple(value.shape)}, not {tuple(average.shape)}"
            )


def _fill(tensors: list[Tensor], values: list[Tensor]) -> None:
    destinations = [local(tensor) for tensor in tensors]
    _check_match(destinations, values)
    for destination, value in zip(destinations, values, strict=True):
        write(destination, value)
    torch.clear_autocast_cache()
