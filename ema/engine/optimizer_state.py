"""Taking part in an optimizer's `state_dict` and `load_state_dict`.

torch's own methods run hooks. A subclass that overrides one may not, as bitsandbytes' optimizers do
not when they load, so such a method is wrapped as well.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.optim import Optimizer

State = dict[str, Any]


class StateHooks:
    """Calls each function once for each saving or loading, until `remove()`.

    Args:
        optimizer: one that has hooks of its own.
        add: adds to a state that is being saved.
        take: takes that out of a shallow copy of a state that is being loaded, and checks it.
            The function that it returns is called once the optimizer has loaded the rest.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        add: Callable[[State], None],
        take: Callable[[State], Callable[[], None]],
    ) -> None:
        self._add, self._take = add, take
        self._finish: Callable[[], None] | None = None
        self._in_wrapper = False
        self._undo = ExitStack()
        for handle in (
            optimizer.register_state_dict_post_hook(self._after_saving),
            optimizer.register_load_state_dict_pre_hook(self._before_loading),
            optimizer.register_load_state_dict_post_hook(self._after_loading),
        ):
            self._undo.callback(handle.remove)
        for name, wrapper in (("state_dict", self._save), ("load_state_dict", self._load)):
            if getattr(type(optimizer), name) is not getattr(Optimizer, name):
                self._wrap(optimizer, name, wrapper)

    def remove(self) -> None:
        self._undo.close()

    def _wrap(self, optimizer: Optimizer, name: str, wrapper: Callable[..., Any]) -> None:
        earlier = vars(optimizer).get(name)
        if earlier is None:
            self._undo.callback(vars(optimizer).pop, name, None)
        else:
            self._undo.callback(setattr, optimizer, name, earlier)
        setattr(optimizer, name, partial(wrapper, getattr(optimizer, name)))

    def _after_saving(self, _: Optimizer, state: State) -> None:
        if not self._in_wrapper:
            self._add(state)

    def _before_loading(self, _: Optimizer, state: State) -> None:
        if not self._in_wrapper:
            self._finish = self._take(state)

    def _after_loading(self, _: Optimizer) -> None:
        finish, self._finish = self._finish, None
        if finish and not self._in_wrapper:
            finish()

    def _save(self, method: Callable[..., State], /, *given: Any, **named: Any) -> State:
        state = self._without_hooks(method, *given, **named)
        self._add(state)
        return state

    def _load(
        self, method: Callable[..., Any], /, state_dict: State, *given: Any, **named: Any
    ) -> Any:
        state = dict(state_dict)
        finish = self._take(state)
        result = self._without_hooks(method, state, *given, **named)
        finish()
        return result

    def _without_hooks(self, method: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        self._in_wrapper = True
        try:
            return method(*given, **named)
        finally:
            self._in_wrapper = False
