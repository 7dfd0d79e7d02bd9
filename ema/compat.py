"""torch_ema's interface: change the import and nothing else.

Programs written for torch_ema read, edit and replace its attributes between any two calls. So the
attributes here are the whole state, and each update looks at them afresh.
"""

import copy
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ema import torch_private
from ema.checks import check_decay
from ema.engine import pooling
from ema.engine.interrupts import Protected, uninterrupted
from ema.engine.plan import Place
from ema.engine.shadows import Shadows
from ema.engine.transfer import write
from ema.sharding import as_shard_of, is_sharded, local, refuse_unsupported

__all__ = ["ExponentialMovingAverage"]

Parameters = Iterable[nn.Parameter] | None

_WIDE = {torch.float32, torch.float64, torch.complex64, torch.complex128}
_PLAIN = {Tensor, nn.Parameter}


class ExponentialMovingAverage:
    """A drop-in replacement for torch_ema's class of this name.

    Unlike torch_ema's, these averages always move: those of half-precision weights are float32,
    and updates too small for float32 are pooled. Where a method takes `parameters`, None stands for
    those that were given here.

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

    shadow_params: Any = None
    """The list of the averages themselves. It and its tensors may be edited or replaced."""

    _pending = 1.0  # the product of the decays that have not been applied yet

    def __init__(
        self, parameters: Iterable[nn.Parameter], decay: float, use_num_updates: bool = True
    ) -> None:
        tensors = list(parameters)
        if not tensors:
            warnings.warn("parameters is empty; a generator can be read only once", stacklevel=2)
        for index, tensor in enumerate(tensors):
            if hasattr(tensor, "ds_id") and not tensor.numel():  # ZeRO-3 has the values elsewhere
                refuse_unsupported(f"parameter {index}", tensor)
        self.decay = check_decay(decay)
        self.num_updates: int | None = 0 if use_num_updates else None
        self.shadow_params = [_copy(t, t.device, _widened(t.dtype)) for t in tensors]
        self.collected_params: list[Tensor] | None = None
        # This and `_get_parameters` have torch_ema's names, because subclasses use them.
        self._params_refs = [_Reference(tensor) for tensor in tensors]
        self._converter = _Converter()

    @uninterrupted
    def update(self, parameters: Parameters = None) -> None:
        """Move the averages towards the parameters. Call it once after each optimizer step.

        Args:
            parameters: the live parameters.
        """
        tensors, decay = self._get_parameters(parameters), float(self.decay)
        if self.num_updates is not None:
            self.num_updates += 1
            decay = min(decay, (1 + self.num_updates) / (10 + self.num_updates))
        pending = self._pending * decay
        if pooling.must_wait(decay, pending, self.num_updates or 0) and any(
            pooling.needs_pooling(average.dtype) for average in self.shadow_params
        ):
            self._pending = pending
            return
        with torch.no_grad():
            self._lerp(tensors, 1 - pending)
        self._pending = 1.0

    def _lerp(self, tensors: list[Tensor], rate: float) -> None:
        alike: tuple[list[Tensor], list[Tensor]] = [], []
        unlike: tuple[list[Tensor], list[Tensor]] = [], []
        for average, tensor in zip(self.shadow_params, tensors, strict=False):
            dtype = average.dtype
            same = dtype is tensor.dtype and average.device == tensor.device
            if dtype not in _WIDE:
                if not (dtype.is_floating_point or dtype.is_complex):
                    average.copy_(tensor)
                    continue
                same &= isinstance(average, nn.Parameter)  # another model's weight keeps its type
            targets, sources = alike if same else unlike
            targets.append(average)
            sources.append(tensor)
        if alike[0]:
            torch_private.foreach_lerp_(*alike, rate)
        if unlike[0]:
            self._converter.update(*unlike, rate)
        else:
            self._converter = _Converter()  # lets go of the memory of an earlier plan

    @uninterrupted
    def copy_to(self, parameters: Parameters = None) -> None:
        """Overwrite parameters with the averages.

        Args:
            parameters: the parameters to overwrite.
        """
        _fill(self._get_parameters(parameters), self.shadow_params)

    def store(self, parameters: Parameters = None) -> None:
        """Keep a copy of parameters, in `collected_params`, for `restore()`.

        Args:
            parameters: the parameters to copy.
        """
        self.collected_params = [t.detach().clone() for t in self._get_parameters(parameters)]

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
        _fill(self._get_parameters(parameters), self.collected_params)

    def average_parameters(self, parameters: Parameters = None) -> Protected:
        """Put the averages into parameters for the length of a `with` block.

        Args:
            parameters: the parameters to fill. They get their own values back afterwards.
        """
        return Protected(lambda: self._swapped(self._get_parameters(parameters)))

    @contextmanager
    def _swapped(self, tensors: list[Any]) -> Iterator[None]:
        self.store(tensors)
        raw = self.collected_params
        try:
            self.copy_to(tensors)
            yield
        finally:
            self.collected_params = raw  # an inner block, or a load, has replaced them
            self.restore(tensors)

    @uninterrupted
    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> None:
        """Move the averages, and any stored parameters.

        Args:
            device: where they should live.
            dtype: their type. The averages never go below float32.
        """
        self.shadow_params = _moved(self.shadow_params, device, dtype and _widened(dtype))
        if self.collected_params is not None:
            self.collected_params = _moved(self.collected_params, device, dtype)

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch_ema's layout.

        Returns:
            `decay`, `num_updates`, a copy of `shadow_params`, and `collected_params`. While
            updates are pooled there is also `pending`, which torch_ema ignores.
        """
        state = {
            "decay": self.decay,
            "num_updates": self.num_updates,
            "shadow_params": [value.detach().clone() for value in self.shadow_params],
            "collected_params": self.collected_params,
        }
        if self._pending < 1:
            state["pending"] = self._pending
        return state

    @uninterrupted
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a copy of a saved state, in the parameters' devices and types.

        Args:
            state_dict: a state of this class, or of torch_ema's.

        Raises:
            ValueError: if the number of parameters differs.
        """
        decay, updates = check_decay(state_dict["decay"]), state_dict["num_updates"]
        tensors, stored = [ref() for ref in self._params_refs], state_dict["collected_params"]
        averages = _copies_for(tensors, state_dict["shadow_params"], widen=True)
        self.collected_params = stored and _copies_for(tensors, stored, widen=False)
        self.shadow_params, self.decay, self.num_updates = averages, decay, updates
        self._pending = state_dict.get("pending", 1.0)

    def _get_parameters(self, parameters: Parameters) -> list[Any]:
        if parameters is not None:
            _check_count(given := list(parameters), self.shadow_params)
            return given
        tensors = [ref() for ref in self._params_refs]
        if any(tensor is None for tensor in tensors):
            raise ValueError("the parameters no longer exist; keep the model, or pass `parameters`")
        return tensors


class _Reference:
    """A weak reference that, copied or pickled together with its model, follows the new model."""

    def __init__(self, *choices: Tensor | None) -> None:
        self._choices = [weakref.ref(tensor) for tensor in choices if tensor is not None]

    def __call__(self) -> Tensor | None:
        for choice in self._choices:
            if (tensor := choice()) is not None:
                return tensor
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Reference":
        # The model's turn may come later. If it never does, the copy is freed at once.
        tensor = self()
        copyable = tensor is not None and tensor.is_leaf
        return _Reference(copy.deepcopy(tensor, memo) if copyable else None, tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reference, (self(),)


class _Converter:
    """Updates the averages whose type or device is not their parameters', with our engine.

    The engine packs small averages together. They stay the same objects, with new memory.
    """

    def __init__(self) -> None:
        self._engine = Shadows(1)
        self._addresses: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Converter, ()  # a copy plans its update afresh

    def update(self, averages: list[Tensor], tensors: list[Tensor], rate: float) -> None:
        if not self._engine.live or self._addresses != _addresses(averages + tensors):
            with torch.inference_mode(False):
                self._bind(averages, tensors)
            self._addresses = _addresses(averages + tensors)
        self._engine.update([rate], seed=0)
        self._engine.wait()  # programs read these averages as plain tensors

    def _bind(self, averages: list[Tensor], tensors: list[Tensor]) -> None:
        for average, tensor in zip(averages, tensors, strict=True):
            if average.shape != tensor.shape:
                shapes = f"{tuple(tensor.shape)}, but its average has {tuple(average.shape)}"
                raise ValueError(f"a parameter has shape {shapes}")
            if average.dtype not in _WIDE:  # the program has put it there
                average.data = _copy(average, average.device, _widened(average.dtype))
        self._engine = engine = Shadows(1)
        engine.stacks = {str(i): local(average)[None] for i, average in enumerate(averages)}
        engine.bind(
            {str(i): local(tensor) for i, tensor in enumerate(tensors)},
            {key: Place(stack.device, stack.dtype) for key, stack in engine.stacks.items()},
        )
        for index, average in enumerate(averages):
            _unsharded(average).data = engine.stacks[str(index)][0]
        # The plan holds the parameters' memory, which should go when they do.
        self._watch = weakref.ref(tensors[0], lambda _: engine.release())


def _unsharded(tensor: Tensor) -> Tensor:
    return torch_private.local_shard(tensor) if is_sharded(tensor) else tensor


def _addresses(tensors: list[Tensor]) -> list[int]:
    return [(t if type(t) in _PLAIN else _unsharded(t)).data_ptr() for t in tensors]


def _widened(dtype: torch.dtype) -> torch.dtype:
    if dtype in _WIDE or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def _copy(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return tensor.detach().to(device, dtype, copy=True)


def _moved(tensors: list[Tensor], device: Any, dtype: torch.dtype | None) -> list[Tensor]:
    with torch.inference_mode(False):
        return [
            t.to(device=device, dtype=dtype if t.is_floating_point() else None) for t in tensors
        ]


def _copies_for(tensors: list[Tensor | None], values: list[Tensor], widen: bool) -> list[Tensor]:
    """Each value in its tensor's device and type, or in its own if that tensor is gone."""
    _check_count(values, tensors)
    copies = []
    for tensor, value in zip(tensors, values, strict=True):
        like = value if tensor is None else tensor
        if is_sharded(like) and not is_sharded(value) and value.shape == local(like).shape:
            value = as_shard_of(like, value)  # release 0.2 saved each rank's bare shard
        copies.append(_copy(value, like.device, _widened(like.dtype) if widen else like.dtype))
    return copies


def _check_count(given: list[Any], averages: list[Any]) -> None:
    if len(given) != len(averages):
        raise ValueError(f"got {len(given)} parameters for {len(averages)} averages")


def _fill(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=False):
        write(local(tensor), local(value))
    torch.clear_autocast_cache()
