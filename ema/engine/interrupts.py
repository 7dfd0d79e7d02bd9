"""Making signals, such as Ctrl-C, wait until a change is whole.

Python runs a signal's handler between any two bytecodes of the main thread, so no `try` can close
every gap. Instead each handler is wrapped, and the wrapper looks at the stack: if a protected
function is on it, the handler runs when that function ends. Anywhere else it runs at once.
"""

import _signal  # what `signal` wraps; its enums would add a tenth to a small model's update
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, nullcontext
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Context = Callable[[], AbstractContextManager[Any]]

# Those whose handlers commonly raise, or save a checkpoint.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_waiting: dict[int, Callable[..., Any]] = {}
_around_handlers: list[Context] = [nullcontext]


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates a function that signals must not cut short."""

    @functools.wraps(function)
    def protected(*arguments: P.args, **options: P.kwargs) -> T:
        wrapped = _wrap_handlers()
        try:
            return function(*arguments, **options)
        finally:
            _unwrap_handlers(wrapped)
            while _waiting and _deliver():
                pass

    return protected


class Protected(ContextDecorator):
    """A context manager whose start and end signals cannot cut short.

    They can interrupt its body. Their handlers then run inside `around_handlers`.
    """

    def __init__(self, make: Context, around_handlers: Context | None = None) -> None:
        self._make, self._around_handlers = make, around_handlers
        self._open: list[ExitStack] = []

    def __enter__(self) -> None:
        # The handlers stay wrapped all through the body, or `__exit__` could be stopped at once.
        self._open.append(stack := ExitStack())
        try:
            stack.callback(_unwrap_handlers, _wrap_handlers())
            if self._around_handlers and _on_main_thread():
                _around_handlers.append(self._around_handlers)
                stack.callback(_around_handlers.pop)
            stack.enter_context(self._make())
            while _waiting and _deliver():
                pass
        except BaseException:
            self._close(*sys.exc_info())
            while _waiting and _deliver():
                pass
            raise

    def __exit__(self, *error: Any) -> None:
        wrapped = _wrap_handlers()  # any that the body has set
        try:
            self._close(*error)
        finally:
            _unwrap_handlers(wrapped)
            while _waiting and _deliver():
                pass

    def _close(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)


_PROTECTED = {f.__code__ for f in (uninterrupted(print), Protected.__enter__, Protected.__exit__)}


class _Wrapper:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _depth(frame):
            _waiting[number] = self.handler
            return
        with _around_handlers[-1]():
            self.handler(number, frame)


def _depth(frame: FrameType | None) -> int:
    """How many protected functions are running."""
    depth = 0
    while frame is not None:
        depth, frame = depth + (frame.f_code in _PROTECTED), frame.f_back
    return depth


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _wrap_handlers() -> dict[int, _Wrapper]:
    wrapped: dict[int, _Wrapper] = {}
    if not _on_main_thread():
        return wrapped
    for number in _SIGNALS:
        if callable(handler := _signal.getsignal(number)) and type(handler) is not _Wrapper:
            _signal.signal(number, wrapped.setdefault(number, _Wrapper(handler)))
    return wrapped


def _unwrap_handlers(wrapped: dict[int, _Wrapper]) -> None:
    for number, wrapper in reversed(wrapped.items()):
        if _signal.getsignal(number) is wrapper:  # else the user has set another since
            _signal.signal(number, wrapper.handler)


def _deliver() -> bool:
    """Run the waiting handlers, unless an outer function is protected too.

    Callers test `_waiting` last of all, so that no signal can come after that and be left waiting.
    """
    frame = inspect.currentframe()
    if not _on_main_thread() or _depth(frame) > 1:
        return False
    with _around_handlers[-1](), ExitStack() as all_of_them:  # even if one raises
        while _waiting:
            number, handler = _waiting.popitem()
            all_of_them.callback(handler, number, frame)
    return True
