"""Leaving an average in a model, without losing the raw weights."""

from torch import Tensor

from ema import ranks
from ema.average import Average
from ema.engine.transfer import converted


class DisplacedWeights:
    """Copies an average into its model, and keeps the raw weights on the host.

    Unlike `applied()` and `store()`, it leaves the user free to do anything with both meanwhile.
    """

    def __init__(self, average: Average, name: str) -> None:
        self._live, self._values = average._tracker.live, average._values(name)
        self._entries = {key: e for key, e in average._entries().items() if key in self._values}
        with self._live.changing():
            self._raw = {key: e.local.to("cpu", copy=True) for key, e in self._entries.items()}
        average.copy_to(name=name)

    def put_back(self) -> None:
        """A tensor that no longer holds the average has been given new values, and keeps them."""
        with self._live.changing():
            held = {key for key, e in self._entries.items() if _holds(e.local, self._values[key])}
            if self._live.sharded:  # the ranks must agree, and some have no part of a tensor
                held = set.intersection(*ranks.gather(held))
            for key in sorted(held):
                self._entries[key].write(self._raw[key])


def _holds(live: Tensor, value: Tensor) -> bool:
    return live.equal(converted(value, live.device, live.dtype))
