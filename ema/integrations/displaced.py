"""Leaving an average in a model, without losing the raw weights."""

from torch import Tensor

from ema.average import Average
from ema.engine.caches import changing_weights
from ema.engine.transfer import converted, write
from ema.sharding import local


class DisplacedWeights:
    """Copies an average into its model, and keeps the raw weights on the host.

    Unlike `applied()` and `store()`, it leaves the user free to do anything with both meanwhile.
    """

    def __init__(self, average: Average, name: str) -> None:
        self._model = average._tracker.live.model
        self._live, self._values = dict(average.named_tensors()), average._values(name)
        with changing_weights(self._model):
            self._raw = {key: local(live).to("cpu", copy=True) for key, live in self._live.items()}
        average.copy_to(name=name)

    def put_back(self) -> None:
        """A tensor that no longer holds the average has been given new values, and keeps them."""
        with changing_weights(self._model):
            for key, raw in self._raw.items():
                live = local(self._live[key])
                if key in self._values and _holds(live, self._values[key]):
                    write(live, raw)


def _holds(live: Tensor, value: Tensor) -> bool:
    return live.equal(converted(value, live.device, live.dtype))
