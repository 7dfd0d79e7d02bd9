"""Hearing of an optimizer's real steps."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from ema import deepspeed_private, torch_private


def stepper(optimizer: Any, model: Any) -> Any:
    """What takes the steps: the optimizer, or the model if that is DeepSpeed's engine."""
    wrappers = deepspeed_private.wrappers(optimizer)
    if deepspeed_private.is_engine(model) and model.basic_optimizer is not None:
        if not any(each is model.basic_optimizer or each is model for each in wrappers):
            raise ValueError("the optimizer is not the engine's; pass engine.optimizer")
        return model
    if any(map(deepspeed_private.holds_partitions, wrappers)):
        raise ValueError(
            "the optimizer is DeepSpeed's; as the model, pass the engine that "
            "deepspeed.initialize returns"
        )
    return optimizer


def innermost(optimizer: Any) -> Optimizer:
    """The optimizer that has hooks. Accelerate's and timm's wrappers have none of their own."""
    if torch_private.has_hooks(optimizer):
        return optimizer
    if deepspeed_private.is_engine(optimizer):
        return innermost(optimizer.basic_optimizer)
    inner = {id(v): v for v in getattr(optimizer, "__dict__", {}).values() if _steps(v)}
    if len(inner) != 1 or not _steps(optimizer):
        raise ValueError(
            f"optimizer is {type(optimizer).__name__}; pass a torch optimizer, or a wrapper of one"
        )
    return innermost(*inner.values())


def _steps(value: Any) -> bool:
    return isinstance(value, Optimizer) or (hasattr(value, "step") and hasattr(value, "optimizer"))


def refuse_graph_capture() -> None:
    """A replay runs no Python, so the step and the decays would stay as they were at capture."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "an average cannot be updated inside a CUDA graph; "
            "use StateDictEMA, and call its update() after each replay"
        )


def after_real_step(optimizer: Any, action: Callable[[], None]) -> Callable[[], None]:
    """Run `action` once after each step that changes the weights, until the result is called."""
    inner, undo = innermost(optimizer), ExitStack()
    if deepspeed_private.is_engine(optimizer):  # ZeRO steps its optimizer once for each group
        around(optimizer, "step", functools.partial(_engine_step, optimizer, action), undo)
        return undo.close
    if inner is not optimizer:
        action = _at_end_of_step(optimizer, action, undo)

    @torch.compiler.disable
    def hook(stepped: Optimizer, *_: Any) -> None:
        refuse_graph_capture()
        if torch_private.is_real_step(stepped, inner):
            action()

    undo.callback(inner.register_step_post_hook(hook).remove)
    # SAM is stepped through methods of its own, which then step the optimizer that it holds.
    held = {id(value): value for value in vars(inner).values() if torch_private.has_hooks(value)}
    if len(held) == 1:
        (base,) = held.values()
        undo.callback(base.register_step_post_hook(hook).remove)
    return undo.close


def _engine_step(engine: Any, action: Callable[[], None], step: Callable[[], Any]) -> Any:
    result = step()
    if engine.was_step_applied():
        action()
    return result


def _at_end_of_step(
    wrapper: Any, action: Callable[[], None], undo: ExitStack
) -> Callable[[], None]:
    """Makes `action` wait for the wrapper, which may move the weights again, as Lookahead does."""
    running: list[bool] = []

    def whole_step(step: Callable[[], Any]) -> Any:
        running.append(False)
        try:
            result = step()
        finally:
            stepped = running.pop()
        if stepped:
            action()
        return result

    def note() -> None:
        if running:
            running[-1] = True
        else:
            action()

    around(wrapper, "step", whole_step, undo)
    return note


def around(owner: Any, name: str, wrapper: Callable[[Any], Any], undo: ExitStack) -> None:
    """Until `undo` is closed, `wrapper` gets each call of a method, as a function to run."""
    before, active = getattr(owner, name), [wrapper]
    function = getattr(before, "__func__", lambda _, *given, **named: before(*given, **named))

    @functools.wraps(before)
    def wrapped(self: Any, *arguments: Any, **options: Any) -> Any:
        call = functools.partial(function, self, *arguments, **options)
        return active[0](call) if active else call()

    def put_back() -> None:
        active.clear()
        if getattr(owner, name) is method:  # else ours is inside another wrapper, and passes on
            setattr(owner, name, before)

    setattr(owner, name, method := MethodType(wrapped, owner))
    undo.callback(put_back)
