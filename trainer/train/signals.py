"""Stopping between two steps, never inside one."""

import signal
import threading
from typing import Any, Self

from trainer.errors import Interrupted
from trainer.parallel import ranks


class StopRequests:
    """Defers signals until the loop has saved. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.pending: list[int] = []
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # submitit's notice of a time limit or pre-emption, if it is listening.
            if (notice := getattr(signal, "SIGUSR2", None)) and callable(signal.getsignal(notice)):
                numbers.append(notice)
            self._before = {number: signal.signal(number, self._defer) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _defer(self, number: int, _: object) -> None:
        if number == signal.SIGINT and number in self.pending:
            raise KeyboardInterrupt
        self.pending.append(number)

    def honour(self, number: int) -> None:
        """Stop, unless a launcher has its own handler: that one requeues, or lets the job go on."""
        numbers, self.pending = self.pending or [number], []
        for number in numbers:
            handler = self._before.get(number)
            if not callable(handler) or handler is signal.default_int_handler:
                raise Interrupted(number)
            handler(number, None)

    def honour_in_sweep(self) -> None:
        """A signal that came during a run's last evaluation must still end its sweep."""
        ending = [number for number in self.pending if number in (signal.SIGINT, signal.SIGTERM)]
        self.pending = []
        if number := max(ranks.on_all(lambda: max(ending, default=0))):
            self.honour(number)
